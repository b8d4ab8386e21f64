package tumamba.core

import com.sun.management.ThreadMXBean
import java.lang.management.ManagementFactory
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

class FrameTest {
    @Test
    fun processingAllocatesNothingPerFrame() {
        val workload = FrameWorkload(640, 480, outputSize = 256)
        val threads = ManagementFactory.getThreadMXBean() as ThreadMXBean
        val allocatedBytes =
            List(5) {
                val before = threads.currentThreadAllocatedBytes
                workload.writeInput()
                workload.traceOutline()
                workload.fillMask()
                threads.currentThreadAllocatedBytes - before
            }
        // The first frames also load classes.
        assertEquals(0, allocatedBytes.min())
    }

    @Test
    fun extremeSizesAreCoveredWithEveryFitAndFilter() {
        val spec = createSquareSpec(3, 64)
        val preprocessings =
            Fit.entries.flatMap { fit -> Interpolation.entries.map { Preprocessing(fit, interpolation = it) } }
        val foreground = BinaryScoreMap(FloatArray(256) { 1f }, 0f)
        for ((width, height) in listOf(1 to 1, 1 to 200, 300 to 2, 63 to 65)) {
            val image = ArgbPixels(IntArray(width * height) { -1 }, width, height)
            for (preprocessing in preprocessings) {
                val message = "$width×$height, $preprocessing"
                val mask = BooleanArray(width * height)
                val format = ImageFormat(width, height, Orientation.ROTATE_90)
                for (window in planWindows(format, spec, preprocessing, coversImage = true)) {
                    val whiteCount = InputWriter(window, spec, preprocessing).write(image).count { it == 255f }
                    assertEquals(3 * window.xAxis.contentLength * window.yAxis.contentLength, whiteCount, message)
                    val mapper = MaskMapper(window, createSquareSpec(1, 16))
                    mapper.forEachForegroundRun(foreground) { start, end, _ -> mask.fill(true, start, end) }
                }
                assertTrue(mask.all { it }, message)
            }
        }
    }

    @Test
    fun rotationsMapToExifOrientations() {
        val orientations = listOf(0, 90, 180, 270, -90).map(Orientation::fromRotation)
        assertEquals(listOf(1, 6, 3, 8, 8).map(Orientation::fromExif), orientations)
        assertEquals(Orientation.UPRIGHT, Orientation.fromExif(0))
        assertFailsWith<TumambaException> { Orientation.fromRotation(45) }
    }

    @Test
    fun latencyStatisticsMatchNumpy() {
        val latency = Latency(listOf(10.0, 1.0, 3.0, 2.0))
        for ((percent, expected) in listOf(0 to 1.0, 50 to 2.5, 90 to 7.9, 100 to 10.0)) {
            assertEquals(expected, latency.getPercentile(percent), 1e-9)
        }
        assertEquals(3.5355339, latency.std, 1e-6)
        assertEquals(listOf(1.0, 2.0, 5.0), listOf(1.0, 3.0, 7.0).map(MovingAverage(2)::add))
    }

    @Test
    fun interruptStopsMeasurement() {
        assertFailsWith<InterruptedException> { measureLatency(60.0) { Thread.currentThread().interrupt() } }
    }
}
