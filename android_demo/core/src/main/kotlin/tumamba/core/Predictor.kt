package tumamba.core

import java.util.concurrent.Callable
import java.util.concurrent.ExecutionException
import java.util.concurrent.Executors
import java.util.concurrent.Future
import java.util.concurrent.RejectedExecutionException

/**
 * Runs a classification, segmentation or tongue bundle on images, with the fastest backend that passes the self-check.
 *
 * The model lives on a dedicated thread, since a GPU model must stay on the thread that loaded it. Any thread may
 * call. The constructor returns immediately. The other members block until the model has loaded, and throw
 * [TumambaException] if it did not.
 *
 * @param precision "fp32", "fp16" or "int8". If null, int8 is used only when there is no fp32 or fp16 artifact.
 * @param useGpu Whether GPU backends are candidates.
 */
open class Predictor(
    openBundle: () -> ModelBundle,
    createRuntimes: () -> List<ModelRuntime>,
    precision: String? = null,
    useGpu: Boolean = true,
) : AutoCloseable {
    private val executor = Executors.newSingleThreadExecutor { Thread(it, "tumamba").apply { isDaemon = true } }
    private val session = executor.submit(Callable { Session(openBundle(), createRuntimes(), precision, useGpu) })

    val manifest: Manifest
        get() = session.await().bundle.manifest

    /** The backend that runs the model. */
    val backend: Backend
        get() = session.await().getActiveModel().candidate.backend

    /** The backends that failed, each with its reason. Empty if none did. */
    val fallbackReason: String
        get() = session.await().failures

    /** Returns a [Classification] or a [Segmentation], according to the bundle's task. */
    @JvmOverloads
    fun predict(image: Pixels, orientation: Orientation = Orientation.UPRIGHT): Prediction =
        try {
            executor.submit(Callable { session.await().predict(image, orientation) }).await()
        } catch (error: RejectedExecutionException) {
            throw TumambaException("The predictor is closed. Create a new one.", error)
        }

    @JvmOverloads
    fun segment(image: Pixels, orientation: Orientation = Orientation.UPRIGHT): Segmentation =
        predict(image, orientation) as? Segmentation ?: throw createTaskError("classify")

    @JvmOverloads
    fun classify(image: Pixels, orientation: Orientation = Orientation.UPRIGHT): Classification =
        predict(image, orientation) as? Classification ?: throw createTaskError("segment")

    /** Returns immediately. Calls in progress finish first. */
    @Synchronized
    override fun close() {
        if (executor.isShutdown) return
        executor.submit { session.await().getActiveModel().model.close() }
        executor.shutdown()
    }

    private fun createTaskError(method: String) =
        TumambaException("${manifest.name} has task=${manifest.task}. Call $method() instead.")
}

private fun <T> Future<T>.await(): T =
    try {
        get()
    } catch (error: ExecutionException) {
        throw error.cause as? TumambaException ?: TumambaException("Prediction failed: ${error.cause}", error.cause)
    }

/** The state of a [Predictor]. Only its thread mutates it. */
private class Session(val bundle: ModelBundle, runtimes: List<ModelRuntime>, precision: String?, useGpu: Boolean) {
    private val task = ImageTask(bundle.manifest)
    private val candidates = filterCandidates(listCandidates(bundle, runtimes), precision, useGpu)
    private val checkResults = mutableListOf<CheckResult>()

    @Volatile private var active = loadFastestPassing(bundle, candidates, checkResults)

    @Volatile
    var failures = formatFailures(checkResults)
        private set

    fun getActiveModel(): CheckedModel =
        active ?: throw TumambaException("No backend passed the self-check ($failures). Export the model again.")

    fun predict(image: Pixels, orientation: Orientation): Prediction =
        task.postprocess(task.preprocess(image, orientation).map(::runModel))

    /** A backend that passed the self-check can still fail, or overflow on an image. NaN would read as background. */
    private fun runModel(input: FloatArray): FloatArray {
        val current = getActiveModel()
        val failure =
            try {
                val output = current.model.run(listOf(input)).first()
                if (output.all { it.isFinite() }) return output
                "NaN or infinite output"
            } catch (error: Exception) {
                error.message ?: error.toString()
            }
        val results = (checkResults + CheckResult(current.candidate, failure)).toMutableList()
        val failed = results.filter { it.failure != null }.map { it.candidate }
        // The last working backend stays loaded, so that one bad image does not fail all later ones.
        val replacement =
            loadFastestPassing(bundle, candidates - failed.toSet(), results)
                ?: throw TumambaException("${current.candidate.artifact.file} failed on this image: $failure.")
        checkResults += results.drop(checkResults.size)
        failures = formatFailures(checkResults)
        active = replacement
        current.model.close()
        return runModel(input)
    }
}

private fun filterCandidates(candidates: List<Candidate>, precision: String?, useGpu: Boolean): List<Candidate> {
    val allowed = candidates.filter { useGpu || !it.backend.usesGpu }
    if (precision == null) return allowed.filter { it.artifact.precision != "int8" }.ifEmpty { allowed }
    return allowed
        .filter { it.artifact.precision == precision }
        .ifEmpty { throw TumambaException("The app has no artifact with precision=$precision. $ADD_MODEL_HINT") }
}
