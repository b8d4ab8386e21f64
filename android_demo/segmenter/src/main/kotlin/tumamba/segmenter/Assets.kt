package tumamba.segmenter

import android.content.Context
import android.os.Build
import java.util.ServiceLoader
import tumamba.core.BenchmarkResults
import tumamba.core.Device
import tumamba.core.ModelBundle
import tumamba.core.ModelRuntime
import tumamba.core.runBenchmark

/** The asset directory that add_model.py copies a bundle to. */
const val ASSET_DIRECTORY = "tumamba"

/** The service that each runtime module registers in META-INF/services. */
interface RuntimeProvider {
    fun createRuntime(context: Context): ModelRuntime
}

/** Checks and times each of the app's artifacts on the GPU and the CPU. Blocks until it is done or interrupted. */
fun benchmarkModels(context: Context, seconds: Double = 3.0): BenchmarkResults {
    val device = Device("${Build.MANUFACTURER} ${Build.MODEL}", "Android ${Build.VERSION.RELEASE}", Build.HARDWARE)
    return runBenchmark(openAssetBundle(context), createRuntimes(context), device, seconds)
}

internal fun openAssetBundle(context: Context) = ModelBundle { context.assets.open("$ASSET_DIRECTORY/$it") }

internal fun createRuntimes(context: Context): List<ModelRuntime> =
    ServiceLoader.load(RuntimeProvider::class.java, RuntimeProvider::class.java.classLoader).map {
        it.createRuntime(context)
    }
