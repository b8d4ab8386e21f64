package tumamba.core

import kotlin.math.roundToInt

private const val ROUNDING_OFFSET = 1 shl (2 * WEIGHT_BITS - 1)

/** Converts a window of images of one format to the model's input. Allocates nothing per image. */
internal class InputWriter(
    private val geometry: ImageGeometry,
    private val spec: TensorSpec,
    private val preprocessing: Preprocessing,
) {
    private val orientation = geometry.format.orientation
    private val xFilter = createFilter(isUprightX = !orientation.isTransposed, orientation.flipsX)
    private val yFilter = createFilter(isUprightX = orientation.isTransposed, orientation.flipsY)

    private val row = IntArray(geometry.format.storedWidth)
    private var rowIndex = -1
    private val redSums = IntArray(row.size)
    private val greenSums = IntArray(row.size)
    private val blueSums = IntArray(row.size)

    // Rotating packed pixels causes a third of the cache misses that rotating three planes would.
    private val inputWidth = geometry.xAxis.inputLength
    private val resizedRgb = IntArray(inputWidth * geometry.yAxis.inputLength) { preprocessing.padValue * 0x010101 }
    private val input = FloatArray(spec.elementCount)

    /** Returns the input tensor in NCHW order, with [image] in each batch item. The next call overwrites it. */
    fun write(image: Pixels): FloatArray {
        rowIndex = -1
        for (y in 0 until yFilter.outputLength) {
            resizeVertically(image, y)
            resizeHorizontally(y)
        }
        val channelCount = spec.shape[1]
        if (channelCount == 1) convertToGray(resizedRgb)
        for (plane in 0 until spec.shape[0] * channelCount) {
            writePlane(plane * resizedRgb.size, shift = 8 * (channelCount - 1 - plane % channelCount))
        }
        return input
    }

    private fun createFilter(isUprightX: Boolean, isFlipped: Boolean) =
        ResizeFilter(if (isUprightX) geometry.xAxis else geometry.yAxis, isFlipped, preprocessing.interpolation)

    private fun resizeVertically(image: Pixels, y: Int) {
        redSums.fill(0)
        greenSums.fill(0)
        blueSums.fill(0)
        for (tap in 0 until yFilter.tapCount) {
            val weight = yFilter.weights[y * yFilter.tapCount + tap]
            if (weight == 0) continue
            val sourceY = yFilter.firstTaps[y] + tap
            if (sourceY != rowIndex) image.readRow(sourceY, row)
            rowIndex = sourceY
            accumulateChannel(row, 16, weight, redSums)
            accumulateChannel(row, 8, weight, greenSums)
            accumulateChannel(row, 0, weight, blueSums)
        }
    }

    private fun resizeHorizontally(y: Int) {
        val width = xFilter.outputLength
        val start = orientation.getUprightIndex(0, y, width, yFilter.outputLength, inputWidth)
        val step = orientation.getUprightIndex(1, y, width, yFilter.outputLength, inputWidth) - start
        var index = geometry.yAxis.contentOffset * inputWidth + geometry.xAxis.contentOffset + start
        val tapCount = xFilter.tapCount
        for (x in 0 until width) {
            var red = ROUNDING_OFFSET
            var green = ROUNDING_OFFSET
            var blue = ROUNDING_OFFSET
            val firstTap = xFilter.firstTaps[x]
            for (tap in 0 until tapCount) {
                val weight = xFilter.weights[x * tapCount + tap]
                red += redSums[firstTap + tap] * weight
                green += greenSums[firstTap + tap] * weight
                blue += blueSums[firstTap + tap] * weight
            }
            resizedRgb[index] = (scaleToByte(red) shl 16) or (scaleToByte(green) shl 8) or scaleToByte(blue)
            index += step
        }
    }

    private fun writePlane(offset: Int, shift: Int) {
        val black = preprocessing.black
        val scale = (preprocessing.white - black) / 255
        val rgb = resizedRgb
        for (index in rgb.indices) input[offset + index] = (rgb[index] ushr shift and 0xFF) * scale + black
    }
}

/** Replaces each pixel with its BT.601 luma in all three channels. */
private fun convertToGray(rgb: IntArray) {
    for ((index, pixel) in rgb.withIndex()) {
        val luma = 0.299f * (pixel ushr 16) + 0.587f * (pixel ushr 8 and 0xFF) + 0.114f * (pixel and 0xFF)
        rgb[index] = luma.roundToInt() * 0x010101
    }
}

/** One simple loop for each channel, which the JIT vectorizes. */
private fun accumulateChannel(argb: IntArray, shift: Int, weight: Int, sums: IntArray) {
    for (x in argb.indices) sums[x] += (argb[x] ushr shift and 0xFF) * weight
}

private fun scaleToByte(sum: Int) = minOf(maxOf(sum shr 2 * WEIGHT_BITS, 0), 255)
