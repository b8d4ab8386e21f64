"""Describe an fp32 ONNX model to the precision policy, and write its fp16 and Q/DQ int8 forms."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ....runtimes.utils.process import count_usable_cores
from ....scan.kernels import schema
from ...precision.graph import (
    FP16_MAX,
    Dataset,
    Fp16Scope,
    Int8Format,
    Layer,
    Op,
    OpKind,
    Plan,
    PrecisionGraph,
    TensorId,
)
from ..base import SCAN_MARK
from .qdq import QdqRewriter, get_constant

PRODUCT_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# Only the first input of these is data. The others are shapes, bounds or scales.
DATA_MOVEMENT_OPS = {"Reshape", "Transpose", "Slice", "Split", "Squeeze", "Unsqueeze", "Resize", "MaxPool"}
ELEMENTWISE_OPS = {"Add", "Clip", "Concat", "Relu", "Sigmoid", "HardSigmoid", "HardSwish", "Mul"}
# How many of a fused op's inputs the policy follows. A scan's later ones, such as its gate, do not enter the
# recurrence. The convolution is the float layer at which the search for a scan's projections ends.
FOLLOWED_INPUT_COUNTS = {schema.SELECTIVE_SCAN: 5, schema.CHUNK_SCAN: 5, schema.TOKEN_CONVOLUTION: 0}


class OnnxPrecisionGraph(PrecisionGraph):
    """Tensors are identified by name. Functions, opset imports and metadata are written unchanged."""

    # With 8-bit weights, x86 CPUs that lack VNNI saturate and give wrong sums.
    int8_format = Int8Format(weight_limit=63)
    fp16_scope = Fp16Scope.LAYERS
    rewriter_class: ClassVar[type[QdqRewriter]] = QdqRewriter
    int8_op_types: ClassVar[set[str]] = {"Add", "Concat", "Resize", "MaxPool"}
    """Besides layers."""
    float_output_op_types: ClassVar[set[str]] = {"Gemm", "MatMul"}
    """ONNX Runtime's int8 kernels for these can write float, which saves one rounding."""

    def __init__(self, fp32: onnx.ModelProto) -> None:
        self.fp32 = fp32
        graph = ir.from_proto(fp32).graph
        self.outputs = [value.name for value in graph.outputs]
        self.node_indices: dict[Op, list[int]] = {}
        remaining = {node: index for index, node in enumerate(graph)}
        for node in graph:
            if node in remaining:
                op, nodes = self._describe_node(node)
                self.node_indices[op] = [remaining.pop(x) for x in nodes]
        # A fused op takes its first node's position, since its later nodes read no other computed tensor.
        self.ops = list(self.node_indices)

    def _describe_node(self, node: ir.Node) -> tuple[Op, list[ir.Node]]:
        """Return the op that starts at `node`, and the nodes that it spans."""
        kind, nodes, layer = _classify_node(node), [node], None
        operands = _get_data_inputs(node) if kind is OpKind.DATA_MOVEMENT else node.inputs
        if node.domain == schema.DOMAIN:
            operands = operands[: FOLLOWED_INPUT_COUNTS.get(schema.get_signature(node.op_type))]
        inputs = [x.name for x in operands if x is not None and x.const_value is None]
        if kind is OpKind.PRODUCT and len(inputs) == 1:
            bias_node = _find_bias_node(node)
            layer = _describe_layer(node, bias_node)
            nodes += [bias_node] if layer and bias_node else []
        is_passive = kind in (OpKind.DATA_MOVEMENT, OpKind.ELEMENTWISE) and len(inputs) == len(operands)
        is_passive &= node.op_type in self.int8_op_types and node.attributes.get_string("mode") != "cubic"
        if (layer or (is_passive and node.op_type == "Add")) and (activation := _find_activation(nodes[-1])):
            nodes.append(activation)
        op = Op(
            OpKind.LAYER if layer else kind,
            inputs,
            [x.name for x in nodes[-1].outputs],
            (node.name or "").rpartition("/")[0],
            layer,
            _compute_fan_in(node) if kind is OpKind.PRODUCT else 0,
            supports_int8=bool(layer) or is_passive,
            has_int8_output=node.op_type not in self.float_output_op_types,
            has_bounded_output=nodes[-1].op_type == "Clip",
        )
        return op, nodes

    def trace(self, tensors: Collection[TensorId], dataset: Dataset) -> Iterator[tuple[TensorId, np.ndarray]]:
        model, names = onnx.ModelProto(), list(map(str, tensors))
        model.CopyFrom(self.fp32)
        model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x not in self.outputs)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = min(4, count_usable_cores()), 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        for inputs in dataset:
            feed = {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)}
            yield from zip(names, map(np.asarray, session.run(names, feed)), strict=True)

    def write(self, path: Path, plan: Plan) -> None:
        model = ir.from_proto(self.fp32)
        all_nodes = list(model.graph)
        nodes = {op: [all_nodes[index] for index in indices] for op, indices in self.node_indices.items()}
        _convert_to_fp16(model.graph, [x for op in self.ops if op in plan.fp16_ops for x in nodes[op]])
        rewriter = self.rewriter_class(model.graph)
        for op in self.ops:
            if op in plan.int8_ops:
                rewriter.quantize_op(nodes[op], op.layer, plan.int8_ops[op], plan.int8_weights.get(op))
            elif op.layer and op in plan.int8_weights:
                rewriter.store_int8_weights(nodes[op][0], op.layer, plan.int8_weights[op])
        model.graph.sort()
        RemoveUnusedNodesPass()(model)
        onnx.save(ir.to_proto(model), path)


def _get_data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    return node.inputs[:1] if node.op_type in DATA_MOVEMENT_OPS else node.inputs


