package tumamba.core

import org.json.JSONArray
import org.json.JSONException
import org.json.JSONObject

private const val FORMAT_VERSION = 1

/** An input or output. [shape] is in PyTorch's axis order, regardless of the artifact's layout. */
data class TensorSpec(val name: String, val shape: List<Int>, val isInt64: Boolean = false) {
    val elementCount = shape.fold(1, Int::times)
}

enum class Fit {
    STRETCH,
    CROP,
    LETTERBOX,
}

enum class Interpolation {
    AREA,
    BILINEAR,
    BICUBIC,
}

/** Conversion of an upright image to the model's input. [black] and [white] are the input values of 0 and 255. */
data class Preprocessing(
    val fit: Fit,
    val black: Float = 0f,
    val white: Float = 255f,
    val padValue: Int = 0,
    val cropFraction: Double = 1.0,
    val interpolation: Interpolation = Interpolation.AREA,
)

/** A pixel is foreground above [threshold]. The mask is empty if less than [minArea] of the logits exceed it. */
data class MaskRule(val threshold: Float = 0f, val minArea: Double = 0.0)

/** A model file. [checkOutputs] are the files of its expected outputs. */
data class Artifact(
    val file: String,
    val target: String,
    val precision: String,
    val isChannelsLast: Boolean,
    val sizeBytes: Long,
    val sha256: String,
    val tolerance: Double,
    val checkOutputs: List<String>,
)

/** The part of manifest.json that an app needs. runtimes/bundle/manifest.py defines the schema. */
data class Manifest(
    val name: String,
    val task: String,
    val inputs: List<TensorSpec>,
    val outputs: List<TensorSpec>,
    val preprocessing: Preprocessing?,
    val maskRule: MaskRule,
    val labels: List<String>,
    val checkInputs: List<String>,
    val checkScales: List<String>,
    val artifacts: List<Artifact>,
) {
    fun getLabel(classIndex: Int) = labels.getOrElse(classIndex) { it.toString() }
}

internal fun parseManifest(text: String): Manifest =
    try {
        val json = JSONObject(text)
        val version = json.getInt("format_version")
        if (version > FORMAT_VERSION) {
            throw TumambaException(
                "manifest.json has format version $version, expected at most $FORMAT_VERSION. Update the core module."
            )
        }
        val tongue = json.optJSONObject("tongue")
        val check = json.getJSONObject("check")
        Manifest(
            name = json.getString("name"),
            task = json.getString("task"),
            inputs = json.getJSONArray("inputs").mapObjects(::parseTensorSpec),
            outputs = json.getJSONArray("outputs").mapObjects(::parseTensorSpec),
            preprocessing = (tongue ?: json.optJSONObject("preprocessing"))?.let(::parsePreprocessing),
            maskRule = tongue?.let(::parseMaskRule) ?: MaskRule(),
            labels = json.optJSONArray("labels").toStrings(),
            checkInputs = check.getJSONArray("inputs").toStrings(),
            checkScales = check.optJSONArray("scales").toStrings(),
            artifacts = json.getJSONArray("artifacts").mapObjects { parseArtifact(it, check) },
        )
    } catch (error: JSONException) {
        throw TumambaException("manifest.json is invalid (${error.message?.take(100)}). $ADD_MODEL_HINT", error)
    }

private fun parseTensorSpec(json: JSONObject): TensorSpec {
    val shape = json.getJSONArray("shape")
    return TensorSpec(json.getString("name"), List(shape.length(), shape::getInt), json.optString("dtype") == "int64")
}

/** Also parses a `tongue` object, whose keys `fit` and `pad_value` have the same meaning. */
private fun parsePreprocessing(json: JSONObject): Preprocessing {
    val pixelRange = json.optJSONArray("pixel_range")
    return Preprocessing(
        fit = parseEnum(json.getString("fit")),
        black = pixelRange?.getDouble(0)?.toFloat() ?: 0f,
        white = pixelRange?.getDouble(1)?.toFloat() ?: 255f,
        padValue = json.getInt("pad_value"),
        cropFraction = json.optDouble("crop_fraction", 1.0),
        interpolation = parseEnum(json.optString("interpolation", "area")),
    )
}

private fun parseMaskRule(tongue: JSONObject) =
    MaskRule(tongue.getDouble("threshold").toFloat(), tongue.getDouble("min_area"))

private fun parseArtifact(json: JSONObject, check: JSONObject) =
    Artifact(
        file = json.getString("file"),
        target = json.getString("target"),
        precision = json.getString("precision"),
        isChannelsLast = json.getString("layout") == "NHWC",
        sizeBytes = json.getLong("size_bytes"),
        sha256 = json.getString("sha256"),
        tolerance = minOf(json.getDouble("tolerance"), MAX_TOLERANCE),
        checkOutputs =
            json.optJSONArray("check_outputs").toStrings().ifEmpty { check.getJSONArray("outputs").toStrings() },
    )

private inline fun <reified T : Enum<T>> parseEnum(name: String): T =
    enumValues<T>().find { it.name.equals(name, ignoreCase = true) } ?: throw JSONException("unknown value $name")

private fun <T> JSONArray.mapObjects(parse: (JSONObject) -> T) = List(length()) { parse(getJSONObject(it)) }

private fun JSONArray?.toStrings(): List<String> = if (this == null) emptyList() else List(length(), ::getString)
