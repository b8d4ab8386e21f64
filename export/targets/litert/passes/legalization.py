"""Replace ops and operands that GPU delegates reject, or compute wrongly. `rank` has the rules on ranks."""

from typing import Any

import numpy as np

from ..graph import Graph
from .base import BINARY_OPS, rewrites
from .rank import emit_broadcast

MAX_TRANSPOSE_CONV_KERNEL_AREA = 16
# What each op's own padding is equivalent to. An average leaves it out of the count, which no value does.
IMPLICIT_PAD_VALUES = {
    "CONV_2D": 0,
    "DEPTHWISE_CONV_2D": 0,
    "MAX_POOL_2D": -np.inf,
    "AVERAGE_POOL_2D": np.nan,
}


@rewrites("BROADCAST_TO")
def replace_broadcast_with_mul(graph: Graph, op: Any) -> int:
    """GPU delegates have no BROADCAST_TO.

    Before: BROADCAST_TO(x)
    After:  MUL(x, ones), once for each broadcast axis
    """
    return emit_broadcast(graph, op.inputs[0], graph.get_shape(op.outputs[0]))


@rewrites("CONV_2D")
def split_grouped_conv(graph: Graph, op: Any) -> int | None:
    """The GPU accelerator aborts on a grouped convolution unless its group sizes are multiples of 4.

    Before: CONV_2D(x, filters), in groups
    After:  CONCATENATION(CONV_2D(SLICE(x), group_filters), ...)
    """
    x, filters = op.inputs[0], graph.get_value(op.inputs[1])
    if filters is None:
        return None
    (*image_shape, channels), group_inputs = graph.get_shape(x), filters.shape[3]
    group_count = channels // group_inputs
    group_outputs = len(filters) // group_count
    if group_count == 1 or group_inputs % 4 == group_outputs % 4 == 0:
        return None
    parts, shape = [], (*graph.get_shape(op.outputs[0])[:3], group_outputs)
    for group in range(group_count):
        rows = slice(group * group_outputs, (group + 1) * group_outputs)
        weights = [graph.add_constant(np.asarray(graph.get_value(tensor))[rows]) for tensor in op.inputs[1:]]
        part = graph.slice(x, (0, 0, 0, group * group_inputs), (*image_shape, group_inputs))
        parts.append(graph.clone_op(op, [part, *weights], shape))
    return graph.concatenate(parts, 3)


@rewrites("TRANSPOSE_CONV")
def replace_transpose_conv_with_conv(graph: Graph, op: Any) -> int | None:
    """The GPU accelerator stores a large kernel in a texture that exceeds the size limit, and outputs zeros.

    Before: TRANSPOSE_CONV(x), whose stride is its kernel size
    After:  TRANSPOSE(CONV_2D(x)), with a 1×1 kernel that computes a whole patch
    """
    filters, x, options = graph.get_value(op.inputs[1]), op.inputs[2], op.builtinOptions
    if filters is None:
        return None
    batch, height, width, _ = graph.get_shape(x)
    output_channels, rows, columns, input_channels = filters.shape
    is_tiling = (options.strideH, options.strideW) == (rows, columns)
    is_tiling &= graph.get_shape(op.outputs[0])[1:3] == (height * rows, width * columns)
    if not is_tiling or rows * columns <= MAX_TRANSPOSE_CONV_KERNEL_AREA:
        return None
    bias = graph.get_value(op.inputs[3]) if op.inputs[3:] else None
    patches = graph.emit_pointwise_conv(
        graph.reshape(x, (1, 1, -1, input_channels)),
        filters.transpose(1, 2, 0, 3).reshape(-1, 1, 1, input_channels),
        None if bias is None else np.tile(bias, rows * columns),
        options.fusedActivationFunction,
    )
    patches = graph.reshape(patches, (batch * height, width, rows, columns * output_channels))
    return graph.transpose(patches, (0, 2, 1, 3))


