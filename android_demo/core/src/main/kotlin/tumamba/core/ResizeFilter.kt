package tumamba.core

import kotlin.math.abs
import kotlin.math.ceil
import kotlin.math.roundToInt

/** The fixed-point precision of a weight. Two passes over 8-bit values, with bicubic overshoot, fit in an Int. */
internal const val WEIGHT_BITS = 11

/**
 * The resampling weights along one axis of the stored image. Output pixel i is the weighted sum of [tapCount] source
 * pixels from `firstTaps[i]`.
 */
internal class ResizeFilter(private val axis: AxisGeometry, isFlipped: Boolean, interpolation: Interpolation) {
    val outputLength = axis.contentLength
    // Pillow's filters resample a fractional window, while area averaging resizes a crop of whole pixels.
    private val window =
        if (interpolation == Interpolation.AREA) axis.windowPixels.let { it.first.toDouble()..it.last + 1.0 }
        else axis.start * axis.imageLength..axis.end * axis.imageLength
    private val sourceLength = window.endInclusive - window.start
    private val sourceStart = if (isFlipped) axis.imageLength - window.endInclusive else window.start
    private val step = sourceLength / outputLength
    // Filters widen when downscaling, which antialiases.
    private val scale = maxOf(step, 1.0)

    val tapCount: Int
    val firstTaps: IntArray
    val weights: IntArray

    init {
        val taps =
            List(outputLength) {
                val center = sourceStart + (it + 0.5) * step
                when (interpolation) {
                    Interpolation.AREA -> computeAreaTaps(center)
                    Interpolation.BILINEAR -> computeKernelTaps(center, support = 1) { x -> maxOf(0.0, 1 - x) }
                    Interpolation.BICUBIC -> computeKernelTaps(center, support = 2, ::evaluateCubic)
                }
            }
        tapCount = taps.maxOf { it.size }
        firstTaps = IntArray(outputLength) { minOf(taps[it].keys.min(), axis.imageLength - tapCount) }
        weights = IntArray(outputLength * tapCount)
        for ((output, pixelWeights) in taps.withIndex()) {
            // Rounding the running total keeps each sum exact.
            val normalizer = (1 shl WEIGHT_BITS) / pixelWeights.values.sum()
            var total = 0.0
            for ((pixel, weight) in pixelWeights) {
                val previous = total.roundToInt()
                total += weight * normalizer
                weights[output * tapCount + pixel - firstTaps[output]] = total.roundToInt() - previous
            }
        }
    }

    /** OpenCV's INTER_AREA when downscaling. When upscaling, the one-pixel window interpolates linearly. */
    private fun computeAreaTaps(center: Double): Map<Int, Double> {
        val start = (center - scale / 2).coerceIn(sourceStart, sourceStart + sourceLength - scale)
        val end = start + scale
        return (start.toInt() until minOf(ceil(end).toInt(), axis.imageLength)).associateWith {
            minOf(end, it + 1.0) - maxOf(start, it.toDouble())
        }
    }

    /** Pillow's resampling. [kernel] takes a non-negative distance, and is zero beyond [support]. */
    private fun computeKernelTaps(center: Double, support: Int, kernel: (Double) -> Double): Map<Int, Double> {
        val start = maxOf((center - support * scale + 0.5).toInt(), 0)
        val end = minOf((center + support * scale + 0.5).toInt(), axis.imageLength)
        return (start until end).associateWith { kernel(abs(it + 0.5 - center) / scale) }
    }
}

/** Keys' cubic convolution kernel with a = -0.5. */
private fun evaluateCubic(x: Double): Double =
    when {
        x < 1 -> (1.5 * x - 2.5) * x * x + 1
        x < 2 -> ((-0.5 * x + 2.5) * x - 4) * x + 2
        else -> 0.0
    }
