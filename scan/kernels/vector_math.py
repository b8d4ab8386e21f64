"""Elementary functions and shuffles on float32 vectors of any width. They call no C library."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from .emitter import FLOAT, INT32, Value

LOG2_E = 1 / math.log(2)
# Minimax fits, lowest degree first, to 2e-7: (2^x - 1) / x on [-1/2, 1/2], and log(1 + x) / x on [0, 1].
EXP2_COEFFICIENTS = (0.693147066, 0.240222781, 0.0555066765, 0.00966987642, 0.00132756953)
LOG1P_COEFFICIENTS = (
    *(0.999999806, -0.499974053, 0.33275479, -0.244954589),
    *(0.177452311, -0.107681568, 0.044089529, -0.00853917959),
)
# Adding this rounds to an integer, and leaves it with float32's exponent bias in the mantissa's low bits.
ROUNDING_OFFSET = 1.5 * 2**23 + 127
MANTISSA_BITS = 23
# A smaller factor would make denormals, which are slow on some CPUs.
MIN_EXPONENT, MAX_EXPONENT = -100.0, 127.0
EXP_LIMIT = -MIN_EXPONENT / LOG2_E


def get_vector_type(width: int) -> Any:
    return ir.VectorType(FLOAT, width)


def broadcast(scalar: Value, width: int) -> Value:
    emitter = scalar.emitter
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    first = emitter.emit("insert_element", empty, scalar, ir.Constant(INT32, 0))
    return shuffle(first, first, [0] * width)


def shuffle(left: Value, right: Value, indices: Sequence[int]) -> Value:
    mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
    return left.emitter.emit("shuffle_vector", left, right, mask)


def multiply_add(left: Value, right: Any, addend: Any) -> Value:
    operands = (left.emitter.convert(x, left.type) for x in (left, right, addend))
    return left.emitter.call_intrinsic("fma", left.type, *operands)


def reduce_exponent(left: Value, right: Any, clamp: bool = False) -> tuple[Value, Value]:
    """Split 2^(left right) into a power of two and the remaining exponent, which is within ±1/2.

    The exponent must be under MAX_EXPONENT, and over MIN_EXPONENT unless `clamp`.
    """
    shifted = multiply_add(left, right, ROUNDING_OFFSET)
    fraction = multiply_add(left, right, left.emitter.convert(ROUNDING_OFFSET, left.type) - shifted)
    exponent = _to_bits(shifted)
    if clamp:
        floor = _to_bits(left.emitter.convert(ROUNDING_OFFSET + MIN_EXPONENT, left.type))
        exponent = left.emitter.call_intrinsic("smax", floor.type, exponent, floor)
    return _from_bits(exponent << MANTISSA_BITS), fraction


def add_exp2_correction(x: Value, fraction: Value, addend: Value) -> Value:
    """x (2^fraction - 1) + addend. Rounding 2^fraction itself would bias a decay that is near 1."""
    return multiply_add(_evaluate_polynomial(fraction, EXP2_COEFFICIENTS), x * fraction, addend)


def compute_softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + exp(-|x|)), which neither overflows nor loses a small result."""
    magnitude = x.emitter.minimum(compute_magnitude(x), x.emitter.convert(EXP_LIMIT, x.type))
    scale, fraction = reduce_exponent(magnitude, -LOG2_E)
    tail = add_exp2_correction(scale, fraction, scale)
    return multiply_add(tail, _evaluate_polynomial(tail, LOG1P_COEFFICIENTS), compute_maximum(x, 0.0))


def compute_silu(x: Value) -> Value:
    clamped = x.emitter.minimum(compute_maximum(x, -EXP_LIMIT), x.emitter.convert(EXP_LIMIT, x.type))
    scale, fraction = reduce_exponent(clamped, -LOG2_E)
    return x / add_exp2_correction(scale, fraction, scale + 1.0)


def compute_magnitude(x: Value) -> Value:
    return x.emitter.call_intrinsic("fabs", x.type, x)


def compute_maximum(x: Value, floor: Any) -> Value:
    """NaN where x is."""
    return x.emitter.select(x < floor, x.emitter.convert(floor, x.type), x)


def sum_lanes(x: Value) -> Value:
    """The sum of a vector whose width is a power of two, as a scalar."""
    while half := x.type.count // 2:
        x = shuffle(x, x, range(half)) + shuffle(x, x, range(half, 2 * half))
    return x.emitter.emit("extract_element", x, ir.Constant(INT32, 0))


def is_any_set(mask: Value) -> Value:
    return mask.emitter.emit("bitcast", mask, ir.IntType(mask.type.count)).is_set()


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix whose side is a power of two, and at least 4.

    x86 shuffles are fast within 128 bits, so 4x4 blocks are transposed first, and then exchanged.
    """
    side, result = len(rows), list(rows)

    def combine(distance: int, low: Sequence[int], high: Sequence[int]) -> None:
        for first in (index for index in range(side) if not index & distance):
            pair = result[first], result[first + distance]
            result[first], result[first + distance] = shuffle(*pair, low), shuffle(*pair, high)

    def repeat(pattern: Sequence[int], offset: int) -> list[int]:
        return [block + offset + index for block in range(0, side, 4) for index in pattern]

    for distance, pattern in ((1, (0, side, 1, side + 1)), (2, (0, 1, side, side + 1))):
        combine(distance, repeat(pattern, 0), repeat(pattern, 2))
    result = [result[block + index] for block in range(0, side, 4) for index in (0, 2, 1, 3)]
    for distance in (2**power for power in range(2, side.bit_length() - 1)):
        low = [side + index - distance if index & distance else index for index in range(side)]
        combine(distance, low, [index + distance for index in low])
    return result


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.emitter.convert(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _to_bits(x: Value) -> Value:
    return x.emitter.emit("bitcast", x, ir.VectorType(INT32, x.type.count))


def _from_bits(bits: Value) -> Value:
    return bits.emitter.emit("bitcast", bits, get_vector_type(bits.type.count))
