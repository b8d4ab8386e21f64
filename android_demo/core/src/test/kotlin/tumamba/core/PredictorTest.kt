package tumamba.core

import java.io.FileNotFoundException
import java.util.concurrent.ConcurrentHashMap
import kotlin.concurrent.thread
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertNotEquals
import kotlin.test.assertTrue
import tumamba.core.Backend.LITERT_CPU
import tumamba.core.Backend.LITERT_GPU_FP16
import tumamba.core.Backend.LITERT_GPU_FP32
import tumamba.core.Backend.ONNX_CPU
import tumamba.core.Backend.ONNX_FUSED

/** The model swaps the red and green channels and subtracts 100, so class 1 has the maximum on a red image. */
class PredictorTest {
    private val bundle = openBundle("backends")
    private val red = ArgbPixels(IntArray(12) { 0xFF0000 }, 4, 3)
    private val black = ArgbPixels(IntArray(12), 4, 3)

    /** The factor on each backend's output. Backends without one fail to load. */
    private val gains = ConcurrentHashMap<Backend, Float>()
    private var slowBackends = emptySet<Backend>()
    private lateinit var runtime: FakeRuntime

    private fun createRuntime(vararg backendGains: Pair<Backend, Float>): FakeRuntime {
        gains.clear()
        gains += backendGains
        runtime =
            FakeRuntime(*Backend.entries.toTypedArray(), rejecting = Backend.entries.toSet() - gains.keys) { (input) ->
                if (backend in slowBackends) Thread.sleep(50)
                // The result depends on the layout.
                val stride = if (artifact.isChannelsLast) 1 else input.size / 3
                val source = IntArray(input.size) { it + stride * listOf(1, -1, 0)[it / stride % 3] }
                listOf(FloatArray(input.size) { (input[source[it]] - 100) * gains.getValue(backend) })
            }
        return runtime
    }

    private fun createPredictor(vararg gains: Pair<Backend, Float>, precision: String? = null, useGpu: Boolean = true) =
        createRuntime(*gains).let { Predictor({ bundle }, { listOf(it) }, precision, useGpu) }

    private fun getOpenModels() = runtime.models.filterNot { it.isClosed }

    private fun getErrorMessage(block: () -> Unit) = assertFailsWith<TumambaException> { block() }.message!!

    @Test
    fun selectsTheFastestPassingBackend() {
        val backends = setOf(LITERT_GPU_FP16, LITERT_CPU, ONNX_FUSED)
        for (fastest in backends) {
            slowBackends = backends - fastest
            createPredictor(*backends.map { it to 1f }.toTypedArray()).use {
                assertEquals(fastest, it.backend)
                assertEquals("", it.fallbackReason)
                assertEquals(listOf(fastest), getOpenModels().map { model -> model.backend })
                assertEquals(setOf(1), it.segment(red).computeClassMap().toSet())
            }
        }
    }

    @Test
    fun skipsAFasterBackendThatFailsTheSelfCheck() {
        slowBackends = setOf(ONNX_CPU)
        createPredictor(LITERT_GPU_FP16 to 1.03f, ONNX_FUSED to 0f, ONNX_CPU to 1f).use {
            assertEquals(ONNX_CPU, it.backend)
            assertContains(it.fallbackReason, "model.fp16.tflite on LiteRT GPU fp16: self-check error")
            assertContains(it.fallbackReason, "fused kernel: self-check error 1.0")
            assertContains(it.fallbackReason, "LiteRT CPU: rejected")
            assertEquals(1, getOpenModels().size)
        }
    }

    @Test
    fun triesFp32ArithmeticOnTheGpu() =
        createPredictor(LITERT_GPU_FP16 to Float.NaN, LITERT_GPU_FP32 to 1.01f).use {
            assertEquals(LITERT_GPU_FP32, it.backend)
        }

    @Test
    fun optionsRestrictTheCandidates() {
        createPredictor(LITERT_GPU_FP16 to 1f, LITERT_CPU to 1f, useGpu = false).use { it.backend }
        assertEquals(listOf("model.fp32.tflite"), runtime.models.map { it.artifact.file })
        createPredictor(LITERT_CPU to 1f, precision = "int8").use { it.backend }
        assertEquals(listOf("model.int8.tflite"), runtime.models.map { it.artifact.file })
    }

