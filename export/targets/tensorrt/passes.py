"""Passes that replace the ONNX nodes that TensorRT's builder fails on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..onnx.qdq import get_constant

# A transform's matrix grows with the square of its length, and is 16 MB at this one.
MAX_DFT_LENGTH = 1024


class _Builder:
    """Inserts nodes before `node`, with names that start with its own."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self.node, self.graph, self._count = node, node.graph, 0

    def _create_name(self) -> str:
        self._count += 1
        return f"{self.node.name}_{self._count}"

    def add_constant(self, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(array, name=self._create_name())
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [self.add_constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        output = ir.val(self._create_name(), self.node.outputs[0].dtype)
        self.graph.insert_before(
            self.node, ir.node(op_type, values, attributes, outputs=[output], name=output.name)
        )
        return output


def replace_conv1d_with_conv2d(node: ir.Node, builder: _Builder) -> ir.Value | None:
    """The builder folds an added scalar into a 1-D convolution as a rank-3 bias, which it then rejects.

    Before: Conv(x, w). After: Squeeze(Conv(Unsqueeze(x), w[:, :, None])).
    """
    x, weight, *bias = node.inputs
    if (filters := get_constant(weight)) is None or filters.ndim != 3:
        return None
    attributes, axis = {name: x.value for name, x in node.attributes.items()}, np.array([2])
    for name in attributes.keys() & {"kernel_shape", "strides", "dilations"}:
        attributes[name] = [1, *attributes[name]]
    if "pads" in attributes:
        attributes["pads"] = [0, attributes["pads"][0], 0, attributes["pads"][1]]
    y = builder.add_node(
        "Conv", builder.add_node("Unsqueeze", x, axis), filters[:, :, None], *bias, **attributes
    )
    return builder.add_node("Squeeze", y, axis)


def replace_dft_with_einsum(node: ir.Node, builder: _Builder) -> ir.Value | None:
    """TensorRT has no Fourier transform, so multiply by its matrix. Einsum keeps that in fp32.

    The last axis of a DFT's input and output holds a real part and, if it has two entries, an imaginary part.
    """
    x, shapes = node.inputs[0], [value and value.shape for value in (node.inputs[0], node.outputs[0])]
    if not all(shape is not None and shape.is_static() for shape in shapes):
        return None
    input_shape, output_shape = (shape.numpy() for shape in shapes if shape is not None)
    axis = node.attributes.get_int("axis", 1) % len(input_shape)
    is_inverse, is_onesided = (node.attributes.get_int(name) for name in ("inverse", "onesided"))
    if max(input_shape[axis], output_shape[axis]) > MAX_DFT_LENGTH:
        return None
    basis = np.eye(input_shape[axis])[:, None] * np.array([[1], [1j]])[: input_shape[-1]]
    if is_inverse:
        matrix = (np.fft.irfft if is_onesided else np.fft.ifft)(basis, output_shape[axis])
    else:
        length = get_constant((*node.inputs, None)[1])
        matrix = np.fft.fft(basis, None if length is None else length.item())[..., : output_shape[axis]]
    matrix = np.stack([matrix.real, matrix.imag], -1)[..., : output_shape[-1]].astype(np.float32)
    x = builder.add_node(
        "Reshape", x, np.array([math.prod(input_shape[:axis]), len(basis), -1, input_shape[-1]])
    )
    y = builder.add_node("Einsum", x, matrix, equation="anbc,ncmd->ambd")
    return builder.add_node("Reshape", y, np.array(output_shape))


PASSES: tuple[tuple[str, Callable[[ir.Node, _Builder], ir.Value | None]], ...] = (
    ("Conv", replace_conv1d_with_conv2d),
    ("DFT", replace_dft_with_einsum),
)


def run_legalization_passes(source: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of the fp32 model `source` with `PASSES` applied in order."""
    model = ir.from_proto(source)
    for op_type, replace_node in PASSES:
        for node in [node for node in model.graph if node.op_type == op_type]:
            if (replacement := replace_node(node, _Builder(node))) is not None:
                ir.convenience.replace_nodes_and_values(
                    model.graph, node, [node], [], node.outputs, [replacement]
                )
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)
