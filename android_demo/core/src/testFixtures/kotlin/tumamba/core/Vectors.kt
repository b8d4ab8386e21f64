package tumamba.core

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlin.test.assertTrue
import org.json.JSONArray
import org.json.JSONObject
import org.junit.jupiter.api.Assumptions.assumeTrue

/** Resolves [path] in the directory that tools/write_vectors.py wrote. */
fun getVectorFile(path: String): File {
    val directory = System.getenv("TUMAMBA_VECTORS")
    assumeTrue(directory != null, "TUMAMBA_VECTORS is not set. Run android_demo/check.")
    return File(directory, path)
}

fun getAssetFile(modelName: String, fileName: String) = getVectorFile("$modelName/assets/tumamba/$fileName")

fun openBundle(modelName: String) = ModelBundle { getAssetFile(modelName, it).inputStream() }

fun readFloats(path: String): FloatArray {
    val buffer = ByteBuffer.wrap(getVectorFile(path).readBytes()).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
    return FloatArray(buffer.remaining()).also { buffer.get(it) }
}

fun readCases(fileName: String): List<JSONObject> {
    val cases = JSONArray(getVectorFile(fileName).readText())
    assertTrue(cases.length() > 0, "$fileName is empty")
    return List(cases.length(), cases::getJSONObject)
}

/** An image, with the Python pipeline's result for it, and its model inputs and outputs, concatenated. */
class ImageCase(private val json: JSONObject) {
    private val path = json.getString("path")
    val modelName: String = json.getString("model")
    val orientation = Orientation.fromExif(json.getInt("exif"))
    val rgba = getVectorFile("$path.rgba").readBytes()
    val image = createPaddedFrame(rgba, json.getInt("width"), json.getInt("height"))
    val input by lazy { readFloats("$path.input") }
    val output by lazy { readFloats("$path.output") }

    /** Class probabilities, or a class index for each pixel of the upright image. */
    val expected by lazy { readFloats("$path.expected") }

    /** Returns the lowest IoU of a foreground class between [result] and [expected]. */
    fun computeMinIou(result: Segmentation): Double {
        val actual = result.computeClassMap()
        val classCount = maxOf(actual.max(), expected.max().toInt()) + 1
        return (1 until classCount).minOfOrNull { classIndex ->
            val union = actual.indices.count { actual[it] == classIndex || expected[it].toInt() == classIndex }
            val intersection = actual.indices.count { actual[it] == classIndex && expected[it].toInt() == classIndex }
            if (union == 0) 1.0 else intersection.toDouble() / union
        } ?: 1.0
    }

    override fun toString() = json.toString()
}

/** Pads each row except the last, as a camera does. */
private fun createPaddedFrame(rgba: ByteArray, width: Int, height: Int): RgbaPixels {
    val rowStride = 4 * width + 12
    val plane = ByteArray(rowStride * height - 12)
    for (y in 0 until height) rgba.copyInto(plane, y * rowStride, 4 * y * width, 4 * (y + 1) * width)
    return RgbaPixels(ByteBuffer.wrap(plane), width, height, rowStride)
}
