"""Passes that make a MIL program safe in fp16, and cast it.

The Neural Engine has no float32, and each op left in float32 costs a transfer to the CPU or GPU and back.
So nearly every op is cast, scans included, and sums that could overflow are rescaled.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from coremltools.converters.mil import Builder
from coremltools.converters.mil.mil.passes.defs.quantization import FP16ComputePrecision
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

from ...precision.graph import FP16_MAX

mb: Any = Builder  # Its ops are registered at run time.

MAX_SUM = FP16_MAX / 2
# These sum squares internally, over more values than rescaling could fit into fp16.
SUM_OF_SQUARES_OPS = {"instance_norm", "l2_norm", "reduce_l2_norm", "reduce_sum_square"}
CLEANUP_PASSES = ("const_elimination", "dead_code_elimination")
# The cast pass caches tensors by name, so names must be unique.
PASSES_BEFORE_CAST = ("dedup_op_and_var_names", *CLEANUP_PASSES)
PASSES_AFTER_CAST = ("cast_optimization", *CLEANUP_PASSES)


def run_common_passes(program: Any, names: Sequence[str]) -> None:
    """Run the coremltools passes called `names` on `program`, in order."""
    for name in names:
        PASS_REGISTRY[f"common::{name}"](program)


def find_fp32_only_ops(function: Any) -> set[Any]:
    """Return the ops of a MIL function that compute a variance."""
    ops = {op for op in function.operations if op.op_type in SUM_OF_SQUARES_OPS}
    return ops | {x for op in function.operations for x in _find_variance_ops(op)}


def _find_variance_ops(op: Any) -> Iterator[Any]:
    """If `op` squares values for a hand-written norm, yield the ops from it to the square root."""
    is_square = op.op_type in ("square", "pow") or (op.op_type == "mul" and op.x is op.y)
    for reduction in op.outputs[0].child_ops if is_square else []:
        if reduction.op_type in ("reduce_mean", "reduce_sum"):
            yield op
            pending, size = [reduction], _get_output_size(reduction)
            while pending:
                yield (current := pending.pop())
                if current.op_type not in ("sqrt", "rsqrt", "pow"):
                    pending += [x for x in current.outputs[0].child_ops if _get_output_size(x) == size]


def _get_output_size(op: Any) -> int:
    return math.prod(op.outputs[0].shape)


def cast_to_fp16(program: Any, fp32_ops: Collection[Any]) -> dict[Any, Any]:
    """Cast a program in place. Its inputs and outputs stay float32.

    Args:
        program: An fp32 MIL program.
        fp32_ops: The ops to leave in float32.

    Returns:
        For each original op that was cast, the op that replaces it.
    """
    function = program.functions["main"]
    function._essential_scope_sources = []  # New ops have no PyTorch source.
    with function:
        for op in list(function.operations):
            if op.op_type in ("layer_norm", "reduce_mean") and op not in fp32_ops:
                rescale_reduction(op)
    run_common_passes(program, PASSES_BEFORE_CAST)
    originals = {f"{op.name}_cast_fp16": op for op in function.operations}
    FP16ComputePrecision(lambda op: op not in fp32_ops)(program)
    replacements = {originals[op.name]: op for op in function.operations if op.name in originals}
    run_common_passes(program, PASSES_AFTER_CAST)
    return replacements


def rescale_reduction(op: Any) -> None:
    """Divide a large input of a mean or layer norm, so that no sum inside the op exceeds fp16's range.

    Before: reduce_mean(x). After: reduce_mean(x / s) * s, where s = max(1, max|x| / limit).
    """
    x, position = op.x, {"before_op": op}
    axes = list(range(x.rank)) if op.axes is None else op.axes.val
    count = math.prod(x.shape[axis] for axis in axes)

    def add_divisor(values: Any, limit: float) -> Any:
        peak = mb.reduce_max(x=mb.abs(x=values, **position), axes=axes, keep_dims=True, **position)
        return mb.maximum(x=mb.mul(x=peak, y=1 / limit, **position), y=1.0, **position)

    divisor = add_divisor(x, MAX_SUM / count)
    scaled = mb.real_div(x=x, y=divisor, **position)
    mean = mb.mul(x=mb.reduce_mean(x=scaled, axes=axes, keep_dims=True, **position), y=divisor, **position)
    if op.op_type == "reduce_mean":
        result = mean if op.keep_dims.val else mb.squeeze(x=mean, axes=axes, **position)
    else:
        # Only epsilon makes a norm depend on scale, and it is negligible where the divisor exceeds 1.
        centered = mb.sub(x=x, y=mean, **position)
        scaled = mb.real_div(x=centered, y=add_divisor(centered, math.sqrt(MAX_SUM / count)), **position)
        result = mb.layer_norm(**op.inputs | {"x": scaled}, **position)
    op.enclosing_block.replace_uses_of_var_after_op(op, op.outputs[0], result)
