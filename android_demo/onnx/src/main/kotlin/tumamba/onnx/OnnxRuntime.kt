package tumamba.onnx

import ai.onnxruntime.OnnxJavaType
import ai.onnxruntime.OnnxTensor
import ai.onnxruntime.OrtEnvironment
import ai.onnxruntime.OrtSession
import java.nio.ByteBuffer
import java.nio.ByteOrder
import tumamba.core.Artifact
import tumamba.core.Backend
import tumamba.core.CPU_THREAD_COUNT
import tumamba.core.Model
import tumamba.core.ModelBundle
import tumamba.core.ModelRuntime
import tumamba.core.TensorSpec

private const val FUSED_SCANS_KEY = "tumamba.fused_scans"
private val environment by lazy { OrtEnvironment.getEnvironment().apply { setTelemetry(false) } }

/**
 * Runs ONNX artifacts on the CPU, on Android or on a desktop JVM.
 *
 * @param kernelLibraryPath The fused scan kernel's library. If null, scans run as standard operators.
 */
class OnnxRuntime(private val kernelLibraryPath: String?) : ModelRuntime {
    override val version: String by lazy { environment.version }
    override val backends = listOfNotNull(Backend.ONNX_FUSED.takeIf { kernelLibraryPath != null }, Backend.ONNX_CPU)

    override fun loadModel(bundle: ModelBundle, artifact: Artifact, backend: Backend): Model? {
        if (backend == Backend.ONNX_CPU) return OnnxModel(bundle, artifact, kernelLibraryPath = null)
        val model = OnnxModel(bundle, artifact, kernelLibraryPath)
        if (model.hasFusedScans) return model
        model.close()
        return null
    }
}

private class OnnxModel(bundle: ModelBundle, artifact: Artifact, kernelLibraryPath: String?) : Model {
    private val resources = mutableListOf<AutoCloseable>()
    private val session: OrtSession
    private val inputBuffers = bundle.manifest.inputs.map(::InputBuffer)
    private val feed: Map<String, OnnxTensor>

    init {
        try {
            val environment = environment
            // Closing the options unloads the kernel library, so they must outlive the session.
            val options = OrtSession.SessionOptions().also(resources::add)
            options.setIntraOpNumThreads(CPU_THREAD_COUNT)
            // Otherwise idle threads spin between frames, which drains the battery.
            options.addConfigEntry("session.force_spinning_stop", "1")
            kernelLibraryPath?.let(options::registerCustomOpLibrary)
            session = environment.createSession(bundle.readArtifact(artifact), options).also(resources::add)
            feed = inputBuffers.associate { it.spec.name to it.createTensor().also(resources::add) }
        } catch (error: Throwable) {
            close()
            throw error
        }
    }

    val hasFusedScans
        get() = FUSED_SCANS_KEY in session.metadata.customMetadata

    override fun run(inputs: List<FloatArray>): List<FloatArray> {
        for ((index, input) in inputs.withIndex()) inputBuffers[index].write(input)
        return session.run(feed).use { result -> List(result.size()) { readTensor(result[it] as OnnxTensor) } }
    }

    override fun close() = resources.asReversed().forEach { it.close() }
}

/** A direct buffer, which its tensor reads without a copy. */
private class InputBuffer(val spec: TensorSpec) {
    private val type = if (spec.isInt64) OnnxJavaType.INT64 else OnnxJavaType.FLOAT
    private val bytes = ByteBuffer.allocateDirect(spec.elementCount * type.size).order(ByteOrder.nativeOrder())

    fun createTensor(): OnnxTensor =
        OnnxTensor.createTensor(environment, bytes, spec.shape.map(Int::toLong).toLongArray(), type)

    fun write(values: FloatArray) {
        if (spec.isInt64) {
            bytes.asLongBuffer().put(LongArray(values.size) { values[it].toLong() })
        } else {
            bytes.asFloatBuffer().put(values)
        }
    }
}

private fun readTensor(tensor: OnnxTensor): FloatArray {
    val values = tensor.longBuffer ?: return tensor.floatBuffer.array()
    return FloatArray(values.remaining()) { values[it].toFloat() }
}
