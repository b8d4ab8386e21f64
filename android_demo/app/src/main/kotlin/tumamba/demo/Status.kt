package tumamba.demo

import android.content.Context
import tumamba.core.Classification
import tumamba.core.Prediction
import tumamba.core.Segmentation
import tumamba.segmenter.ImagePredictor

private const val DISPLAYED_CLASS_COUNT = 3

/** Returns the result of [predict] and its latency in ms, which excludes loading the model. */
fun ImagePredictor.measurePrediction(predict: ImagePredictor.() -> Prediction): Pair<Prediction, Double> {
    backend // Blocks until the model has loaded.
    val startNs = System.nanoTime()
    return predict() to (System.nanoTime() - startNs) / 1e6
}

/** Formats the text above the image: the prediction, the latency, the backend and any failed backends. */
fun Context.formatStatus(prediction: Prediction, latencyMs: Double, predictor: ImagePredictor): String {
    val summary =
        when (prediction) {
            is Classification ->
                prediction.getTopClasses(DISPLAYED_CLASS_COUNT).joinToString("\n") {
                    getString(R.string.class_score, it.label, 100 * it.score)
                }
            is Segmentation ->
                if (predictor.manifest.task == "tongue") {
                    getString(if (prediction.hasTongue) R.string.tongue_found else R.string.no_tongue)
                } else {
                    prediction.getForegroundLabels().joinToString().ifEmpty { getString(R.string.no_foreground) }
                }
        }
    val failures = predictor.fallbackReason.ifEmpty { null }?.let { getString(R.string.failed_backends, it) }
    return listOfNotNull(summary, getString(R.string.latency, latencyMs, predictor.backend.label), failures)
        .joinToString("\n")
}
