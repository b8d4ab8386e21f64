package tumamba.core

import java.nio.ByteBuffer

internal fun createSquareSpec(channelCount: Int, size: Int) = TensorSpec("tensor", listOf(1, channelCount, size, size))

/** The pre- and postprocessing of a camera frame that needs a 90° rotation, for a 256 px tongue model. */
internal class FrameWorkload(width: Int, height: Int, outputSize: Int) {
    private val image = RgbaPixels(ByteBuffer.allocateDirect(4 * width * height), width, height, 4 * width)
    private val format = ImageFormat(width, height, Orientation.ROTATE_90)
    private val inputSpec = createSquareSpec(3, 256)
    private val preprocessing = Preprocessing(Fit.LETTERBOX)
    private val geometry = planWindows(format, inputSpec, preprocessing, coversImage = true).single()
    private val writer = InputWriter(geometry, inputSpec, preprocessing)
    private val mapper = MaskMapper(geometry, createSquareSpec(1, outputSize))
    private val logits = createDiscLogits(outputSize)
    private val scores = BinaryScoreMap(logits, 0f)
    private val outline = Outline()
    private val mask = BooleanArray(width * height)

    fun writeInput() {
        writer.write(image)
    }

    fun traceOutline() {
        outline.clear()
        var foregroundCount = 0
        mapper.forEachForegroundCell(scores) { foregroundCount++ }
        if (logits.all { it.isFinite() } && foregroundCount > 0) mapper.traceOutline(scores, outline)
    }

    fun fillMask() {
        mask.fill(false)
        mapper.forEachForegroundRun(scores) { start, end, _ -> mask.fill(true, start, end) }
    }
}

fun main() {
    println("| Image | Logits | Letterbox | Outline | Full-size mask |\n|---|---|---|---|---|")
    for ((width, height, outputSize) in
        listOf(Triple(640, 480, 64), Triple(640, 480, 256), Triple(1280, 720, 64), Triple(4080, 3060, 64))) {
        val workload = FrameWorkload(width, height, outputSize)
        val steps = listOf(workload::writeInput, workload::traceOutline, workload::fillMask)
        val mediansMs = steps.map { measureLatency(0.8, it).getPercentile(50) }
        println("| $width×$height | $outputSize² | ${mediansMs.joinToString(" | ") { "%.2f".format(it) }} |")
    }
}
