package tumamba.core

internal val IMAGE_TASK_NAMES = listOf("tongue", "segmentation", "classification")

/** A [Classification] or a [Segmentation]. */
sealed interface Prediction

/** The pre- and postprocessing of a bundle's task. It mirrors runtimes/tasks, and is not thread-safe. */
internal class ImageTask(private val manifest: Manifest) {
    private val preprocessing =
        manifest.preprocessing?.takeIf { manifest.task in IMAGE_TASK_NAMES }
            ?: throw TumambaException(
                "${manifest.name} has task=${manifest.task}, which can only be benchmarked. " +
                    "To run it on images, export it with --task classification or --task segmentation."
            )
    private val inputSpec = manifest.inputs.first()
    private val outputSpec = manifest.outputs.first()
    private val isSegmentation = manifest.task != "classification"

    // Cached while the format stays the same, as it does for a camera's frames.
    private var format: ImageFormat? = null
    private var writers = emptyList<InputWriter>()
    private var mappers = emptyList<MaskMapper>()

    /** Returns the model's input for each window of [image]. The next call overwrites them. */
    fun preprocess(image: Pixels, orientation: Orientation): List<FloatArray> {
        val newFormat = ImageFormat(image.width, image.height, orientation)
        if (newFormat != format) {
            val windows = planWindows(newFormat, inputSpec, preprocessing, coversImage = isSegmentation)
            writers = windows.map { InputWriter(it, inputSpec, preprocessing) }
            if (isSegmentation) mappers = windows.map { MaskMapper(it, outputSpec) }
            format = newFormat
        }
        return writers.map { it.write(image) }
    }

    /** Decodes the model's first output for each window of the last preprocessed image. */
    fun postprocess(outputs: List<FloatArray>): Prediction {
        val batchSize = inputSpec.shape[0]
        val firstItems = outputs.map { if (batchSize == 1) it else it.copyOf(it.size / batchSize) }
        if (!isSegmentation) return Classification(firstItems.single(), manifest)
        return Segmentation(mappers.zip(firstItems.map(::createScoreMap)), manifest)
    }

    private fun createScoreMap(values: FloatArray): ScoreMap {
        val planeCount = if (outputSpec.shape.size == 4) outputSpec.shape[1] else 1
        return when {
            manifest.task == "tongue" -> BinaryScoreMap(values, manifest.maskRule.threshold)
            outputSpec.isInt64 -> IndexScoreMap(values)
            planeCount > 1 -> ArgmaxScoreMap(values, planeCount, values.size / planeCount)
            else -> BinaryScoreMap(values, threshold = if (values.all { it in 0f..1f }) 0.5f else 0f)
        }
    }
}