def find_wrongly_merged_pads(graph: Graph) -> set[int]:
    """Return the outputs of the pads that GPU delegates would merge into a reader that pads differently."""
    producers, outputs = graph.get_producers(), set()
    for op in graph.ops:
        op_type, pad = graph.get_op_type(op), producers.get(op.inputs[0])
        if op_type in IMPLICIT_PAD_VALUES and pad and graph.get_op_type(pad) in ("PAD", "PADV2"):
            value = graph.get_value(pad.inputs[2]) if pad.inputs[2:] else 0
            if value != IMPLICIT_PAD_VALUES[op_type]:
                outputs.add(pad.outputs[0])
    return outputs


def insert_identity_after_pad(graph: Graph) -> None:
    """GPU delegates merge a pad into the pool or convolution that reads it, and ignore the pad's value.

    Before: AVERAGE_POOL_2D(PAD(x))
    After:  AVERAGE_POOL_2D(MAXIMUM(PAD(x), -inf))
    """
    pads = find_wrongly_merged_pads(graph)

    def rewrite_op(graph: Graph, op: Any) -> int | None:
        if (x := op.inputs[0]) not in pads:
            return None
        identity = graph.emit_op(
            "MAXIMUM", [x, graph.add_constant(np.array(-np.inf, "f4"))], graph.get_shape(x)
        )
        return graph.clone_op(op, [identity, *op.inputs[1:]], graph.get_shape(op.outputs[0]))

    graph.rewrite_ops(rewrite_op, *IMPLICIT_PAD_VALUES)


def replace_constant_operands(graph: Graph) -> None:
    """The GPU delegate reads an elementwise op's constant as one image, so its batch size must be 1.

    The GPU accelerator cannot concatenate a constant at all. Both take the same values as a computed tensor.

    Before: MUL(x, c), or CONCATENATION(x, c)
    After:  the same op on RESHAPE(MAXIMUM(MINIMUM(x[0], min(c)), c)), which equals c
    """
    computed: dict[int, int] = {}

    def rewrite_op(graph: Graph, op: Any) -> int | None:
        sources = [tensor for tensor in op.inputs if not graph.is_constant(tensor)]
        is_concatenation = graph.get_op_type(op) == "CONCATENATION"
        for tensor in op.inputs:
            is_batched = len(shape := graph.get_shape(tensor)) > 2 and shape[0] > 1
            if sources and tensor not in (*sources, *computed) and (is_concatenation or is_batched):
                computed[tensor] = _emit_computed_constant(graph, tensor, sources[0])
        inputs: list[Any] = [computed.get(tensor, tensor) for tensor in op.inputs]
        return None if inputs == op.inputs else graph.clone_op(op, inputs, graph.get_shape(op.outputs[0]))

    graph.rewrite_ops(rewrite_op, "CONCATENATION", *BINARY_OPS)


def _emit_computed_constant(graph: Graph, constant: int, source: int) -> int:
    value, scalar_shape = np.asarray(graph.get_value(constant)), (1, 1, 1, 1)
    source = graph.reshape(source, (*scalar_shape, *graph.get_shape(source))[-4:])
    bound = graph.add_constant(np.array(value.min()))
    scalar = graph.emit_op("MINIMUM", [graph.slice(source, (0, 0, 0, 0), scalar_shape), bound], scalar_shape)
    image = value.reshape(1, -1, *(1, *value.shape)[-2:])
    return graph.reshape(
        graph.emit_op("MAXIMUM", [scalar, graph.add_constant(image)], image.shape), value.shape
    )


@rewrites("ADD")
def reorder_add_operands(graph: Graph, op: Any) -> int | None:
    """The GPU delegate's ADD cannot broadcast its first computed operand. Its SUB can broadcast both.

    Before: ADD(small, full), or ADD(x, y) that broadcasts both
    After:  ADD(full, small), or SUB(x, NEG(y))
    """
    shape, (x, y) = graph.get_shape(op.outputs[0]), op.inputs
    is_full = [graph.get_shape(tensor) == shape and not graph.is_constant(tensor) for tensor in (x, y)]
    if is_full[0] or getattr(op.builtinOptions, "fusedActivationFunction", 0):
        return None
    if is_full[1]:
        return graph.clone_op(op, [y, x], shape)
    x, y = sorted((x, y), key=graph.is_constant)
    value = graph.get_value(y)
    negated = graph.emit_op("NEG", [y], graph.get_shape(y)) if value is None else graph.add_constant(-value)
    return graph.emit_op("SUB", [x, negated], shape)
