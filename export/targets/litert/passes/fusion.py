"""Merge ops, so that the CPU makes fewer passes over memory."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..flatbuffer import schema
from ..graph import Graph
from ..views import GPU_RANK
from .base import rewrites

ACTIVATION_FUSING_OPS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD"}
RGB_CHANNELS = 3


@dataclass(frozen=True)
class _Permutation:
    """A tensor whose values are those of source.reshape(sizes).transpose(order)."""

    source: int
    sizes: list[int]
    order: list[int]

    def emit_ops(self, graph: Graph, shape: Sequence[int]) -> int:
        if len(self.order) == 1:
            return graph.reshape(self.source, shape)
        return graph.reshape(graph.transpose(graph.reshape(self.source, self.sizes), self.order), shape)

    def compose_transpose(self, shape: Sequence[int], axes: list[int]) -> "_Permutation | None":
        """Reshape to `shape` and transpose by `axes`. Returns None if the reshape mixes axes."""
        pending = [(self.sizes[axis], math.prod(self.sizes[axis + 1 :])) for axis in self.order]
        groups = []  # For each axis of `shape`, its sizes and strides in the source.
        for remaining in shape:
            groups.append([])
            while remaining > 1:
                size, stride = pending.pop(0)
                if max(size, remaining) % min(size, remaining):
                    return None
                if size > remaining:
                    pending.insert(0, (size // remaining, stride))
                    size, stride = remaining, stride * size // remaining
                groups[-1].append((size, stride))
                remaining //= size
        runs: list[tuple[int, int]] = []
        for size, stride in (run for axis in axes for run in groups[axis]):
            is_adjacent = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if is_adjacent else size, stride))
        runs = runs or [(1, 1)]
        source_runs = sorted(runs, key=lambda run: -run[1])
        return _Permutation(
            self.source, [size for size, _ in source_runs], list(map(source_runs.index, runs))
        )


def fuse_reshape_transpose(graph: Graph) -> None:
    """Each transpose copies its tensor.

    Before: any chain of RESHAPE and TRANSPOSE
    After:  one RESHAPE, or one TRANSPOSE between two
    """
    permutations: dict[int, _Permutation] = {}

    def rewrite_op(graph: Graph, op: Any) -> int | None:
        x, output, is_reshape = op.inputs[0], op.outputs[0], graph.get_op_type(op) == "RESHAPE"
        identity = _Permutation(x, [math.prod(graph.get_shape(x))], [0])
        permutation = permutations.get(x, identity)
        if not is_reshape:
            transpose = graph.get_shape(x), graph.get_axes(op)
            permutation = permutation.compose_transpose(*transpose) or identity.compose_transpose(*transpose)
            assert permutation is not None
        is_minimal = permutation.source == x or (is_reshape and len(permutation.order) > 1)
        if not is_minimal and len(permutation.order) <= GPU_RANK:
            output = permutation.emit_ops(graph, graph.get_shape(output))
        if output != permutation.source:
            permutations[output] = permutation
        return None if output == op.outputs[0] else output

    graph.rewrite_ops(rewrite_op, "RESHAPE", "TRANSPOSE")
    producers = graph.get_producers()
    for op in graph.ops:
        producer = producers.get(op.inputs[0])
        if producer and graph.get_op_type(op) == graph.get_op_type(producer) == "RESHAPE":
            op.inputs[0] = producer.inputs[0]


def fuse_slices(graph: Graph) -> None:
    """Each slice copies its output.

    Before: SLICE(SLICE(x))
    After:  SLICE(x)
    """
    producers = graph.get_producers()
    for op in graph.ops:
        producer = producers.get(op.inputs[0])
        if producer and graph.get_op_type(op) == graph.get_op_type(producer) == "SLICE":
            inner, outer = graph.get_value(op.inputs[1]), graph.get_value(producer.inputs[1])
            if inner is not None and outer is not None:
                arguments = inner + outer, graph.get_shape(op.outputs[0])
                op.inputs = [producer.inputs[0], *map(graph.add_int32_constant, arguments)]
    graph.eliminate_dead_code()


def fuse_activation(graph: Graph) -> None:
    """A layer clamps its output at no cost, and int8 then spends no levels on negative values.

    Before: RELU(CONV_2D(x)), where nothing else reads the convolution
    After:  CONV_2D(x) with a fused activation
    """
    producers = graph.get_producers()
    reader_counts = Counter([*graph.outputs, *(tensor for op in graph.ops for tensor in op.inputs)])

    def rewrite_op(graph: Graph, op: Any) -> int | None:
        x = op.inputs[0]
        layer = producers.get(x)
        if not layer or graph.get_op_type(layer) not in ACTIVATION_FUSING_OPS or reader_counts[x] > 1:
            return None
        if layer.builtinOptions is None:
            layer.builtinOptionsType, layer.builtinOptions = (
                schema.BuiltinOptions.AddOptions,
                schema.AddOptionsT(),
            )
        if layer.builtinOptions.fusedActivationFunction:
            return None
        layer.builtinOptions = copy(layer.builtinOptions)
        layer.builtinOptions.fusedActivationFunction = getattr(
            schema.ActivationFunctionType, graph.get_op_type(op)
        )
        return x

    graph.rewrite_ops(rewrite_op, "RELU", "RELU6")


@rewrites("ADD", "SUB", "MUL", "DIV")
def tile_rgb_constant(graph: Graph, op: Any) -> int | None:
    """XNNPACK broadcasts one innermost run at a time, and so would normalize a photo 3 values at a time.

    Before: SUB(image, constant of shape (3,))
    After:  SUB(image, constant of shape (1, 1, width, 3))
    """
    shape, value = graph.get_shape(op.inputs[0]), graph.get_value(op.inputs[1])
    if value is None or len(shape) != 4 or not RGB_CHANNELS == shape[3] == value.size == value.shape[-1]:
        return None
    return graph.clone_op(
        op, [op.inputs[0], graph.add_constant(np.broadcast_to(value, (1, 1, *shape[2:])))], shape
    )
