"""Keep the intermediate values of norms and means within fp16's range."""

import math
from typing import Any

import numpy as np

from ..graph import Graph
from .base import rewrites
from .rank import split_op_by_axis

MIN_NORMAL_FP16 = 2.0**-14
MAX_SUM_LENGTH = 256


def _find_producer(graph: Graph, producers: dict[int, Any], tensor: int, *op_types: str) -> Any:
    """Return the op that produces `tensor`, through any reshapes, if it has one of `op_types`."""
    while (op := producers.get(tensor)) and graph.get_op_type(op) == "RESHAPE":
        tensor = op.inputs[0]
    return op if op and graph.get_op_type(op) in op_types else None


def _get_scalar_operand(graph: Graph, op: Any) -> float | None:
    """Return the second operand of `op` if it is a uniform constant and `op` has no fused activation."""
    value = graph.get_value(op.inputs[1]) if op else None
    if (
        value is None
        or value.min() != value.max()
        or getattr(op.builtinOptions, "fusedActivationFunction", 0)
    ):
        return None
    return float(value.flat[0])


def _count_reduced_elements(graph: Graph, reduction: Any) -> int:
    return math.prod(graph.get_shape(reduction.inputs[0])[axis] for axis in graph.get_axes(reduction))


def replace_scaled_sum_with_mean(graph: Graph) -> None:
    """A sum can overflow fp16 where the mean does not.

    Before: DIV(SUM(x), count), or MUL(SUM(x), 1 / count)
    After:  MEAN(x)
    """
    producers = graph.get_producers()

    def rewrite_op(graph: Graph, op: Any) -> int | None:
        total = _find_producer(graph, producers, op.inputs[0], "SUM")
        scale = total and _get_scalar_operand(graph, op)
        if not scale or graph.get_shape(op.inputs[0]) != graph.get_shape(op.outputs[0]):
            return None
        divisor = scale if graph.get_op_type(op) == "DIV" else 1 / scale
        if not math.isclose(divisor, _count_reduced_elements(graph, total), rel_tol=1e-6):
            return None
        return graph.reduce("MEAN", total.inputs[0], graph.get_axes(total))

    graph.rewrite_ops(rewrite_op, "MUL", "DIV")


@rewrites("MEAN")
def split_long_mean(graph: Graph, op: Any) -> int | None:
    """A GPU accumulates a mean in fp16, where a long sum overflows.

    Before: MEAN(x) over several axes
    After:  MEAN(MEAN(x)), one axis at a time
    """
    count = _count_reduced_elements(graph, op)
    is_long = count > MAX_SUM_LENGTH and count not in graph.get_shape(op.inputs[0])
    return split_op_by_axis(graph, op) if is_long else None


def rescale_norm_input(graph: Graph) -> None:
    """In fp16, x² overflows from 256 and underflows below 0.008, and the usual eps is itself subnormal.

    Before: RSQRT(MEAN(x²) + eps), or SQRT, as in every norm
    After:  RSQRT(MEAN((x / m)²) + (√eps / m)²) / m, where m = max(|x|, √eps)
    """
    producers = graph.get_producers()

    def emit_elementwise(op_type: str, *inputs: int) -> int:
        return graph.emit_op(op_type, inputs, graph.get_shape(inputs[0]))

    def rewrite_op(graph: Graph, op: Any) -> int | None:
        add = _find_producer(graph, producers, op.inputs[0], "ADD")
        eps = _get_scalar_operand(graph, add)
        mean: Any = _find_producer(graph, producers, add.inputs[0], "MEAN") if eps and eps > 0 else None
        square = mean and _find_producer(graph, producers, mean.inputs[0], "SQUARE")
        if not eps or not square or graph.get_shape(add.inputs[0]) != graph.get_shape(add.outputs[0]):
            return None
        x, axes = graph.reshape(square.inputs[0], graph.get_shape(mean.inputs[0])), graph.get_axes(mean)
        root_eps, op_type = math.sqrt(eps), graph.get_op_type(op)
        min_scale = graph.add_constant(np.array(max(root_eps, MIN_NORMAL_FP16), np.float32))
        scale = emit_elementwise(
            "MAXIMUM", graph.reduce("REDUCE_MAX", emit_elementwise("ABS", x), axes), min_scale
        )
        mean_square = graph.reduce(
            "MEAN", emit_elementwise("SQUARE", emit_elementwise("DIV", x, scale)), axes
        )
        inputs = [graph.add_constant(np.array(root_eps, np.float32)), scale]
        scaled_eps = emit_elementwise("SQUARE", graph.emit_op("DIV", inputs, graph.get_shape(scale)))
        root = emit_elementwise(op_type, emit_elementwise("ADD", mean_square, scaled_eps))
        return emit_elementwise("DIV" if op_type == "RSQRT" else "MUL", root, scale)

    graph.rewrite_ops(rewrite_op, "RSQRT", "SQRT")
