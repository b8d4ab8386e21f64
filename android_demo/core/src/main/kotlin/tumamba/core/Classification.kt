package tumamba.core

import kotlin.math.abs
import kotlin.math.exp

private const val PROBABILITY_SUM_TOLERANCE = 0.02

/** One class's probability. [label] is its index as text if the bundle has no labels. */
data class ClassScore(val index: Int, val label: String, val score: Float)

/** One image's class probabilities. */
class Classification internal constructor(output: FloatArray, private val manifest: Manifest) : Prediction {
    /** The probability of each class, by index. */
    val scores: FloatArray = computeProbabilities(output)

    /** Returns the [count] most probable classes, in descending order. */
    fun getTopClasses(count: Int): List<ClassScore> =
        scores.indices.sortedByDescending(scores::get).take(count).map {
            ClassScore(it, manifest.getLabel(it), scores[it])
        }
}

private fun computeProbabilities(output: FloatArray): FloatArray {
    // A single logit is a binary classifier's: softmax over (0, x) is its sigmoid.
    if (output.size == 1) return computeSoftmax(floatArrayOf(0f, output[0]))
    val endsInSoftmax = output.min() >= 0 && abs(output.sum() - 1) < PROBABILITY_SUM_TOLERANCE
    return if (endsInSoftmax) normalizeSum(output) else computeSoftmax(output)
}

private fun computeSoftmax(logits: FloatArray): FloatArray {
    val maximum = logits.max()
    return normalizeSum(FloatArray(logits.size) { exp(logits[it] - maximum) })
}

private fun normalizeSum(values: FloatArray): FloatArray {
    val sum = values.sum()
    return FloatArray(values.size) { values[it] / sum }
}
