package tumamba.core

import kotlin.math.abs
import kotlin.math.round
import kotlin.math.sqrt

// This file mirrors runtimes/bundle/check.py, which documents the rule and its constants.

/** Caps every artifact's tolerance. An all-zero output has error 1. */
internal const val MAX_TOLERANCE = 0.3
private const val ABSOLUTE_ALLOWANCE = 3e-7
private const val MAX_DISCRETE_VALUE = 1 shl 20
private const val MIN_COUNT_FOR_TIE = 10

/** A bundle's check inputs and expected outputs. [scales] is empty, or has one value for each index of each axis. */
internal class SelfCheck(
    val inputs: List<FloatArray>,
    val outputs: List<FloatArray>,
    private val shapes: List<List<Int>>,
    private val scales: List<FloatArray>,
) {
    /** Returns the maximum error over the outputs: infinity for a non-finite value or a size mismatch. */
    fun computeError(actual: List<FloatArray>): Double {
        if (actual.map { it.size } != outputs.map { it.size }) return Double.POSITIVE_INFINITY
        return actual.indices.maxOf { computeOutputError(actual[it], outputs[it], shapes[it], scales.getOrNull(it)) }
    }
}

private fun computeOutputError(
    actual: FloatArray,
    expected: FloatArray,
    shape: List<Int>,
    scales: FloatArray?,
): Double {
    val squaredErrors = DoubleArray(actual.size) { (actual[it].toDouble() - expected[it]).let { d -> d * d } }
    val expectedNorm = sqrt(expected.sumOf { it.toDouble() * it })
    var error = sqrt(squaredErrors.sum()) / maxOf(expectedNorm, 1e-30)
    if (!error.isFinite()) return Double.POSITIVE_INFINITY
    if (error == 0.0) return error
    if (scales != null) {
        val allowance = ABSOLUTE_ALLOWANCE * minOf(1.0, expectedNorm / sqrt(expected.size.toDouble()))
        for ((index, rms) in computeSliceRms(squaredErrors, shape).withIndex()) {
            error = maxOf(error, (rms - allowance) / scales[index])
        }
    }
    if (isDiscrete(expected) && isDiscrete(actual)) error = minOf(error, computeDisagreement(actual, expected))
    return error
}

/** Returns the RMS of every slice that fixes one index of one axis, ordered by axis and then by index. */
private fun computeSliceRms(squares: DoubleArray, shape: List<Int>): List<Double> {
    var stride = squares.size
    return shape.flatMap { axisSize ->
        stride /= axisSize
        val sums = DoubleArray(axisSize)
        for (index in squares.indices) sums[index / stride % axisSize] += squares[index]
        sums.map { sqrt(it * axisSize / squares.size) }
    }
}

private fun isDiscrete(tensor: FloatArray) = tensor.all { it == round(it) && abs(it) < MAX_DISCRETE_VALUE }

private fun computeDisagreement(actual: FloatArray, expected: FloatArray): Double {
    val nonModalCount = expected.size - expected.asList().groupingBy { it.toInt() }.eachCount().values.max()
    val allowedTies = if (nonModalCount >= MIN_COUNT_FOR_TIE) 1 else 0
    val mismatchCount = actual.indices.count { actual[it] != expected[it] } - allowedTies
    return mismatchCount.toDouble() / if (nonModalCount > 0) nonModalCount else expected.size
}
