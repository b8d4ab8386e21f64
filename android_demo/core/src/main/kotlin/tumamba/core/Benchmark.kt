package tumamba.core

import kotlin.math.hypot
import org.json.JSONArray
import org.json.JSONObject

private const val RESULTS_FORMAT_VERSION = 1
private val PERCENTILES = mapOf("min" to 0, "p50" to 50, "p90" to 90, "p95" to 95, "p99" to 99, "max" to 100)

data class Device(val name: String, val os: String, val cpu: String)

/** One artifact on the GPU or the CPU. [latency] is null unless a backend passed the self-check. */
class BenchmarkRow(val check: CheckResult, val failures: String, val latency: Latency?)

/** The median pre- and postprocessing times, for a bundle that takes images. */
class ProcessingTimes(val preMs: Double, val postMs: Double)

class BenchmarkResults(
    private val modelName: String,
    private val device: Device,
    val rows: List<BenchmarkRow>,
    val processingTimes: ProcessingTimes?,
) {
    /** Serializes the results in the schema of runtimes/bench/results.py. */
    fun toJson(): String {
        val deviceJson =
            JSONObject()
                .put("name", device.name)
                .put("os", device.os)
                .put("cpu", device.cpu)
                .put("cores", Runtime.getRuntime().availableProcessors())
        return JSONObject()
            .put("format_version", RESULTS_FORMAT_VERSION)
            .put("devices", JSONArray().put(deviceJson))
            .put("rows", JSONArray(rows.map(::serializeRow)))
            .toString(2)
    }

    private fun serializeRow(row: BenchmarkRow): JSONObject {
        val check = row.check
        val (runtime, artifact, backend) = check.candidate
        val hasRun = check.error != null
        val json =
            JSONObject()
                .put("device", device.name)
                .put("model", modelName)
                .put("file", artifact.file)
                .put("sha256", artifact.sha256)
                .put("precision", artifact.precision)
                .put("runtime", backend.target)
                .putOpt("runtime_version", if (hasRun) runtime.version else null)
                .put("backend", backend.benchName)
                .putOpt("backend_used", backend.benchName.takeIf { hasRun })
                .putOpt("threads", CPU_THREAD_COUNT.takeUnless { backend.usesGpu })
                .put("status", if (check.failure == null) "ok" else if (hasRun) "wrong" else "failed")
                .putOpt("message", row.failures.ifEmpty { null })
                .putOpt("error", check.error?.takeIf { it.isFinite() })
                .put("tolerance", artifact.tolerance)
                .putOpt("load_ms", check.loadMs)
                .putOpt("first_ms", check.firstRunMs)
        val latency = row.latency ?: return json
        for ((name, percent) in PERCENTILES) json.put("${name}_ms", latency.getPercentile(percent))
        return json
            .put("details", JSONObject().put("Backend", backend.label))
            .put("runs", latency.runCount)
            .put("mean_ms", latency.mean)
            .put("std_ms", latency.std)
            .putOpt("pre_ms", processingTimes?.preMs)
            .putOpt("post_ms", processingTimes?.postMs)
    }
}

/** Checks every artifact of any bundle on the GPU and the CPU, and times each for [seconds] on the calling thread. */
fun runBenchmark(bundle: ModelBundle, runtimes: List<ModelRuntime>, device: Device, seconds: Double): BenchmarkResults {
    val groups = listCandidates(bundle, runtimes).groupBy { it.artifact }.values.flatMap(::groupCandidates)
    val rows = groups.map { benchmarkGroup(bundle, it, seconds) }
    return BenchmarkResults(bundle.manifest.name, device, rows, measureProcessing(bundle, seconds / 4))
}

private fun benchmarkGroup(bundle: ModelBundle, candidates: List<Candidate>, seconds: Double): BenchmarkRow {
    val results = mutableListOf<CheckResult>()
    val checked = loadFirstPassing(bundle, candidates, results)
    val latency =
        try {
            checked?.model?.use { model -> measureLatency(seconds) { model.run(checked.checkInputs) } }
        } catch (error: InterruptedException) {
            throw error
        } catch (error: Exception) {
            results += CheckResult(results.last().candidate, error.message ?: error.toString())
            null
        }
    return BenchmarkRow(results.last(), formatFailures(results), latency)
}

private fun measureProcessing(bundle: ModelBundle, seconds: Double): ProcessingTimes? {
    val manifest = bundle.manifest
    if (manifest.task !in IMAGE_TASK_NAMES) return null
    // `tumamba bench` times these steps on a frame of the same size.
    val frame = ArgbPixels(IntArray(1920 * 1080), 1920, 1080)
    val task = ImageTask(manifest)
    val output =
        if (manifest.task == "tongue") createDiscLogits(manifest.outputs.first().shape.last())
        else bundle.readSelfCheck(manifest.artifacts.first()).outputs.first()
    val outputs = task.preprocess(frame, Orientation.UPRIGHT).map { output }
    val pre = measureLatency(seconds) { task.preprocess(frame, Orientation.UPRIGHT) }
    val post = measureLatency(seconds) { (task.postprocess(outputs) as? Segmentation)?.mask() }
    return ProcessingTimes(pre.getPercentile(50), post.getPercentile(50))
}

/** Returns logits that are positive on a disc, since a tongue model's check output need not contain a tongue. */
internal fun createDiscLogits(size: Int) =
    FloatArray(size * size) { size / 5f - hypot(it % size - size / 2f, it / size - size / 2f) }
