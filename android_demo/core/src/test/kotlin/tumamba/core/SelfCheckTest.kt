package tumamba.core

import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertNull

class SelfCheckTest {
    @Test
    fun errorsAndVerdictsMatchPython() {
        for (case in readCases("self_check.json")) {
            val bundle = openBundle(case.getString("model"))
            val artifact = bundle.manifest.artifacts.single { it.file == case.getString("artifact") }
            val outputs = bundle.manifest.outputs.indices.map { readFloats("${case.getString("path")}.$it") }
            val runtime = FakeRuntime(Backend.ONNX_CPU) { outputs }
            val results = mutableListOf<CheckResult>()
            val model = loadFirstPassing(bundle, listOf(Candidate(runtime, artifact, Backend.ONNX_CPU)), results)
            assertEquals(case.getBoolean("passes"), model != null, "$case")
            val expectedError = case.optDouble("error", Double.POSITIVE_INFINITY)
            assertEquals(expectedError, results.single().error!!, 1e-6 * minOf(expectedError, 1e9), "$case")
        }
    }

    @Test
    fun releasedBundleWithLargeToleranceRejectsZerosAndNoise() {
        val bundle = openBundle("released")
        val artifact = bundle.manifest.artifacts.single()
        val expected = bundle.readSelfCheck(artifact).outputs.single()
        for (output in listOf(FloatArray(expected.size), expected.clone().apply { reverse() })) {
            val candidate = Candidate(FakeRuntime(Backend.ONNX_CPU) { listOf(output) }, artifact, Backend.ONNX_CPU)
            assertNull(loadFirstPassing(bundle, listOf(candidate), mutableListOf()))
        }
    }
}
