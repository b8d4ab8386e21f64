package tumamba.core

/** A segmentation output as a grid of cells, indexed in row-major order. Class 0 is the background. */
internal sealed interface ScoreMap {
    fun getClass(cell: Int): Int

    /** Returns the class at fractions [x] and [y] of the way from [cell] to the cells [right] and [down] further. */
    fun interpolateClass(cell: Int, right: Int, down: Int, x: Float, y: Float): Int

    /** Returns the fraction of the way from cell [from] to an adjacent cell [to] at which the class changes. */
    fun findBoundary(from: Int, to: Int): Float
}

/** One score for each cell. It is class 1 above [threshold]. */
internal class BinaryScoreMap(private val scores: FloatArray, private val threshold: Float) : ScoreMap {
    override fun getClass(cell: Int) = if (scores[cell] > threshold) 1 else 0

    override fun interpolateClass(cell: Int, right: Int, down: Int, x: Float, y: Float) =
        if (interpolate(scores, cell, right, down, x, y) > threshold) 1 else 0

    override fun findBoundary(from: Int, to: Int) = (threshold - scores[from]) / (scores[to] - scores[from])
}

/** One plane of [cellCount] logits for each class. The first maximum wins. */
internal class ArgmaxScoreMap(private val logits: FloatArray, private val classCount: Int, private val cellCount: Int) :
    ScoreMap {
    private val classes = IntArray(cellCount) { cell -> findArgmax { offset -> logits[offset + cell] } }

    override fun getClass(cell: Int) = classes[cell]

    override fun interpolateClass(cell: Int, right: Int, down: Int, x: Float, y: Float) = findArgmax { offset ->
        interpolate(logits, offset + cell, right, down, x, y)
    }

    override fun findBoundary(from: Int, to: Int): Float {
        fun computeMargin(cell: Int) = logits[classes[from] * cellCount + cell] - logits[classes[to] * cellCount + cell]
        return computeMargin(from) / (computeMargin(from) - computeMargin(to))
    }

    private inline fun findArgmax(getLogit: (planeOffset: Int) -> Float): Int {
        var argmax = 0
        var maximum = Float.NEGATIVE_INFINITY
        for (classIndex in 0 until classCount) {
            val logit = getLogit(classIndex * cellCount)
            if (logit > maximum) {
                argmax = classIndex
                maximum = logit
            }
        }
        return argmax
    }
}

/** One class index for each cell, upsampled by nearest neighbor. */
internal class IndexScoreMap(private val indices: FloatArray) : ScoreMap {
    override fun getClass(cell: Int) = indices[cell].toInt()

    override fun interpolateClass(cell: Int, right: Int, down: Int, x: Float, y: Float) =
        getClass(cell + (if (x >= 0.5f) right else 0) + (if (y >= 0.5f) down else 0))

    override fun findBoundary(from: Int, to: Int) = 0.5f
}

private fun interpolate(values: FloatArray, index: Int, right: Int, down: Int, x: Float, y: Float): Float {
    val top = values[index] + (values[index + right] - values[index]) * x
    val bottom = values[index + down] + (values[index + down + right] - values[index + down]) * x
    return top + (bottom - top) * y
}
