"""Insert QuantizeLinear and DequantizeLinear nodes, in the patterns that runtimes fuse to int8 kernels."""

from collections.abc import Sequence
from itertools import count
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from ...precision.graph import Int8Op, Layer, Quantization, QuantizedWeights


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    """Return an initializer's array, or None for a computed or omitted value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


class QdqRewriter:
    """Edits `graph` in place. New nodes are appended, so the graph must be sorted afterwards."""

    activation_dtype: ClassVar[type[np.integer]] = np.uint8

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._scope, self._counter = "", count()
        self._constants: dict[object, ir.Value] = {}
        self._rounded: dict[tuple[ir.Value, Quantization, bool], ir.Value] = {}

    def add_constant(self, array: Any) -> ir.Value:
        array = np.asarray(array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            tensor = ir.tensor(array, name=f"int8_{next(self._counter)}")
            self._constants[key] = ir.val(tensor.name, const_value=tensor)
            self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Append a node in the current module's scope, and return its output. An array is a constant."""
        values = [x if isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
        output = ir.val(f"int8_{next(self._counter)}")
        name = f"{self._scope}{op_type}_{output.name}"
        self.graph.append(ir.node(op_type, values, attributes, outputs=[output], name=name))
        return output

    def _set_scope(self, node: ir.Node) -> None:
        self._scope = "".join((node.name or "").rpartition("/")[:2])

    def _add_rounding(self, value: ir.Value, quantization: Quantization) -> ir.Value:
        zero_point = quantization.zero_point + 128 + np.iinfo(self.activation_dtype).min
        parameters = np.float32(quantization.scale), self.activation_dtype(zero_point)
        return self.add_node(
            "DequantizeLinear", self.add_node("QuantizeLinear", value, *parameters), *parameters
        )

    def _quantize_input(self, value: ir.Value, quantization: Quantization, transpose: bool) -> ir.Value:
        key = value, quantization, transpose
        if key not in self._rounded:
            factors = quantization.channel_factors
            scaled = value if factors is None else self.add_node("Mul", value, 1 / factors)
            scaled = self._add_transpose(scaled, value) if transpose else scaled
            self._rounded[key] = self._add_rounding(scaled, quantization)
        return self._rounded[key]

    def _add_transpose(self, value: ir.Value, same_rank: ir.Value) -> ir.Value:
        *batch_axes, rows, columns = range(len(same_rank.shape or ()))
        return self.add_node("Transpose", value, perm=[*batch_axes, columns, rows])

    def _detach_output(self, node: ir.Node) -> tuple[ir.Value, ir.Value]:
        """Return the node's output, now unused, and a placeholder that its former consumers read."""
        (output,) = node.outputs
        placeholder = ir.val(output.name, output.dtype, output.shape)
        output.replace_all_uses_with(placeholder, replace_graph_outputs=True)
        output.name, output.shape = f"int8_{next(self._counter)}", None
        return output, placeholder

    def _attach_output(self, placeholder: ir.Value, value: ir.Value) -> None:
        placeholder.replace_all_uses_with(value, replace_graph_outputs=True)
        value.name, value.type, value.shape = placeholder.name, placeholder.type, placeholder.shape

    def quantize_op(
        self, nodes: Sequence[ir.Node], layer: Layer | None, op: Int8Op, weights: QuantizedWeights | None
    ) -> None:
        """Make one op compute in int8.

        Args:
            nodes: Its node, followed by any bias addition and activation.
            layer: Its float weights, if it is a layer.
            op: The encodings of its inputs and output.
            weights: Its quantized weights, if it is a layer.
        """
        node = nodes[0]
        self._set_scope(node)
        # int8 kernels take weights on the right, so `weight @ x` becomes (x' @ weight')'.
        transpose = layer is not None and layer.channel_axis == -2
        operands: Sequence[Any] = node.inputs[1:] if transpose else node.inputs
        for index, (value, quantization) in enumerate(zip(operands, op.inputs, strict=False)):
            node.replace_input_with(index, self._quantize_input(value, quantization, transpose))
        if layer and weights:
            values, axis = (weights.values.T, 1) if transpose else (weights.values, layer.weight_axes[0])
            node.replace_input_with(1, self.add_weights(values, weights.scales, axis))
            if weights.bias is not None and node.op_type == "MatMul":
                self.set_matmul_bias(nodes[1], weights.bias)
            elif weights.bias is not None:
                node.resize_inputs(3)
                node.replace_input_with(2, self.add_bias(weights.bias, weights.scales * op.inputs[0].scale))
        if transpose:
            output, placeholder = self._detach_output(node)
            self._attach_output(placeholder, self._add_transpose(output, operands[0]))
        if op.output:
            output, placeholder = self._detach_output(nodes[-1])
            rounded, factors = self._add_rounding(output, op.output), op.output.channel_factors
            self._attach_output(
                placeholder, rounded if factors is None else self.add_node("Mul", rounded, factors)
            )
            self._rounded[rounded, op.output, False] = rounded

    def add_weights(self, values: np.ndarray, scales: np.ndarray, axis: int) -> ir.Value:
        """Return the float value of int8 weights that have one scale for each index of `axis`."""
        return self.add_node("DequantizeLinear", values, scales, np.zeros(len(scales), np.int8), axis=axis)

    def add_bias(self, bias: np.ndarray, scales: np.ndarray) -> ir.Value:
        """Return the bias of a layer whose accumulator has these scales."""
        return self.add_node("DequantizeLinear", np.round(bias / scales).astype(np.int32), scales, axis=0)

    def set_matmul_bias(self, node: ir.Node, bias: np.ndarray) -> None:
        """Subtract the negated bias, since ONNX Runtime would fuse MatMul and Add to a float Gemm."""
        node.op_type = "Sub"
        node.replace_input_with(1, self.add_constant(-bias))

    def store_int8_weights(self, node: ir.Node, layer: Layer, weights: QuantizedWeights) -> None:
        """Replace a float layer's weights. Runtimes fold Cast and Mul on loading, unlike DequantizeLinear."""
        self._set_scope(node)
        shape = [-1 if axis == layer.weight_axes[0] else 1 for axis in range(layer.weight.ndim)]
        values = self.add_node("Cast", weights.values, to=ir.DataType.FLOAT)
        index = 0 if layer.channel_axis == -2 else 1
        node.replace_input_with(index, self.add_node("Mul", values, weights.scales.reshape(shape)))
