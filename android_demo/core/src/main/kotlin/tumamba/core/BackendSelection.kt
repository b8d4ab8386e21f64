package tumamba.core

private const val SELECTION_RUN_COUNT = 5
private const val SELECTION_TIMEOUT_MS = 200.0

/** An artifact on one backend. */
data class Candidate(val runtime: ModelRuntime, val artifact: Artifact, val backend: Backend) {
    internal fun loadModel(bundle: ModelBundle): Model? =
        runtime.loadModel(bundle, artifact, backend)?.let {
            if (artifact.isChannelsLast) ChannelsLastModel(it, bundle.manifest) else it
        }
}

/** A candidate's self-check. [failure] is null if it passed, and [error] is null if it did not run. */
data class CheckResult(
    val candidate: Candidate,
    val failure: String?,
    val error: Double? = null,
    val loadMs: Double? = null,
    val firstRunMs: Double? = null,
)

/** A model that passed its self-check on [checkInputs]. */
internal class CheckedModel(val model: Model, val candidate: Candidate, val checkInputs: List<FloatArray>)

internal fun formatFailures(results: List<CheckResult>) =
    results
        .filter { it.failure != null }
        .joinToString("; ") { "${it.candidate.artifact.file} on ${it.candidate.backend.label}: ${it.failure}" }

/** Pairs each artifact with each backend of its target. Never returns an empty list. */
internal fun listCandidates(bundle: ModelBundle, runtimes: List<ModelRuntime>): List<Candidate> {
    val artifacts = bundle.manifest.artifacts
    val backends = runtimes.flatMap { runtime -> runtime.backends.map { runtime to it } }
    return artifacts
        .flatMap { artifact -> backends.map { (runtime, backend) -> Candidate(runtime, artifact, backend) } }
        .filter { it.backend.target == it.artifact.target }
        // fp16 arithmetic cannot meet an fp32 artifact's tolerance.
        .filterNot { it.backend == Backend.LITERT_GPU_FP16 && it.artifact.precision == "fp32" }
        .ifEmpty {
            val dependencies = artifacts.map { "project(\":${it.target}\")" }.distinct().joinToString(" or ")
            throw TumambaException("The app has no runtime for the bundle. Add $dependencies to its dependencies.")
        }
}

/** Groups [candidates] by runtime and processor. Within a group the faster ones come first, so one is timed. */
internal fun groupCandidates(candidates: List<Candidate>): Collection<List<Candidate>> =
    candidates
        .sortedWith(compareBy({ it.backend }, { it.artifact.precision != if (it.backend.usesGpu) "fp16" else "fp32" }))
        .groupBy { it.backend.target to it.backend.usesGpu }
        .values

/**
 * Loads the first of [candidates] that reproduces PyTorch's outputs, or returns null. A GPU driver can accept a model
 * and still compute incorrect values. Each attempt is appended to [results].
 */
internal fun loadFirstPassing(
    bundle: ModelBundle,
    candidates: List<Candidate>,
    results: MutableList<CheckResult>,
): CheckedModel? {
    for (candidate in candidates) {
        val check = bundle.readSelfCheck(candidate.artifact)
        val tolerance = candidate.artifact.tolerance
        var model: Model? = null
        val result =
            try {
                val startMs = getTimeMs()
                model = candidate.loadModel(bundle) ?: continue
                val loadedMs = getTimeMs()
                val outputs = model.run(check.inputs)
                val firstRunMs = getTimeMs() - loadedMs
                val error = check.computeError(outputs)
                val failure = "self-check error ${error.toFloat()} exceeds ${tolerance.toFloat()}"
                CheckResult(candidate, failure.takeUnless { error <= tolerance }, error, loadedMs - startMs, firstRunMs)
            } catch (error: Throwable) {
                // Includes UnsatisfiedLinkError and OutOfMemoryError, which another runtime need not share.
                CheckResult(candidate, error.message ?: error.toString())
            }
        results += result
        if (model != null && result.failure == null) return CheckedModel(model, candidate, check.inputs)
        model?.close()
    }
    return null
}

/** Loads the fastest of [candidates] that passes its self-check, or returns null. Appends attempts to [results]. */
internal fun loadFastestPassing(
    bundle: ModelBundle,
    candidates: List<Candidate>,
    results: MutableList<CheckResult>,
): CheckedModel? {
    val groups = groupCandidates(candidates)
    if (groups.size == 1) return loadFirstPassing(bundle, groups.single(), results)
    var fastest: CheckedModel? = null
    var fastestMs = Double.POSITIVE_INFINITY
    for (group in groups) {
        val current = loadFirstPassing(bundle, group, results) ?: continue
        val latencyMs =
            try {
                measureMinLatencyMs(current)
            } catch (error: Exception) {
                results += CheckResult(current.candidate, error.message ?: error.toString())
                Double.POSITIVE_INFINITY
            }
        if (latencyMs < fastestMs) {
            fastest?.model?.close()
            fastest = current
            fastestMs = latencyMs
        } else {
            current.model.close()
        }
    }
    return fastest
}

/** The minimum is the statistic least affected by the rest of the app's startup. */
private fun measureMinLatencyMs(checked: CheckedModel): Double {
    val times = mutableListOf<Double>()
    while (times.size < SELECTION_RUN_COUNT && times.sum() < SELECTION_TIMEOUT_MS) {
        times += measureMs { checked.model.run(checked.checkInputs) }
    }
    return times.min()
}
