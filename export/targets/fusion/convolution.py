"""Depthwise convolutions along a sequence. Reversing the tokens reverses their taps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from ....scan.torch_private import bind_arguments
from .addressing import RESHAPE_OPS, Access, get_constant, get_op, get_shape, is_movement, is_static_float

aten = torch.ops.aten

PAD_OPS = {aten.pad, aten.constant_pad_nd}


@dataclass(frozen=True)
class SequenceConvolution:
    x: fx.Node
    """(batch, channels, length), up to axes of size 1, before any zero padding."""
    weight: np.ndarray
    bias: np.ndarray
    left_padding: int
    output_shape: tuple[int, int, int]

    def select(self, access: Access) -> "tuple[Access, SequenceConvolution] | None":
        """Return the rows of x and the convolution over them that give this part of the output, if its rows
        are whole sequences, forward or backward."""
        (batch, channels, _), length = self.output_shape, get_shape(self.x)[-1]
        coordinates = access.unravel(self.output_shape)
        if coordinates is None or 1 in coordinates.row_axes or coordinates.column_axes - {1}:
            return None
        start, selected = int(coordinates.rows[2].min()), coordinates.columns[1]
        left_padding, batch_indices = self.left_padding - start, np.arange(batch).repeat(length)
        right_padding = self.weight.shape[1] - 1 - left_padding
        for direction, padding in ((1, left_padding), (-1, right_padding)):
            tokens = np.tile(np.arange(length)[::direction], batch)
            matches = np.array_equal(coordinates.rows[::2], [batch_indices, tokens + start])
            if matches and min(left_padding, right_padding) >= 0:
                weight, shape = self.weight[selected, ::direction], (batch, len(selected), length)
                source = Access(batch_indices * channels * length + tokens, selected * length)
                return source, SequenceConvolution(self.x, weight, self.bias[selected], padding, shape)
        return None


def match_sequence_convolution(node: fx.Node) -> SequenceConvolution | None:
    """Return `node` as a depthwise convolution along its last axis, if it is one."""
    if get_op(node) not in (aten.conv1d, aten.conv2d):
        return None
    op: Any = node.target
    x, weight, bias, stride, padding, dilation, groups = bind_arguments(op, node.args, node.kwargs).values()
    kernel, shape, output_shape = get_constant(weight), get_shape(x), get_shape(node)
    if kernel is None or not is_static_float(x.meta["val"]) or kernel.dim() != len(shape):
        return None
    is_depthwise = groups == shape[1] == output_shape[1] and {*stride, *dilation} == {1}
    is_sequence = math.prod((*shape[2:-1], *output_shape[2:-1], *kernel.shape[2:-1])) == 1
    if not is_depthwise or not is_sequence or (bias is not None and get_constant(bias) is None):
        return None
    taps = kernel.shape[-1]
    left_padding = {"same": (taps - 1) // 2, "valid": 0}[padding] if isinstance(padding, str) else padding[-1]
    if padded := _find_zero_padding(x):
        x, left_padding = padded[0], left_padding + padded[1]
    biases = np.zeros(groups, np.float32) if (vector := get_constant(bias)) is None else vector.numpy()
    shape = shape[0], groups, output_shape[-1]
    return SequenceConvolution(x, kernel.reshape(groups, taps).numpy(), biases, left_padding, shape)


def _find_zero_padding(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tensor that `node` is with zeros added along its last axis, and how many precede it."""
    length = get_shape(node)[-1]
    while get_op(node) in RESHAPE_OPS and is_movement(node):
        node = node.all_input_nodes[0]
    if get_op(node) not in PAD_OPS or get_shape(node)[-1] != length:
        return None
    op: Any = node.target
    options = bind_arguments(op, node.args, node.kwargs)
    is_zero = options.get("mode", "constant") == "constant" and not options["value"]
    pad = options["pad"]
    return (options["self"], pad[0]) if is_zero and min(pad) >= 0 and not any(pad[2:]) else None
