package tumamba.core

import kotlin.math.sqrt

private const val MIN_RUN_COUNT = 10
private const val WARMUP_FRACTION = 0.2

internal fun getTimeMs() = System.nanoTime() / 1e6

internal inline fun measureMs(call: () -> Unit): Double {
    val startMs = getTimeMs()
    call()
    return getTimeMs() - startMs
}

/** Statistics of durations in ms, with NumPy's definitions. */
class Latency(durationsMs: List<Double>) {
    private val sorted = durationsMs.sorted()
    val runCount = sorted.size
    val mean = sorted.average()
    val std = sqrt(sorted.sumOf { (it - mean) * (it - mean) } / runCount)

    fun getPercentile(percent: Int): Double {
        val rank = (runCount - 1) * percent / 100.0
        val index = rank.toInt()
        return sorted[index] + (sorted[minOf(index + 1, runCount - 1)] - sorted[index]) * (rank - index)
    }
}

/** Times [call] for about [seconds], after a warmup. Throws InterruptedException if the thread is interrupted. */
fun measureLatency(seconds: Double, call: () -> Unit): Latency {
    fun collectDurations(durationSeconds: Double) = buildList {
        val deadlineMs = getTimeMs() + durationSeconds * 1e3
        while (size < MIN_RUN_COUNT || getTimeMs() < deadlineMs) {
            if (Thread.interrupted()) throw InterruptedException()
            add(measureMs(call))
        }
    }
    collectDurations(seconds * WARMUP_FRACTION)
    return Latency(collectDurations(seconds))
}

/** The mean of the last `windowSize` values, which is stable enough to read on a live screen. */
class MovingAverage(windowSize: Int) {
    private val values = DoubleArray(windowSize)
    private var count = 0L

    /** Adds [value] and returns the new mean. */
    fun add(value: Double): Double {
        values[(count++ % values.size).toInt()] = value
        return values.sum() / minOf(count, values.size.toLong())
    }
}
