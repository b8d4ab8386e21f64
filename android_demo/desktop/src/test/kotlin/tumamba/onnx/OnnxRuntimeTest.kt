package tumamba.onnx

import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertNotNull
import kotlin.test.assertTrue
import tumamba.core.Backend
import tumamba.core.Classification
import tumamba.core.Device
import tumamba.core.ImageCase
import tumamba.core.Predictor
import tumamba.core.Segmentation
import tumamba.core.getVectorFile
import tumamba.core.openBundle
import tumamba.core.readCases
import tumamba.core.runBenchmark

/** Runs bundles from `tumamba export` on ONNX Runtime's JVM build, which has the same API as its Android build. */
class OnnxRuntimeTest {
    private val fusedRuntime = OnnxRuntime(getVectorFile("kernel_library_path.txt").readText())

    private fun assertPredictionsMatchPython(runtime: OnnxRuntime, expectedBackend: Backend) {
        for ((modelName, cases) in readCases("exported.json").map(::ImageCase).groupBy { it.modelName }) {
            Predictor({ openBundle(modelName) }, { listOf(runtime) }).use { predictor ->
                assertEquals(expectedBackend to "", predictor.backend to predictor.fallbackReason)
                val agreement = cases.minOf { computeAgreement(it, predictor) }
                println("$modelName on ${expectedBackend.label}: minimum agreement %.4f".format(agreement))
                assertTrue(agreement >= 0.995, modelName)
            }
        }
    }

    /** Returns the lowest class IoU, or the overlap of the class probabilities. */
    private fun computeAgreement(case: ImageCase, predictor: Predictor): Double =
        when (val prediction = predictor.predict(case.image, case.orientation)) {
            is Segmentation -> case.computeMinIou(prediction)
            is Classification -> prediction.scores.zip(case.expected, ::minOf).sum().toDouble()
        }

    @Test
    fun standardOperatorsMatchPython() = assertPredictionsMatchPython(OnnxRuntime(null), Backend.ONNX_CPU)

    @Test
    fun fusedKernelMatchesPython() = assertPredictionsMatchPython(fusedRuntime, Backend.ONNX_FUSED)

    /** A file runs correctly whether or not the kernel replaces its scans. Only the rounding differs. */
    @Test
    fun fusedKernelReplacesTheStandardOperators() {
        val bundle = openBundle("tongue")
        val input = FloatArray(bundle.manifest.inputs.single().elementCount) { it % 251f }
        val (fused, standard, repeated) =
            listOf(Backend.ONNX_FUSED, Backend.ONNX_CPU, Backend.ONNX_CPU).map { backend ->
                val model = fusedRuntime.loadModel(bundle, bundle.manifest.artifacts.single(), backend)!!
                model.use { it.run(listOf(input)).single() }
            }
        assertTrue(standard.contentEquals(repeated) && !standard.contentEquals(fused))
    }

    @Test
    fun invalidKernelLibraryFallsBackToStandardOperators() {
        val runtime = OnnxRuntime(getVectorFile("exported.json").path)
        Predictor({ openBundle("classification") }, { listOf(runtime) }).use {
            assertEquals(Backend.ONNX_CPU, it.backend)
            assertContains(it.fallbackReason, "fused kernel")
        }
    }

    @Test
    fun benchmarkRunsFloatAndIntegerTensorsWithoutScans() {
        val results = runBenchmark(openBundle("tensors"), listOf(fusedRuntime), Device("JVM", "", ""), 0.01)
        val row = results.rows.single()
        assertEquals(Backend.ONNX_CPU to "", row.check.candidate.backend to row.failures)
        assertNotNull(row.latency)
        getVectorFile("tensors/phone.json").writeText(results.toJson())
    }
}
