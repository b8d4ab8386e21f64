"""Describe an fp32 MIL program to the precision policy, and write its fp16 and int8 forms."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.converters.mil.mil import types
from coremltools.converters.mil.mil.scope import ScopeSource

from ...precision.graph import (
    Dataset,
    Fp16Scope,
    Int8Format,
    Layer,
    Op,
    OpKind,
    Plan,
    PrecisionGraph,
    Quantization,
    QuantizedWeights,
    TensorId,
)
from ..base import SCAN_MARK
from .evaluator import Evaluator
from .passes import CLEANUP_PASSES, cast_to_fp16, find_fp32_only_ops, mb, run_common_passes

PRODUCT_OPS = {"conv", "conv_transpose", "linear", "matmul"}


class CoreMLPrecisionGraph(PrecisionGraph):
    """Tensors are identified by their position in the program, which every conversion reproduces.

    Args:
        create_program: Converts the model to a new fp32 MIL program. Passes edit programs in place.
        save_program: Saves a program as a package.
    """

    int8_format = Int8Format(symmetric_activations=True, scale_dtype=np.float16)
    fp16_scope = Fp16Scope.ALL_OPS

    def __init__(self, create_program: Callable[[], Any], save_program: Callable[[Any, Path], None]) -> None:
        self._create_program, self._save_program = create_program, save_program
        function = self._program.functions["main"]
        tensor_ids, fp32_only_ops = _assign_tensor_ids(function), find_fp32_only_ops(function)
        self.ops = [_describe_op(op, tensor_ids, op in fp32_only_ops) for op in _list_computed_ops(function)]
        self.outputs = [tensor_ids[x] for x in function.outputs if x in tensor_ids]

    @cached_property
    def _program(self) -> Any:
        return self._create_program()

    def trace(self, tensors: Collection[TensorId], dataset: Dataset) -> Iterator[tuple[TensorId, np.ndarray]]:
        function = self._program.functions["main"]
        evaluator, tensor_ids = Evaluator(function), _assign_tensor_ids(function)
        for inputs in dataset:
            for variable, value in evaluator.trace(list(map(np.atleast_1d, inputs))):
                if tensor_ids.get(variable) in tensors:
                    yield tensor_ids[variable], value.float().numpy()

    def write(self, path: Path, plan: Plan) -> None:
        program = self._program
        del self._program
        function = program.functions["main"]
        mil_ops = dict(zip(self.ops, _list_computed_ops(function), strict=True))
        fp16_ops = cast_to_fp16(program, {mil_ops[op] for op in self.ops if op not in plan.fp16_ops})
        rounded_inputs: dict[tuple[Any, Quantization], Any] = {}
        with function:
            for op in self.ops:
                if op.layer and op in plan.int8_weights:
                    quantization = plan.int8_ops[op].inputs[0] if op in plan.int8_ops else None
                    mil_op = fp16_ops[mil_ops[op]]
                    _quantize_layer(mil_op, op.layer, plan.int8_weights[op], quantization, rounded_inputs)
        run_common_passes(program, CLEANUP_PASSES)
        self._save_program(program, path)


def _list_computed_ops(function: Any) -> list[Any]:
    return [op for op in function.operations if op.op_type != "const"]


def _assign_tensor_ids(function: Any) -> dict[Any, int]:
    outputs = [x for op in _list_computed_ops(function) for x in op.outputs]
    return {variable: index for index, variable in enumerate([*function.inputs.values(), *outputs])}


def _describe_op(op: Any, tensor_ids: dict[Any, int], is_fp32_only: bool) -> Op:
    # `frontend.export_program` stores the module's name where coremltools expects a stack trace.
    module_name = next(iter(op.scopes.get(ScopeSource.EXIR_STACK_TRACE, [])), None) or ""
    inputs, outputs = (
        [tensor_ids[x] for x in variables if x in tensor_ids and types.is_float(x.dtype)]
        for variables in (op.get_flattened_inputs(), op.outputs)
    )
    if is_fp32_only or SCAN_MARK in module_name:
        return Op(OpKind.FP32_ONLY if is_fp32_only else OpKind.SCAN, inputs, outputs, module_name)
    if op.op_type not in PRODUCT_OPS or not outputs:
        return Op(OpKind.OTHER, inputs, outputs, module_name)
    layer = _describe_layer(op) if len(inputs) == 1 else None
    kind = OpKind.LAYER if layer else OpKind.PRODUCT
    return Op(kind, inputs, outputs, module_name, layer, _compute_fan_in(op), supports_int8=bool(layer))


def _get_operand_names(op: Any) -> tuple[str, str]:
    """Return the names of a layer's data and weight parameters."""
    if op.op_type != "matmul":
        return "x", "weight"
    return ("x", "y") if op.x.val is None else ("y", "x")


