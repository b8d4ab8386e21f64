package tumamba.core

import kotlin.math.ceil
import kotlin.math.round

// This file mirrors runtimes/images/geometry.py and the sliding window of runtimes/tasks/segmentation.py.

/**
 * One axis of the upright image. The window from [start] to [end], in fractions of [imageLength], is resized to
 * [contentLength] input pixels. A segmentation of the window is used from [keptStart] to [keptEnd].
 */
internal data class AxisGeometry(
    val imageLength: Int,
    val inputLength: Int,
    val contentLength: Int = inputLength,
    val start: Double = 0.0,
    val end: Double = 1.0,
    private val keptStart: Double = start,
    private val keptEnd: Double = end,
) {
    val contentOffset = (inputLength - contentLength) / 2
    val windowPixels = roundToPixels(start, end)
    val keptPixels = roundToPixels(keptStart, keptEnd)

    private fun roundToPixels(from: Double, to: Double): IntRange {
        val first = minOf(round(from * imageLength).toInt(), imageLength - 1)
        return first until maxOf(first + 1, round(to * imageLength).toInt())
    }
}

/** The size and orientation of a stored image. */
internal data class ImageFormat(val storedWidth: Int, val storedHeight: Int, val orientation: Orientation) {
    val width = if (orientation.isTransposed) storedHeight else storedWidth
    val height = if (orientation.isTransposed) storedWidth else storedHeight

    init {
        if (width < 1 || height < 1) throw TumambaException("The image is empty: its size is $width×$height.")
    }
}

/** The mapping between a window of an image and the model's input. */
internal class ImageGeometry(val format: ImageFormat, val xAxis: AxisGeometry, val yAxis: AxisGeometry)

/** Returns one window, unless [coversImage] and the fit is a crop, which then slides over the whole image. */
internal fun planWindows(
    format: ImageFormat,
    input: TensorSpec,
    preprocessing: Preprocessing,
    coversImage: Boolean,
): List<ImageGeometry> {
    fun fitAxis(axis: AxisGeometry, other: AxisGeometry): List<AxisGeometry> =
        when (preprocessing.fit) {
            Fit.STRETCH -> listOf(axis)
            Fit.LETTERBOX -> listOf(letterboxAxis(axis, other))
            Fit.CROP -> cropAxis(axis, other, preprocessing).let { if (coversImage) slideWindow(it) else listOf(it) }
        }
    val x = AxisGeometry(format.width, input.shape[3])
    val y = AxisGeometry(format.height, input.shape[2])
    return fitAxis(x, y).flatMap { xAxis -> fitAxis(y, x).map { yAxis -> ImageGeometry(format, xAxis, yAxis) } }
}

private fun letterboxAxis(axis: AxisGeometry, other: AxisGeometry): AxisGeometry {
    val scaledLength = (2L * axis.imageLength * other.inputLength + other.imageLength) / (2L * other.imageLength)
    return axis.copy(contentLength = scaledLength.coerceIn(1L, axis.inputLength.toLong()).toInt())
}

/** Reproduces the rounding of torchvision's Resize and CenterCrop. */
private fun cropAxis(axis: AxisGeometry, other: AxisGeometry, preprocessing: Preprocessing): AxisGeometry {
    val (minLength, otherMinLength) = listOf(axis, other).map { (it.inputLength / preprocessing.cropFraction).toLong() }
    val resizedLength = maxOf(minLength, axis.imageLength * otherMinLength / other.imageLength)
    val offset = round((resizedLength - axis.inputLength) / 2.0)
    val (start, end) = listOf(offset, offset + axis.inputLength).map { it / resizedLength }
    return AxisGeometry(axis.imageLength, axis.inputLength, start = start, end = end)
}

/** Spreads copies of [window] evenly over the axis. Each pixel is kept from the one whose center is nearest. */
private fun slideWindow(window: AxisGeometry): List<AxisGeometry> {
    val length = window.end - window.start
    val count = ceil(1 / length - 1e-9).toInt()
    val starts = List(count) { it * ((1 - length) / maxOf(1, count - 1)) }
    val boundaries = listOf(0.0) + starts.zipWithNext { first, second -> (first + second + length) / 2 } + 1.0
    return starts.mapIndexed { index, start ->
        val end = minOf(1.0, start + length)
        window.copy(start = start, end = end, keptStart = boundaries[index], keptEnd = boundaries[index + 1])
    }
}
