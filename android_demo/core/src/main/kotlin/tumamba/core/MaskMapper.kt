package tumamba.core

import kotlin.math.ceil

/** Line segments as x0, y0, x1, y1, for `Canvas.drawLines(points, 0, size, paint)`. Reuse it between frames. */
class Outline {
    var points = FloatArray(4096)
        private set

    var size = 0
        private set

    fun clear() {
        size = 0
    }

    internal fun addPoint(x: Float, y: Float) {
        if (size == points.size) points = points.copyOf(2 * size)
        points[size++] = x
        points[size++] = y
    }
}

/** One axis of a score map, on which cell i has its center at position i. */
internal class CellAxis(private val axis: AxisGeometry, val cellCount: Int) {
    private val scale = cellCount.toDouble() / axis.inputLength
    private val contentStart = axis.contentOffset * scale - 0.5
    private val windowStart = axis.windowPixels.first
    private val step = axis.contentLength * scale / (axis.windowPixels.last + 1 - windowStart)
    private val positions =
        DoubleArray(axis.imageLength) {
            (contentStart + (it + 0.5 - windowStart) * step).coerceIn(0.0, cellCount - 1.0)
        }

    val pixels = axis.keptPixels

    /** The cells whose centers are on [pixels], and not on padding. */
    val contentCells = findFirstCell(pixels.first) until findFirstCell(pixels.last + 1)

    /** For each pixel, the preceding cell and the interpolation weight of the following one. */
    val lowerCells = IntArray(axis.imageLength) { positions[it].toInt() }
    val weights = FloatArray(axis.imageLength) { (positions[it] - lowerCells[it]).toFloat() }

    /** For each cell, the end of the range of pixels that have it as their lower cell. */
    val pixelEnds = IntArray(cellCount).also { for (pixel in pixels) it[lowerCells[pixel]] = pixel + 1 }

    /** The cells that [pixels] are interpolated from, except a last one that has no following cell. */
    val tracedCells = lowerCells[pixels.first]..minOf(lowerCells[pixels.last], cellCount - 2)

    fun convertToImage(position: Float) =
        (windowStart + (position - contentStart) / step).toFloat().coerceIn(pixels.first.toFloat(), pixels.last + 1f)

    private fun findFirstCell(edge: Int) =
        ceil(contentStart + (edge - windowStart) * step - 1e-9).toInt().coerceIn(0, cellCount)
}

/** Maps score maps to a window of upright images of one format. Allocates nothing per image, and is thread-safe. */
internal class MaskMapper(val geometry: ImageGeometry, output: TensorSpec) {
    private val xAxis = CellAxis(geometry.xAxis, output.shape.last())
    private val yAxis = CellAxis(geometry.yAxis, output.shape[output.shape.size - 2])
    private val stride = xAxis.cellCount
    val contentCellCount = xAxis.contentCells.count() * yAxis.contentCells.count()

    /** Calls [action] with the class of each cell on the image that is not background. */
    inline fun forEachForegroundCell(scores: ScoreMap, action: (classIndex: Int) -> Unit) {
        for (y in yAxis.contentCells) {
            for (x in xAxis.contentCells) scores.getClass(y * stride + x).let { if (it != 0) action(it) }
        }
    }

    /** Upsamples [scores], and calls [action] with each run of foreground pixels, as row-major indices. */
    inline fun forEachForegroundRun(scores: ScoreMap, action: (start: Int, end: Int, classIndex: Int) -> Unit) {
        for (y in yAxis.pixels) {
            val down = if (yAxis.lowerCells[y] < yAxis.cellCount - 1) stride else 0
            val rowStart = y * geometry.xAxis.imageLength
            var x = xAxis.pixels.first
            while (x <= xAxis.pixels.last) {
                val column = xAxis.lowerCells[x]
                val cell = yAxis.lowerCells[y] * stride + column
                val right = if (column < stride - 1) 1 else 0
                val end = xAxis.pixelEnds[column]
                if (isUniform(scores, cell, right, down)) {
                    scores.getClass(cell).let { if (it != 0) action(rowStart + x, rowStart + end, it) }
                } else {
                    for (pixel in x until end) {
                        val classIndex =
                            scores.interpolateClass(cell, right, down, xAxis.weights[pixel], yAxis.weights[y])
                        if (classIndex != 0) action(rowStart + pixel, rowStart + pixel + 1, classIndex)
                    }
                }
                x = end
            }
        }
    }

    /** Adds the class boundaries to [outline], by marching squares on the cells. */
    fun traceOutline(scores: ScoreMap, outline: Outline) {
        for (y in yAxis.tracedCells) {
            for (x in xAxis.tracedCells) {
                if (isUniform(scores, y * stride + x, 1, stride)) continue
                addCrossing(scores, x, y, 1, 0, outline)
                addCrossing(scores, x + 1, y, 0, 1, outline)
                addCrossing(scores, x, y + 1, 1, 0, outline)
                addCrossing(scores, x, y, 0, 1, outline)
                // Points pair up into segments. Where three classes meet, the third is joined to the second.
                if (outline.size % 4 != 0) {
                    outline.addPoint(outline.points[outline.size - 4], outline.points[outline.size - 3])
                }
            }
        }
    }

    /** If four adjacent cells have one class, so does every point between them. */
    private fun isUniform(scores: ScoreMap, cell: Int, right: Int, down: Int): Boolean {
        val classIndex = scores.getClass(cell)
        return scores.getClass(cell + right) == classIndex &&
            scores.getClass(cell + down) == classIndex &&
            scores.getClass(cell + down + right) == classIndex
    }

    private fun addCrossing(scores: ScoreMap, x: Int, y: Int, dx: Int, dy: Int, outline: Outline) {
        val from = y * stride + x
        val to = from + dy * stride + dx
        if (scores.getClass(from) == scores.getClass(to)) return
        val fraction = scores.findBoundary(from, to)
        outline.addPoint(xAxis.convertToImage(x + dx * fraction), yAxis.convertToImage(y + dy * fraction))
    }
}
