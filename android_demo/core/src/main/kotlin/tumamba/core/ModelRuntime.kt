package tumamba.core

/** The CPU thread count. Additional threads would run on a phone's efficiency cores and delay the others. */
val CPU_THREAD_COUNT = minOf(4, Runtime.getRuntime().availableProcessors())

/**
 * A way to execute the artifacts of one export [target]. Each target's entries are ordered fastest first.
 * [benchName] is the backend's name in `tumamba bench`.
 */
enum class Backend(val target: String, val benchName: String, val label: String) {
    LITERT_GPU_FP16("litert", "gpu", "LiteRT GPU fp16"),
    LITERT_GPU_FP32("litert", "gpu", "LiteRT GPU fp32"),
    LITERT_CPU("litert", "cpu", "LiteRT CPU"),
    ONNX_FUSED("onnx", "CPUExecutionProvider+kernel", "ONNX Runtime CPU, fused kernel"),
    ONNX_CPU("onnx", "CPUExecutionProvider", "ONNX Runtime CPU");

    val usesGpu = benchName == "gpu"
}

/** A loaded artifact. Only the thread that loaded it may run and close it. */
interface Model : AutoCloseable {
    /**
     * Returns the outputs in new arrays. Tensors are in the manifest's order and the artifact's layout. int64 tensors
     * are passed as floats too, which is exact up to 2^24.
     */
    fun run(inputs: List<FloatArray>): List<FloatArray>
}

/** An inference library. Each has its own module, so that an app includes only those that it uses. */
interface ModelRuntime {
    val version: String
    val backends: List<Backend>

    /** Returns null if [backend] does not apply to [artifact], and throws if it fails to load it. */
    fun loadModel(bundle: ModelBundle, artifact: Artifact, backend: Backend): Model?
}

/** Adapts an NHWC artifact to PyTorch's axis order, which the rest of this module uses. */
internal class ChannelsLastModel(private val delegate: Model, private val manifest: Manifest) : Model by delegate {
    private val inputBuffers = manifest.inputs.map { if (it.needsTranspose) FloatArray(it.elementCount) else null }

    override fun run(inputs: List<FloatArray>): List<FloatArray> {
        val channelsLast =
            manifest.inputs.mapIndexed { index, (_, shape) ->
                val buffer = inputBuffers[index] ?: return@mapIndexed inputs[index]
                transpose(inputs[index], shape[1], shape[2] * shape[3], buffer)
            }
        return delegate.run(channelsLast).zip(manifest.outputs) { output, spec ->
            if (!spec.needsTranspose) return@zip output
            transpose(output, spec.shape[2] * spec.shape[3], spec.shape[1], FloatArray(output.size))
        }
    }
}

private val TensorSpec.needsTranspose
    get() = shape.size == 4 && shape[1] > 1

/** Transposes each [rowCount] × [columnCount] matrix of the batch [source] into [destination]. */
private fun transpose(source: FloatArray, rowCount: Int, columnCount: Int, destination: FloatArray): FloatArray {
    var index = 0
    while (index < source.size) {
        val offset = index
        for (row in 0 until rowCount) {
            for (column in 0 until columnCount) destination[offset + column * rowCount + row] = source[index++]
        }
    }
    return destination
}