    @Test
    fun replacesABackendThatOverflowsLater() {
        slowBackends = setOf(LITERT_CPU)
        createPredictor(LITERT_GPU_FP16 to 1f, LITERT_CPU to 1f, precision = "fp16").use {
            assertEquals(LITERT_GPU_FP16, it.backend)
            gains[LITERT_GPU_FP16] = Float.NaN
            assertTrue(it.segment(red).hasForeground)
            assertEquals(LITERT_CPU, it.backend)
            assertContains(it.fallbackReason, "LiteRT GPU fp16: NaN")
            assertEquals(1, getOpenModels().size)

            gains[LITERT_CPU] = Float.NaN
            assertContains(getErrorMessage { it.segment(red) }, "NaN")
            gains[LITERT_CPU] = 1f
            assertTrue(it.segment(red).hasForeground)
        }
    }

    @Test
    fun throwsIfEveryBackendFailsTheSelfCheck() =
        createPredictor(LITERT_GPU_FP32 to 1.01f, ONNX_CPU to 1.01f, precision = "fp32").use {
            assertContains(getErrorMessage { it.segment(red) }, "ONNX Runtime CPU: self-check error")
            assertEquals(emptyList(), getOpenModels())
        }

    @Test
    fun modelStaysOnOneThreadAndResultsSurviveClose() {
        val predictor = createPredictor(LITERT_CPU to 1f)
        val firstResult = predictor.segment(red)
        List(4) { thread { predictor.segment(black) } }.forEach(Thread::join)
        assertFalse(predictor.segment(black).hasForeground)
        val model = runtime.models.single()
        val owner = model.threads.single()
        repeat(2) { predictor.close() }
        owner.join()
        assertTrue(model.isClosed)
        assertEquals(setOf(owner), model.threads)
        assertNotEquals(Thread.currentThread(), owner)
        assertTrue(firstResult.mask().all { it })
        assertContains(getErrorMessage { predictor.segment(red) }, "closed")
    }

    @Test
    fun invalidBundleErrorsNameTheCause() {
        fun getErrorAfterEdit(fileName: String, edit: (String) -> String) = getErrorMessage {
            val edited = ModelBundle {
                val file = getAssetFile("backends", it)
                if (it == fileName) edit(file.readText()).byteInputStream() else file.inputStream()
            }
            Predictor({ edited }, { listOf(createRuntime(LITERT_CPU to 1f)) }).use { it.backend }
        }
        fun getErrorAfterReplace(old: String, new: String) = getErrorAfterEdit("manifest.json") { it.replace(old, new) }
        assertContains(getErrorMessage { ModelBundle { throw FileNotFoundException(it) } }, "add_model.py")
        assertContains(getErrorAfterEdit("manifest.json") { it.take(99) }, "invalid")
        assertContains(getErrorAfterReplace("format_version\": ", "format_version\": 9"), "version")
        assertContains(getErrorAfterReplace("\"stretch\"", "\"tile\""), "unknown value tile")
        assertContains(getErrorAfterReplace("\"segmentation\"", "\"tensors\""), "only be benchmarked")
        assertContains(getErrorAfterEdit("output0.bin") { "" }, "has 0 bytes")
    }

    @Test
    fun invalidCallErrorsNameTheCause() {
        Predictor({ bundle }, { emptyList() }).use {
            assertContains(getErrorMessage { it.backend }, "project(\":onnx\")")
        }
        createPredictor(precision = "int4").use { assertContains(getErrorMessage { it.backend }, "precision=int4") }
        createPredictor(LITERT_CPU to 1f).use {
            assertContains(getErrorMessage { it.classify(red) }, "segment()")
            assertContains(getErrorMessage { it.segment(ArgbPixels(IntArray(0), 0, 0)) }, "empty")
            assertContains(getErrorMessage { it.segment(red).cutOut(ArgbPixels(IntArray(12), 3, 4)) }, "is 3×4")
        }
    }

    /** tools/test_add_model.py then parses the JSON with the Python schema. */
    @Test
    fun benchmarkTimesOnlyPassingBackends() {
        createRuntime(LITERT_GPU_FP16 to 1f, LITERT_GPU_FP32 to Float.NaN, LITERT_CPU to 1f)
        val results = runBenchmark(bundle, listOf(runtime), Device("A \"phone\"", "Android", "arm"), seconds = 0.01)
        assertEquals(listOf(false, false, true, true, true, true, true), results.rows.map { it.latency != null })
        assertEquals(emptyList(), getOpenModels())
        getVectorFile("backends/phone.json").writeText(results.toJson())
    }
}
