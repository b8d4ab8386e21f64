package tumamba.onnx

import android.content.Context
import android.system.Os
import dalvik.system.BaseDexClassLoader
import tumamba.core.ModelRuntime
import tumamba.segmenter.RuntimeProvider

class OnnxRuntimeProvider : RuntimeProvider {
    override fun createRuntime(context: Context): ModelRuntime {
        // ONNX Runtime reads this when it initializes. Telemetry is enabled by default.
        Os.setenv("ORT_DISABLE_TELEMETRY", "1", true)
        // Null on an ABI without the library, such as an x86-64 emulator's.
        return OnnxRuntime((context.classLoader as? BaseDexClassLoader)?.findLibrary("tumamba_kernels"))
    }
}
