package tumamba.litert

import android.content.Context
import android.content.res.AssetManager
import com.google.ai.edge.litert.Accelerator
import com.google.ai.edge.litert.CompiledModel
import com.google.ai.edge.litert.CompiledModel.GpuOptions
import com.google.ai.edge.litert.Environment
import com.google.ai.edge.litert.TensorBuffer
import tumamba.core.Artifact
import tumamba.core.Backend
import tumamba.core.CPU_THREAD_COUNT
import tumamba.core.Manifest
import tumamba.core.Model
import tumamba.core.ModelBundle
import tumamba.core.ModelRuntime
import tumamba.segmenter.ASSET_DIRECTORY
import tumamba.segmenter.RuntimeProvider

class LiteRtRuntimeProvider : RuntimeProvider {
    override fun createRuntime(context: Context): ModelRuntime = LiteRtRuntime(context.assets)
}

private class LiteRtRuntime(private val assets: AssetManager) : ModelRuntime {
    override val version = BuildConfig.LITERT_VERSION
    override val backends = listOf(Backend.LITERT_GPU_FP16, Backend.LITERT_GPU_FP32, Backend.LITERT_CPU)

    override fun loadModel(bundle: ModelBundle, artifact: Artifact, backend: Backend): Model =
        LiteRtModel(assets, "$ASSET_DIRECTORY/${artifact.file}", bundle.manifest, createOptions(backend))
}

private class LiteRtModel(
    assets: AssetManager,
    path: String,
    private val manifest: Manifest,
    options: CompiledModel.Options,
) : Model {
    // Without this, CompiledModel creates an environment and leaks it whenever the GPU rejects a model.
    private val environment = Environment.create()
    private val resources = mutableListOf<AutoCloseable>(environment)
    private val model: CompiledModel
    private val inputBuffers: List<TensorBuffer>
    private val outputBuffers: List<TensorBuffer>

    init {
        try {
            model = CompiledModel.create(assets, path, options, environment).also(resources::add)
            inputBuffers = model.createInputBuffers().also(resources::addAll)
            outputBuffers = model.createOutputBuffers().also(resources::addAll)
        } catch (error: Throwable) {
            close()
            throw error
        }
    }

    override fun run(inputs: List<FloatArray>): List<FloatArray> {
        for ((index, input) in inputs.withIndex()) {
            if (manifest.inputs[index].isInt64) {
                inputBuffers[index].writeLong(LongArray(input.size) { input[it].toLong() })
            } else {
                inputBuffers[index].writeFloat(input)
            }
        }
        model.run(inputBuffers, outputBuffers)
        return outputBuffers.zip(manifest.outputs) { buffer, spec ->
            if (!spec.isInt64) return@zip buffer.readFloat()
            val values = buffer.readLong()
            FloatArray(values.size) { values[it].toFloat() }
        }
    }

    override fun close() = resources.asReversed().forEach { it.close() }
}

private fun createOptions(backend: Backend): CompiledModel.Options =
    if (backend.usesGpu) {
        val precision = if (backend == Backend.LITERT_GPU_FP16) GpuOptions.Precision.FP16 else GpuOptions.Precision.FP32
        // Without Accelerator.CPU, compilation fails unless the GPU supports every operator.
        CompiledModel.Options(Accelerator.GPU).apply { gpuOptions = GpuOptions(precision = precision) }
    } else {
        CompiledModel.Options(Accelerator.CPU).apply {
            cpuOptions = CompiledModel.CpuOptions(numThreads = CPU_THREAD_COUNT)
        }
    }