def _describe_layer(op: Any) -> Layer | None:
    data_name, weight_name = _get_operand_names(op)
    data, weight = op.inputs[data_name], op.inputs[weight_name].val
    if weight is None:
        return None
    if op.op_type == "matmul":
        is_transposed = bool(op.inputs[f"transpose_{weight_name}"].val)
        is_data_transposed = bool(op.inputs[f"transpose_{data_name}"].val)
        if min(weight.ndim, data.rank) < 2 or math.prod(weight.shape[:-2]) > 1:
            return None
        # The output's channel axis differs from a transposed input's, but only input channels are rescaled.
        channel_axis = -1 if (weight_name == "y") != is_data_transposed else -2
        rows, columns = weight.ndim - 2, weight.ndim - 1
        axes = (columns, rows) if (weight_name == "y") != is_transposed else (rows, columns)
        return Layer(weight, axes, channel_axis)
    groups = 1 if op.op_type == "linear" else int(op.groups.val)
    is_transposed = op.op_type == "conv_transpose"
    if is_transposed and groups > 1:
        return None
    axes = (1, 0) if is_transposed else (0, 1)
    bias = np.zeros(weight.shape[axes[0]], np.float32) if op.bias is None else op.bias.val
    return Layer(weight, axes, -1 if op.op_type == "linear" else 1, bias, groups, is_transposed)


def _compute_fan_in(op: Any) -> float:
    if op.op_type == "matmul":
        return op.x.shape[-2 if op.transpose_x.val and op.x.rank > 1 else -1]
    if op.op_type == "conv_transpose":
        taps = math.prod(op.weight.shape[2:]) / math.prod(op.strides.val)
        return op.weight.shape[0] / op.groups.val * taps
    return math.prod(op.weight.shape[1:])


def _quantize_layer(
    op: Any,
    layer: Layer,
    weights: QuantizedWeights,
    quantization: Quantization | None,
    rounded_inputs: dict[tuple[Any, Quantization], Any],
) -> None:
    """Replace an fp16 layer by one with int8 weights and, unless `quantization` is None, an int8 input."""
    data_name, weight_name = _get_operand_names(op)
    inputs = dict(op.inputs)
    inputs[weight_name] = mb.constexpr_affine_dequantize(
        quantized_data=weights.values,
        zero_point=np.int8(0),
        scale=weights.scales.astype(np.float16),
        axis=layer.weight_axes[0],
        before_op=op,
    )
    if quantization:
        key = x, _ = inputs[data_name], quantization
        if key not in rounded_inputs:
            if quantization.channel_factors is not None:
                x = mb.mul(x=x, y=(1 / quantization.channel_factors).astype(np.float16), before_op=op)
            scale = np.float16(quantization.scale)
            quantized = mb.quantize(input=x, scale=scale, output_dtype="int8", before_op=op)
            rounded_inputs[key] = mb.dequantize(input=quantized, scale=scale, before_op=op)
        inputs[data_name] = rounded_inputs[key]
        if weights.bias is not None:
            inputs["bias"] = weights.bias.astype(np.float16)
    result = getattr(mb, op.op_type)(**inputs, before_op=op)
    op.enclosing_block.replace_uses_of_var_after_op(op, op.outputs[0], result, force_replace=True)