def _classify_node(node: ir.Node) -> OpKind:
    if SCAN_MARK in (node.name or ""):
        return OpKind.SCAN
    if node.outputs[0].dtype != ir.DataType.FLOAT or any(x.dtype != ir.DataType.FLOAT for x in node.outputs):
        return OpKind.OTHER
    if node.op_type in PRODUCT_OPS:
        return OpKind.PRODUCT
    if node.op_type in DATA_MOVEMENT_OPS:
        return OpKind.DATA_MOVEMENT
    if node.op_type not in ELEMENTWISE_OPS or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1]):
        return OpKind.OTHER  # A square leads into a variance, which needs fp32's range.
    constants = [x for x in map(get_constant, node.inputs) if x is not None and x.size]
    return OpKind.ELEMENTWISE if all(np.abs(x).max() <= FP16_MAX for x in constants) else OpKind.OTHER


def _get_only_consumer(node: ir.Node) -> ir.Node | None:
    (output,) = node.outputs
    consumers = output.consumers()
    if len(output.uses()) == 1 and not output.is_graph_output() and consumers[0].graph is node.graph:
        return consumers[0] if _classify_node(consumers[0]) is OpKind.ELEMENTWISE else None
    return None


def _find_bias_node(node: ir.Node) -> ir.Node | None:
    """Return the `Add` that follows `x @ weight` and adds one constant to each column."""
    weight, consumer = get_constant(node.inputs[1]), _get_only_consumer(node)
    if node.op_type != "MatMul" or weight is None or consumer is None or consumer.op_type != "Add":
        return None
    bias = get_constant(consumer.inputs[1])
    return consumer if bias is not None and bias.shape == weight.shape[-1:] else None


def _find_activation(node: ir.Node) -> ir.Node | None:
    consumer = _get_only_consumer(node)
    if consumer is None or consumer.op_type not in ("Relu", "Clip"):
        return None
    return consumer if all(x is None or x.const_value is not None for x in consumer.inputs[1:]) else None


def _describe_layer(node: ir.Node, bias_node: ir.Node | None) -> Layer | None:
    first, weight, bias = map(get_constant, (*node.inputs, None)[:3])
    attributes = node.attributes
    if node.op_type == "MatMul":
        matrix, data = (weight, node.inputs[0]) if first is None else (first, node.inputs[1])
        rank = len(data.shape) if data is not None and data.shape is not None else 0
        if matrix is None or not 2 <= matrix.ndim <= rank or math.prod(matrix.shape[:-2]) > 1:
            return None
        matrix = matrix.reshape(matrix.shape[-2:])
        if first is not None:
            return Layer(matrix, (0, 1), channel_axis=-2)
        return Layer(matrix, (1, 0), -1, bias_node and get_constant(bias_node.inputs[1]))
    if weight is None or first is not None:
        return None
    groups = attributes.get_int("group", 1)
    is_gemm, is_transposed = node.op_type == "Gemm", node.op_type == "ConvTranspose"
    axes = (1, 0) if is_transposed or (is_gemm and not attributes.get_int("transB")) else (0, 1)
    bias = np.zeros(weight.shape[axes[0]], np.float32) if bias is None else bias
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    if is_scaled or attributes.get_int("transA") or (is_transposed and groups > 1):
        return None
    return (
        Layer(weight, axes, 1, bias, groups, is_transposed)
        if bias.shape == (weight.shape[axes[0]],)
        else None
    )


def _compute_fan_in(node: ir.Node) -> float:
    """A dynamic axis counts as 1."""
    left, right = (
        [size if isinstance(size, int) else 1 for size in (x and x.shape) or (1, 1)] for x in node.inputs[:2]
    )
    if node.op_type == "Conv":
        return math.prod(right[1:])
    if node.op_type == "ConvTranspose":
        stride = math.prod(node.attributes.get_ints("strides", ())) * node.attributes.get_int("group", 1)
        return right[0] * math.prod(right[2:]) / stride
    if node.op_type == "Gemm":
        return right[1 if node.attributes.get_int("transB") else 0]
    return max(left[-1], right[-2:][0])


def _convert_to_fp16(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    """Put casts around each node. Those between two such nodes are bypassed, and so become unused."""
    fp16_values: dict[ir.Value, ir.Value] = {}

    def get_fp16_value(value: ir.Value, consumer: ir.Node) -> ir.Value:
        if value not in fp16_values:
            fp16_values[value] = fp16 = ir.val(f"{value.name}_fp16", ir.DataType.FLOAT16, value.shape)
            if value.const_value is None:
                graph.insert_before(consumer, create_cast(value, fp16, consumer))
            else:
                fp16.const_value = ir.tensor(value.const_value.numpy().astype(np.float16), name=fp16.name)
                graph.register_initializer(fp16)
        return fp16_values[value]

    def create_cast(source: ir.Value, result: Any, owner: ir.Node) -> ir.Node:
        name = f"{owner.name}_cast_{next(counter)}"
        return ir.node("Cast", [source], {"to": result.dtype}, outputs=[result], name=name)

    counter = count()
    for node in nodes:
        for index, value in enumerate(_get_data_inputs(node)):
            if value is not None:
                node.replace_input_with(index, get_fp16_value(value, node))
        for fp16 in node.outputs:
            fp32 = ir.val(fp16.name, ir.DataType.FLOAT, fp16.shape)
            fp16.replace_all_uses_with(fp32, replace_graph_outputs=True)
            fp16.name, fp16.dtype, fp16_values[fp32] = f"{fp32.name}_fp16", ir.DataType.FLOAT16, fp16
            graph.insert_after(node, create_cast(fp16, fp32, node))
