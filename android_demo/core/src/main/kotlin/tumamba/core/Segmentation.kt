package tumamba.core

import java.util.BitSet

/**
 * One image's segmentation, in the coordinates of the upright image. Class 0 is the background. It stays valid after
 * later calls, and any thread may read it. Full-size arrays are computed only on request.
 */
class Segmentation
internal constructor(private val windows: List<Pair<MaskMapper, ScoreMap>>, private val manifest: Manifest) :
    Prediction {
    private val format = windows.first().first.geometry.format
    val width = format.width
    val height = format.height

    private val foregroundCellCount = countForegroundCells()
    private val meetsMinArea =
        foregroundCellCount >= manifest.maskRule.minArea * windows.sumOf { (mapper) -> mapper.contentCellCount }
    private val visibleWindows = if (meetsMinArea) windows else emptyList()

    val hasForeground = meetsMinArea && foregroundCellCount > 0

    /** [hasForeground], for a tongue model. */
    val hasTongue
        get() = hasForeground

    /** Returns [height] rows of [width] values, which are true on the foreground. */
    fun mask(): BooleanArray {
        val mask = BooleanArray(width * height)
        for ((mapper, scores) in visibleWindows) {
            mapper.forEachForegroundRun(scores) { start, end, _ -> mask.fill(true, start, end) }
        }
        return mask
    }

    /** Returns [height] rows of [width] class indices. */
    fun computeClassMap(): IntArray {
        val classes = IntArray(width * height)
        for ((mapper, scores) in visibleWindows) {
            mapper.forEachForegroundRun(scores) { start, end, classIndex -> classes.fill(classIndex, start, end) }
        }
        return classes
    }

    /** Returns the labels of the foreground classes in the image, by class index. */
    fun getForegroundLabels(): List<String> {
        val isPresent = BitSet()
        for ((mapper, scores) in visibleWindows) mapper.forEachForegroundCell(scores) { isPresent.set(it) }
        return isPresent.stream().toArray().map(manifest::getLabel)
    }

    /** Writes the boundaries between classes to [destination], and returns it. */
    fun outline(destination: Outline = Outline()): Outline {
        destination.clear()
        for ((mapper, scores) in visibleWindows) mapper.traceOutline(scores, destination)
        return destination
    }

    /** Returns the foreground of the segmented [image]: upright, cropped and zero elsewhere. Null if it is empty. */
    fun cutOut(image: Pixels): ArgbPixels? {
        if (image.width != format.storedWidth || image.height != format.storedHeight) {
            throw TumambaException(
                "image is ${image.width}×${image.height}, but the segmented image is " +
                    "${format.storedWidth}×${format.storedHeight}."
            )
        }
        val mask = mask()
        var left = width
        var right = -1
        for (y in 0 until height) {
            for (x in 0 until left) if (mask[y * width + x]) left = minOf(left, x)
            for (x in right + 1 until width) if (mask[y * width + x]) right = x
        }
        if (right < 0) return null
        val top = mask.indexOf(true) / width
        val cropWidth = right - left + 1
        val cropHeight = mask.lastIndexOf(true) / width - top + 1

        // All channels are zero, not only alpha, so that a saved file does not contain the face.
        val argb = IntArray(cropWidth * cropHeight)
        val row = IntArray(image.width)
        for (y in 0 until image.height) {
            image.readRow(y, row)
            for (x in row.indices) {
                val index = format.orientation.getUprightIndex(x, y, image.width, image.height, width)
                if (!mask[index]) continue
                argb[(index / width - top) * cropWidth + index % width - left] = row[x] or (0xFF shl 24)
            }
        }
        return ArgbPixels(argb, cropWidth, cropHeight)
    }

    private fun countForegroundCells(): Int {
        var count = 0
        for ((mapper, scores) in windows) mapper.forEachForegroundCell(scores) { count++ }
        return count
    }
}
