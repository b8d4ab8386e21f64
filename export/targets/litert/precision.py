"""Describe a float32 .tflite model to the precision policy, and write its fp16 and static int8 forms."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ....runtimes.bundle.manifest import Precision
from ....runtimes.runners.litert import CpuInterpreter, to_channels_last
from ...precision.graph import (
    Dataset,
    Fp16Scope,
    Int8Format,
    Int8Op,
    Layer,
    Op,
    OpKind,
    Plan,
    PrecisionGraph,
    Quantization,
    QuantizedWeights,
    TensorId,
)
from .flatbuffer import schema
from .graph import Graph

# Each op type with the op version that first took int8.
LAYER_OPS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 3, "FULLY_CONNECTED": 4}
DATA_MOVEMENT_OPS = {"RESHAPE": 1, "TRANSPOSE": 2, "PAD": 2, "MAX_POOL_2D": 2, "RESIZE_BILINEAR": 3}
INT8_VERSIONS = LAYER_OPS | DATA_MOVEMENT_OPS | {"ADD": 2}
DATA_INPUT_INDICES = {"ADD": (0, 1), "TRANSPOSE_CONV": (2,)}
SCALE_INVARIANT_ACTIVATIONS = (schema.ActivationFunctionType.NONE, schema.ActivationFunctionType.RELU)


class LiteRTPrecisionGraph(PrecisionGraph):
    """Tensors are identified by their index in `content`."""

    # XNNPACK's int8 kernels are several times slower than float on a photo's three channels.
    int8_format = Int8Format(min_channels=4)
    # A CPU widens fp16 weights as it loads the file, and a GPU chooses its own precision.
    fp16_scope = Fp16Scope.WEIGHTS

    def __init__(self, fp32: bytes, precision: Precision) -> None:
        graph = Graph(fp32)
        if precision == "int8":
            graph.rewrite_ops(_replace_fully_connected_with_conv, "FULLY_CONNECTED")
            fp32 = graph.serialize()
            graph = Graph(fp32)
        self.content, self.outputs = fp32, list(graph.outputs)
        self.ops = [_describe_op(graph, op) for op in graph.ops]

    def trace(self, tensors: Collection[TensorId], dataset: Dataset) -> Iterator[tuple[TensorId, np.ndarray]]:
        graph: Any = Graph(self.content)
        graph.outputs = outputs = graph.outputs + [x for x in tensors if x not in graph.outputs]
        interpreter = CpuInterpreter(graph.serialize(), threads=None)
        for inputs in dataset:
            values = zip(outputs, interpreter(list(map(to_channels_last, inputs))), strict=True)
            yield from ((tensor, value) for tensor, value in values if tensor in tensors)

    def write(self, path: Path, plan: Plan) -> None:
        graph = Graph(self.content)
        rewriter = _Rewriter(graph)
        for op, operator in zip(self.ops, list(graph.ops), strict=True):
            graph.scope = graph.get_name(operator.outputs[0])
            if op in plan.int8_ops:
                rewriter.quantize_op(operator, op.layer, plan.int8_ops[op], plan.int8_weights.get(op))
            elif op.layer and op in plan.int8_weights:
                weights = plan.int8_weights[op]
                stored = rewriter.add_quantized_constant(
                    weights.values, weights.scales, op.layer.weight_axes[0]
                )
                operator.inputs[1] = rewriter.dequantize_constant(stored, version=5)
            elif op.layer and op in plan.fp16_ops:
                stored = graph.add_constant(op.layer.weight.astype(np.float16))
                operator.inputs[1] = rewriter.dequantize_constant(stored, version=3)
        path.write_bytes(graph.serialize())


def _get_bias_index(op_type: str) -> int:
    return 3 if op_type == "TRANSPOSE_CONV" else 2


def _replace_fully_connected_with_conv(graph: Graph, op: Any) -> int | None:
    """Before TensorFlow Lite 2.17, FULLY_CONNECTED has one scale for all its weights."""
    layer = _describe_layer(graph, op)
    if layer is None:
        return None
    x = graph.reshape(op.inputs[0], (1, 1, -1, layer.weight.shape[1]))
    activation = op.builtinOptions.fusedActivationFunction
    return graph.emit_pointwise_conv(x, layer.weight[:, None, None], layer.bias, activation)


def _describe_layer(graph: Graph, op: Any) -> Layer | None:
    op_type = graph.get_op_type(op)
    if op_type not in LAYER_OPS or not graph.is_float(op.inputs[1]) or graph.requires_float(op):
        return None
    data, weight = op.inputs[DATA_INPUT_INDICES.get(op_type, (0,))[0]], graph.get_value(op.inputs[1])
    if weight is None or graph.is_constant(data):
        return None
    axes = (3, 0) if op_type == "DEPTHWISE_CONV_2D" else (0, weight.ndim - 1)
    bias_tensor = (*op.inputs, -1)[_get_bias_index(op_type)]
    bias = np.zeros(weight.shape[axes[0]], np.float32) if bias_tensor < 0 else graph.get_value(bias_tensor)
    groups = max(graph.get_shape(data)[-1] // weight.shape[axes[1]], 1)
    return None if bias is None else Layer(weight, axes, -1, bias, groups, op_type == "TRANSPOSE_CONV")


def _describe_op(graph: Graph, op: Any) -> Op:
    op_type, layer, module_name = graph.get_op_type(op), _describe_layer(graph, op), graph.get_module_name(op)
    inputs = [x for x in op.inputs if x >= 0 and not graph.is_constant(x)]
    if graph.is_scan_op(op):
        return Op(OpKind.SCAN, inputs, op.outputs, module_name)
    if graph.requires_float(op) or not graph.is_float(op.outputs[0]):
        return Op(OpKind.OTHER, inputs, op.outputs, module_name)
    kind = OpKind.DATA_MOVEMENT if op_type in DATA_MOVEMENT_OPS else OpKind.OTHER
    if fan_in := _compute_fan_in(graph, op):
        kind = OpKind.LAYER if layer else OpKind.PRODUCT
    supports_int8 = op_type in INT8_VERSIONS and kind is not OpKind.PRODUCT
    supports_int8 = supports_int8 and inputs == [op.inputs[i] for i in DATA_INPUT_INDICES.get(op_type, (0,))]
    activation = getattr(op.builtinOptions, "fusedActivationFunction", 0)
    is_bounded = activation not in SCALE_INVARIANT_ACTIVATIONS
    return Op(kind, inputs, op.outputs, module_name, layer, fan_in, supports_int8, True, is_bounded)


def _compute_fan_in(graph: Graph, op: Any) -> float:
    op_type, options = graph.get_op_type(op), op.builtinOptions
    if op_type == "BATCH_MATMUL":
        return graph.get_shape(op.inputs[0])[-2 if options and options.adjX else -1]
    if op_type not in LAYER_OPS:
        return 0
    stride = options.strideH * options.strideW if op_type == "TRANSPOSE_CONV" else 1
    return float(np.prod(graph.get_shape(op.inputs[1])) / graph.get_shape(op.outputs[0])[-1] / stride)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._int8_tensors: dict[tuple[int, Quantization], int] = {}
        self._constants: dict[object, int] = {}
        self._dequantized: dict[int, int] = {}

    def _set_quantization(self, tensor: int, scales: Any, zero_point: int, axis: int = 0) -> int:
        scales = np.array(scales, np.float32, ndmin=1)
        self.graph.tensors[tensor].quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=np.full(len(scales), zero_point, np.int64), quantizedDimension=axis
        )
        return tensor

    def add_quantized_constant(self, values: np.ndarray, scales: np.ndarray, axis: int) -> int:
        key = values.dtype, values.shape, values.tobytes(), scales.tobytes()
        if key not in self._constants:
            self._constants[key] = tensor = self.graph.add_tensor(values.shape)
            self.graph.set_value(tensor, values)
            self._set_quantization(tensor, scales, 0, axis)
        return self._constants[key]

    def dequantize_constant(self, tensor: int, version: int) -> int:
        if tensor not in self._dequantized:
            shape = self.graph.get_shape(tensor)
            self._dequantized[tensor] = self.graph.emit_op("DEQUANTIZE", [tensor], shape, version=version)
        return self._dequantized[tensor]

    def _add_int8_tensor(self, tensor: int, quantization: Quantization) -> int:
        int8_tensor = self.graph.add_tensor(self.graph.get_shape(tensor), np.int8)
        self._int8_tensors[tensor, quantization] = int8_tensor
        return self._set_quantization(int8_tensor, quantization.scale, quantization.zero_point)

    def _quantize_input(self, tensor: int, quantization: Quantization) -> int:
        graph, factors, scaled = self.graph, quantization.channel_factors, tensor
        if (tensor, quantization) not in self._int8_tensors:
            if factors is not None:
                scaled = graph.emit_op(
                    "MUL", [tensor, graph.add_constant(1 / factors)], graph.get_shape(tensor)
                )
            graph.add_op("QUANTIZE", [scaled], [self._add_int8_tensor(tensor, quantization)], version=2)
        return self._int8_tensors[tensor, quantization]

    def quantize_op(
        self, op: Any, layer: Layer | None, int8: Int8Op, weights: QuantizedWeights | None
    ) -> None:
        """Make `op` read and write int8. Its float output remains, for consumers that need it."""
        graph, op_type, output = self.graph, self.graph.get_op_type(op), op.outputs[0]
        for index, quantization in zip(DATA_INPUT_INDICES.get(op_type, (0,)), int8.inputs, strict=True):
            op.inputs[index] = self._quantize_input(op.inputs[index], quantization)
        if layer and weights and weights.bias is not None:
            op.inputs[1] = self.add_quantized_constant(weights.values, weights.scales, layer.weight_axes[0])
            bias_scales = weights.scales * np.float32(int8.inputs[0].scale)
            bias = np.round(weights.bias / bias_scales).astype(np.int32)
            op.inputs[_get_bias_index(op_type) :] = [self.add_quantized_constant(bias, bias_scales, 0)]
        assert int8.output
        op.outputs = [self._add_int8_tensor(output, int8.output)]
        if (factors := int8.output.channel_factors) is None:
            graph.add_op("DEQUANTIZE", op.outputs, [output], version=2)
        else:
            scaled = graph.emit_op("DEQUANTIZE", op.outputs, graph.get_shape(output), version=2)
            graph.add_op("MUL", [scaled, graph.add_constant(factors)], [output])
        version = max(INT8_VERSIONS[op_type], graph.model.operatorCodes[op.opcodeIndex].version)
        op.opcodeIndex = graph.get_opcode_index(op_type, version)
