"""Matrix products with a constant, however the model spells them, as `Linear` expressions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ....scan.torch_private import bind_arguments
from .addressing import Access, get_constant, get_op, get_shape, is_static_float

aten = torch.ops.aten


@dataclass(frozen=True)
class Contraction:
    """`einsum(equation, x, weight) + bias`, on tensors reshaped to `sizes`. The bias has no summed label."""

    x: fx.Node
    equation: str
    sizes: dict[str, int]
    weight: Tensor
    bias: Tensor | None = None

    def select(self, access: Access) -> tuple[Access, np.ndarray, np.ndarray] | None:
        """Return the rows of x, the weight and the bias that give this part of the output, if all rows share
        their weights and all columns their inputs."""
        x_labels, weight_labels, labels = self.equation.replace("->", ",").split(",")
        summed = [label for label in x_labels if label not in labels]
        coordinates = access.unravel([self.sizes[label] for label in labels])
        if coordinates is None or len(summed) != 1 or set(weight_labels) - set(labels) != set(summed):
            return None
        if any(labels[axis] in weight_labels for axis in coordinates.row_axes):
            return None
        if any(labels[axis] in x_labels for axis in coordinates.column_axes):
            return None

        def compute_offsets(operand_labels: str, positions: np.ndarray) -> Access:
            sizes = [self.sizes[label] for label in operand_labels]
            strides = {label: math.prod(sizes[axis + 1 :]) for axis, label in enumerate(operand_labels)}
            rows = np.array([strides.get(label, 0) for label in labels]) @ positions
            return Access(rows, np.arange(self.sizes[summed[0]]) * strides.get(summed[0], 0))

        weight = self.weight.reshape(-1).numpy()[
            compute_offsets(weight_labels, coordinates.columns).compute_offsets()
        ]
        bias = np.zeros(len(weight), np.float32)
        if self.bias is not None:
            bias_labels = weight_labels.replace(summed[0], "")
            bias = self.bias.reshape(-1).numpy()[compute_offsets(bias_labels, coordinates.columns).rows]
        return compute_offsets(x_labels, coordinates.rows), weight, bias


def match_contraction(node: fx.Node) -> Contraction | None:
    """Return `node` as a product of one computed tensor and constants, if it is one."""
    computed = [x for x in node.all_input_nodes if get_constant(x) is None]
    match = MATCHERS.get(get_op(node))
    if match is None or len(computed) != 1 or not is_static_float(computed[0].meta.get("val")):
        return None
    op: Any = node.target
    return match(node, *bind_arguments(op, node.args, node.kwargs).values())


def _match_linear(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> Contraction | None:
    if (matrix := get_constant(weight)) is None or matrix.dim() != 2 or get_constant(x) is not None:
        return None
    sizes = {"r": math.prod(get_shape(x)[:-1]), "o": matrix.shape[0], "i": matrix.shape[1]}
    biases = None if (vector := get_constant(bias)) is None else vector.expand(sizes["o"])
    return Contraction(x, "ri,oi->ro", sizes, matrix, biases)


def _match_convolution(
    node: fx.Node,
    x: fx.Node,
    weight: fx.Node,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Contraction | None:
    kernel, shape = get_constant(weight), get_shape(x)
    if kernel is None or get_constant(x) is not None or kernel.dim() != len(shape):
        return None
    if kernel[0, 0].numel() > 1 or set(stride) != {1} or get_shape(node)[2:] != shape[2:]:
        return None
    sizes = {
        "b": shape[0],
        "g": groups,
        "o": len(kernel) // groups,
        "i": kernel.shape[1],
        "s": math.prod(shape[2:]),
    }
    return Contraction(x, "bgis,goi->bgos", sizes, kernel, get_constant(bias))


def _match_matmul(node: fx.Node, left: fx.Node, right: fx.Node) -> Contraction | None:
    constant_is_left = get_constant(left) is not None
    x, matrix = (right, get_constant(left)) if constant_is_left else (left, get_constant(right))
    if matrix is None or min(matrix.dim(), len(get_shape(x))) < 2:
        return None
    *batch, rows, columns = get_shape(node)
    batch_labels = "ABCDEFGH"[: len(batch)]
    sizes = dict(zip(batch_labels, batch, strict=True)) | {"r": rows, "c": columns, "i": get_shape(left)[-1]}

    def get_labels(operand: fx.Node, matrix_labels: str) -> str:
        # Broadcast axes have size 1, so leaving them out moves no element.
        pairs = zip(batch_labels[::-1], get_shape(operand)[-3::-1], strict=False)
        return "".join(label for label, size in pairs if size > 1)[::-1] + matrix_labels

    terms = [get_labels(left, "ri"), get_labels(right, "ic")][:: -1 if constant_is_left else 1]
    return Contraction(x, f"{','.join(terms)}->{batch_labels}rc", sizes, matrix)


def _match_einsum(node: fx.Node, equation: str, operands: list[fx.Node], path: Any) -> Contraction | None:
    inputs, arrow, labels = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation or len(operands) != 2:
        return None
    pairs = sorted(zip(operands, inputs.split(","), strict=True), key=lambda pair: pair[0].op == "get_attr")
    sizes = {label: size for x, term in pairs for label, size in zip(term, get_shape(x), strict=True)}
    (x, x_labels), (weight, weight_labels) = pairs
    is_plain = all(
        len(set(term)) == len(term) and get_shape(y) == tuple(map(sizes.get, term)) for y, term in pairs
    )
    if not is_plain or (matrix := get_constant(weight)) is None:
        return None
    return Contraction(x, f"{x_labels},{weight_labels}->{labels}", sizes, matrix)


MATCHERS: dict[Any, Callable[..., Contraction | None]] = {
    aten.linear: _match_linear,
    aten.conv1d: _match_convolution,
    aten.conv2d: _match_convolution,
    aten.matmul: _match_matmul,
    aten.mm: _match_matmul,
    aten.bmm: _match_matmul,
    aten.einsum: _match_einsum,
}
