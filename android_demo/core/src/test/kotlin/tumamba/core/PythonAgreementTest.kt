package tumamba.core

import java.nio.ByteBuffer
import kotlin.math.abs
import kotlin.math.hypot
import kotlin.test.Test
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertNull
import kotlin.test.assertTrue

/** Compares preprocessing with Python's on the same image, and postprocessing on the same model output. */
class PythonAgreementTest {
    /** One task serves all cases of a model, so that state left from another image size would show. */
    private fun forEachCase(test: (ImageCase, Manifest, input: FloatArray, Prediction) -> Unit) {
        for ((modelName, cases) in readCases("processing.json").map(::ImageCase).groupBy { it.modelName }) {
            val manifest = openBundle(modelName).manifest
            val task = ImageTask(manifest)
            for (case in cases) {
                val inputs = task.preprocess(case.image, case.orientation)
                val outputs = case.output.asList().chunked(manifest.outputs[0].elementCount) { it.toFloatArray() }
                test(case, manifest, inputs.reduce(FloatArray::plus), task.postprocess(outputs))
            }
        }
    }

    private fun forEachSegmentation(test: (ImageCase, Manifest, Segmentation) -> Unit) =
        forEachCase { case, manifest, _, prediction ->
            if (manifest.task != "classification") test(case, manifest, prediction as Segmentation)
        }

    @Test
    fun inputsMatch() = forEachCase { case, manifest, input, _ ->
        assertEquals(case.input.size, input.size)
        val level = manifest.preprocessing!!.run { (white - black) / 255 }
        val errors = input.indices.map { abs(input[it] - case.input[it]) / level }
        // Python rounds to 8 bits between passes. It first halves large photos, which averages noise differently.
        if (case.image.width * case.image.height < 1_000_000) {
            assertTrue(errors.max() < 1.01, "$case differs by ${errors.max()} levels")
        }
        assertTrue(errors.average() < 1, "$case differs by ${errors.average()} levels on average")
    }

    @Test
    fun classMapsMatch() = forEachSegmentation { case, _, result ->
        val uprightWidth = if (case.orientation.isTransposed) case.image.height else case.image.width
        assertEquals(uprightWidth to case.expected.size, result.width to result.width * result.height, "$case")
        assertEquals(case.expected.any { it > 0 }, result.hasForeground, "$case")
        val iou = case.computeMinIou(result)
        assertTrue(iou >= 0.9999, "$case has IoU $iou")
        assertContentEquals(result.computeClassMap().map { it > 0 }, result.mask().asList(), "$case")
    }

    @Test
    fun foregroundLabelsNameTheClassesInTheMask() = forEachSegmentation { case, manifest, result ->
        val classes = case.expected.map { it.toInt() }.toSortedSet() - 0
        assertEquals(classes.map(manifest::getLabel), result.getForegroundLabels(), "$case")
    }

    @Test
    fun outlineFollowsClassBoundaries() = forEachSegmentation { case, manifest, result ->
        val outline = result.outline()
        assertEquals(0, outline.size % 4)
        assertEquals(result.hasForeground, outline.size > 0, "$case")
        // The windows of a crop disagree at their seams, which the outline does not follow.
        if (manifest.preprocessing!!.fit == Fit.CROP) return@forEachSegmentation
        val (width, classes) = result.width to case.expected
        val boundary =
            (0 until classes.size - width).filter {
                classes[it] != classes[it + width] || (it % width > 0 && classes[it] != classes[it - 1])
            }
        val points = (0 until outline.size step 2).map { outline.points[it] to outline.points[it + 1] }
        fun computeDistance(x: Float, y: Float, pixel: Int) = hypot(x - pixel % width, y - pixel / width)
        val cellSize = maxOf(width, result.height).toFloat() / manifest.outputs[0].shape.takeLast(2).min()
        // Where three classes meet, the boundaries' position inside the cell is approximate.
        val maxDistance = if (manifest.task == "tongue") 2f else 2 + cellSize
        for ((x, y) in points) {
            // A mask cannot show a boundary beyond the centers of its outermost pixels.
            val isOnBorder = minOf(x, y, width - x, result.height - y) <= 0.5f
            assertTrue(isOnBorder || boundary.any { computeDistance(x, y, it) < maxDistance }, "$case: $x, $y")
        }
        val maxGap = 2 + cellSize
        assertTrue(boundary.all { points.any { (x, y) -> computeDistance(x, y, it) < maxGap } }, "$case has a gap")
    }

    @Test
    fun cutOutContainsOnlyForegroundPixels() = forEachSegmentation { case, _, result ->
        val cutOut = result.cutOut(case.image)
        if (!result.hasForeground) return@forEachSegmentation assertNull(cutOut)
        val mask = result.mask()
        val foreground = mask.indices.filter { mask[it] }
        val columns = foreground.minOf { it % result.width }..foreground.maxOf { it % result.width }
        val rows = foreground.first() / result.width..foreground.last() / result.width
        val matrix = case.orientation.createUprightToStoredMatrix(case.image.width, case.image.height)
        val expected =
            IntArray(columns.count() * rows.count()) {
                val x = columns.first + it % cutOut!!.width
                val y = rows.first + it / cutOut.width
                fun applyMatrixRow(offset: Int) =
                    (matrix[offset] * (x + 0.5f) + matrix[offset + 1] * (y + 0.5f) + matrix[offset + 2]).toInt()
                val storedIndex = applyMatrixRow(3) * case.image.width + applyMatrixRow(0)
                if (mask[y * result.width + x]) ByteBuffer.wrap(case.rgba).getInt(4 * storedIndex).rotateRight(8) else 0
            }
        assertContentEquals(expected, cutOut!!.argb, "$case")
    }

    @Test
    fun classScoresMatch() = forEachCase { case, manifest, _, prediction ->
        if (manifest.task != "classification") return@forEachCase
        val scores = (prediction as Classification).scores
        assertEquals(case.expected.size, scores.size)
        for (index in scores.indices) assertEquals(case.expected[index], scores[index], 1e-6f, "$case")
        val top = prediction.getTopClasses(1).single()
        assertEquals(case.expected.indices.maxBy { case.expected[it] }, top.index)
        assertEquals(manifest.labels.getOrNull(top.index) ?: "${top.index}", top.label)
    }
}
