"""GPU delegates take tensors of rank 4 at most, and some ops only at rank 3 or 4."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ..graph import Graph
from ..views import GPU_RANK
from .base import BINARY_OPS, REDUCTION_OPS, UNARY_OPS, rewrites


@rewrites("PAD")
def split_pad(graph: Graph, op: Any) -> int | None:
    """GPU delegates pad only an image's height, width and channels.

    Before: PAD(x), at another rank than 4 or along the first axis
    After:  PAD(RESHAPE(x)) at rank 4, once for each padded axis
    """
    amounts = graph.get_value(op.inputs[1])
    is_legal = amounts is None or (len(amounts) == GPU_RANK and not amounts[0].any())
    return None if is_legal else split_op_by_axis(graph, op)


@rewrites("SLICE")
def raise_slice_rank(graph: Graph, op: Any) -> int | None:
    """The GPU delegate takes SLICE only at rank 3 or 4.

    Before: SLICE(x) at rank 1 or 2
    After:  SLICE(RESHAPE(x)) at rank 4, once for each sliced axis
    """
    is_legal = len(graph.get_shape(op.inputs[0])) > 2 or not graph.is_constant(op.inputs[1])
    return None if is_legal else split_op_by_axis(graph, op)


@rewrites()
def reduce_op_rank(graph: Graph, op: Any) -> int | None:
    """GPU delegates reject rank 5 and above.

    Before: OP(x) at a higher rank
    After:  RESHAPE(OP(RESHAPE(x))), with axes merged. The reshapes between two such ops then cancel.
    """
    rank = max(len(graph.get_shape(op.inputs[0])), len(graph.get_shape(op.outputs[0])))
    rule = RANK_REDUCTION_RULES.get(graph.get_op_type(op)) if rank > GPU_RANK else None
    return rule and rule(graph, op)


def _reduce_unary_rank(graph: Graph, op: Any) -> int:
    shape = graph.get_shape(op.inputs[0])
    merged_shape = [1, *_merge_around_axis(shape, len(shape) - 2)]
    return graph.clone_op(op, [graph.reshape(op.inputs[0], merged_shape)], merged_shape)


def _reduce_binary_rank(graph: Graph, op: Any) -> int:
    """Merge neighboring axes that broadcast alike. If more than 4 remain, broadcast both operands first."""
    shape = graph.get_shape(op.outputs[0])
    input_shapes = [((1,) * len(shape) + graph.get_shape(x))[-len(shape) :] for x in op.inputs]
    axes = [sizes for sizes in zip(*input_shapes, shape, strict=True) if sizes[2] > 1]
    merged_axes = [np.prod(list(run), 0) for _, run in groupby(axes, lambda x: (x[0] > 1, x[1] > 1))]
    if len(merged_axes) > GPU_RANK:
        merged_shape = [1, *_merge_around_axis(shape, 1)]
        inputs = [graph.reshape(emit_broadcast(graph, x, shape), merged_shape) for x in op.inputs]
        return graph.clone_op(op, inputs, merged_shape)
    *input_shapes, shape = np.array([[1, 1, 1]] * (GPU_RANK - len(merged_axes)) + merged_axes).T.tolist()
    return graph.clone_op(op, list(map(graph.reshape, op.inputs, input_shapes)), shape)


def _reduce_matmul_rank(graph: Graph, op: Any) -> int | None:
    shape = graph.get_shape(op.outputs[0])
    if any(graph.get_shape(x)[:-2] != shape[:-2] for x in op.inputs):
        return None
    inputs = [graph.reshape(x, (1, -1, *graph.get_shape(x)[-2:])) for x in op.inputs]
    return graph.clone_op(op, inputs, (1, math.prod(shape[:-2]), *shape[-2:]))


def _reduce_concatenation_rank(graph: Graph, op: Any) -> int:
    axis = op.builtinOptions.axis % len(graph.get_shape(op.outputs[0]))
    parts = [graph.reshape(x, [1, *_merge_around_axis(graph.get_shape(x), axis)]) for x in op.inputs]
    return graph.concatenate(parts, 2)


def _reduce_transpose_rank(graph: Graph, op: Any) -> int:
    """Move each run of axes to its position by swapping two blocks."""
    x, shape = op.inputs[0], graph.get_shape(op.inputs[0])
    current, target = ([a for a in axes if shape[a] > 1] for axes in (range(len(shape)), graph.get_axes(op)))
    for position, axis in enumerate(target):
        if (start := current.index(axis)) != position:
            end = start + 1
            while end < len(current) and current[end] == target[position + end - start]:
                end += 1
            blocks = current[:position], current[position:start], current[start:end], current[end:]
            x = graph.reshape(x, [math.prod(shape[axis] for axis in block) for block in blocks])
            x, current = graph.transpose(x, (0, 2, 1, 3)), blocks[0] + blocks[2] + blocks[1] + blocks[3]
    return x


def split_op_by_axis(graph: Graph, op: Any) -> int | None:
    """Rebuild a slice, pad or reduction as one op of rank 4 for each axis that it changes."""
    op_type, x, argument = graph.get_op_type(op), op.inputs[0], graph.get_value(op.inputs[1])
    if argument is None:
        return None
    shape, output_shape = list(graph.get_shape(x)), graph.get_shape(op.outputs[0])
    if op_type in REDUCTION_OPS:
        output_shape = [1 if axis in graph.get_axes(op) else size for axis, size in enumerate(shape)]
    # The axis that shrinks most goes first, which leaves the least for the other ops.
    for axis, size in sorted(enumerate(output_shape), key=lambda entry: entry[1] / shape[entry[0]]):
        if size != shape[axis]:
            outer, length, inner = _merge_around_axis(shape, axis)
            # A last axis of size 1 is slow on every backend.
            merged_shape, merged_axis = (
                ([1, outer, length, inner], 2) if inner > 1 else ([1, 1, outer, length], 3)
            )
            x, mask = graph.reshape(x, merged_shape), np.arange(GPU_RANK) == merged_axis
            merged_shape[merged_axis] = shape[axis] = size
            if op_type == "SLICE":
                x = graph.slice(x, (mask * argument[axis]).tolist(), merged_shape)
            elif op_type == "PAD":
                x = graph.emit_data_movement(op_type, x, [np.outer(mask, argument[axis])], merged_shape)
            else:
                x = graph.reduce(op_type, x, [merged_axis])
    return x


def emit_broadcast(graph: Graph, x: int, output_shape: Sequence[int]) -> int:
    """Broadcast `x` to `output_shape` by multiplications at rank 4. The result is not reshaped to it."""
    if (value := graph.get_value(x)) is not None:
        return graph.add_constant(np.broadcast_to(value, output_shape))
    shape = [1] * (len(output_shape) - len(graph.get_shape(x))) + list(graph.get_shape(x))
    for axis, size in enumerate(output_shape):
        if shape[axis] != size:
            outer, _, inner = _merge_around_axis(shape, axis)
            ones = graph.add_constant(np.ones((1, 1, size, 1), np.float32))
            x = graph.emit_op("MUL", [graph.reshape(x, (1, outer, 1, inner)), ones], (1, outer, size, inner))
            shape[axis] = size
    return x


def _merge_around_axis(shape: Sequence[int], axis: int) -> list[int]:
    return [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]


RANK_REDUCTION_RULES = {
    **dict.fromkeys(UNARY_OPS | {"SOFTMAX"}, _reduce_unary_rank),
    **dict.fromkeys(BINARY_OPS, _reduce_binary_rank),
    **dict.fromkeys(REDUCTION_OPS | {"SLICE"}, split_op_by_axis),
    "BATCH_MATMUL": _reduce_matmul_rank,
    "CONCATENATION": _reduce_concatenation_rank,
    "TRANSPOSE": _reduce_transpose_rank,
}
