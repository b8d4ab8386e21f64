"""The Q/DQ form that TensorRT's builder takes."""

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from ...precision.graph import Int8Format
from ..onnx.precision import PRODUCT_OPS, OnnxPrecisionGraph
from ..onnx.qdq import QdqRewriter


class _TensorRTRewriter(QdqRewriter):
    """Signed activations, float biases, and float weights behind a Q/DQ pair, which every version takes."""

    activation_dtype = np.int8

    def add_weights(self, values: np.ndarray, scales: np.ndarray, axis: int) -> ir.Value:
        weights = values * scales.reshape([-1 if index == axis else 1 for index in range(values.ndim)])
        parameters = scales, np.zeros(len(scales), np.int8)
        quantized = self.add_node("QuantizeLinear", weights, *parameters, axis=axis)
        return self.add_node("DequantizeLinear", quantized, *parameters, axis=axis)

    def add_bias(self, bias: np.ndarray, scales: np.ndarray) -> ir.Value:
        return self.add_constant(bias)

    def set_matmul_bias(self, node: ir.Node, bias: np.ndarray) -> None:
        node.replace_input_with(1, self.add_constant(bias))


class TensorRTPrecisionGraph(OnnxPrecisionGraph):
    """Only layers' inputs are quantized. The builder moves each Q node up into the ops before it."""

    int8_format = Int8Format(symmetric_activations=True, stores_int8_weights=False)
    rewriter_class = _TensorRTRewriter
    int8_op_types: ClassVar[set[str]] = set()
    float_output_op_types = PRODUCT_OPS
