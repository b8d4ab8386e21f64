package com.google.ai.edge.litert

import android.content.res.AssetManager

enum class Accelerator {
    CPU,
    GPU,
}

interface Environment : AutoCloseable {
    companion object {
        external fun create(): Environment
    }
}

interface TensorBuffer : AutoCloseable {
    fun writeFloat(data: FloatArray)

    fun writeLong(data: LongArray)

    fun readFloat(): FloatArray

    fun readLong(): LongArray
}

interface CompiledModel : AutoCloseable {
    fun createInputBuffers(): List<TensorBuffer>

    fun createOutputBuffers(): List<TensorBuffer>

    fun run(inputs: List<TensorBuffer>, outputs: List<TensorBuffer>)

    class CpuOptions(numThreads: Int?)

    class GpuOptions(precision: Precision?) {
        enum class Precision {
            FP16,
            FP32,
        }
    }

    class Options(vararg accelerators: Accelerator) {
        var cpuOptions: CpuOptions? = null
        var gpuOptions: GpuOptions? = null
    }

    companion object {
        external fun create(assets: AssetManager, name: String, options: Options, env: Environment?): CompiledModel
    }
}
