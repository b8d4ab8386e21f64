"""Evaluate a MIL program op by op, for machines that have no Core ML.

An op computes in float32, and its result is rounded to its declared type. Apple does not document the
accumulator type of a mean or a norm, so in fp16 a sum that could exceed fp16's range counts as an overflow.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function, types
from coremltools.models.utils import load_spec
from torch import Tensor

from ....runtimes.errors import TumambaError
from ...precision.graph import FP16_MAX
from .ops import OPS, SIZED_OPS, TENSOR_PARAMETERS

RESHAPE_OPS = {"reshape", "expand_dims", "squeeze", "identity"}


def load_program(package: Path) -> Any:
    """Return the main function of the saved `package`. Loading checks each op's types and shapes."""
    spec, weights = load_spec(str(package.absolute())), package / "Data" / "com.apple.CoreML" / "weights"
    return load(spec, spec.specificationVersion, str(weights)).functions["main"]


class Evaluator:
    """Runs the MIL function `function` on arrays."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._constants: dict[Any, Any] = {}
        self._ops = []
        for op in function.operations:
            if op.op_type == "const":
                self._constants[op.outputs[0]] = _cast_to_variable_type(op.outputs[0].val, op.outputs[0])
            elif op.op_type.startswith("constexpr_"):
                self._constants[op.outputs[0]] = _cast_to_variable_type(
                    op.materialized_val_inference(), op.outputs[0]
                )
            else:
                self._ops.append(op)
        self._last_consumer = {x: op for op in self._ops for x in op.get_flattened_inputs()}
        self._last_consumer |= dict.fromkeys(function.outputs)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        results = {x: value for x, value in self.trace(inputs) if x in self.function.outputs}
        return [(self._constants | results)[x].numpy() for x in self.function.outputs]

    def trace(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Any, Tensor]]:
        """Yield each input and each computed variable with its value, in execution order."""
        values = {
            x: _cast_to_variable_type(array, x)
            for x, array in zip(self.function.inputs.values(), inputs, strict=True)
        }
        yield from values.items()
        values |= self._constants
        for op in self._ops:
            for x, result in zip(op.outputs, _evaluate_op(op, values.__getitem__), strict=True):
                values[x] = _cast_to_variable_type(result, x)
                yield x, values[x]
            for x in op.get_flattened_inputs():
                if self._last_consumer[x] is op:
                    values.pop(x, None)


def _cast_to_variable_type(value: Any, variable: Any) -> Any:
    """Round `value` to the type of `variable`. Floats are returned as float32, and integers as int32."""
    if variable.dtype == types.str:
        return value
    x = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if x.shape != variable.shape:
        raise TumambaError(
            f"Core ML variable {variable.name} has shape {tuple(x.shape)}; expected {variable.shape}."
        )
    if types.is_float(variable.dtype):
        return x.half().float() if variable.dtype == types.fp16 else x.float()
    if variable.dtype == types.bool:
        return x.bool()
    return x.to(getattr(torch, types.builtin_to_string(variable.dtype))).int()


def _evaluate_op(op: Any, get_value: Callable[[Any], Any]) -> Sequence[Any]:
    shape = op.outputs[0].shape
    if op.op_type in RESHAPE_OPS:
        return [get_value(op.x).reshape(shape)]
    arguments = {
        name: [get_value(part) for part in x] if isinstance(x, list | tuple) else get_value(x)
        for name, x in op.inputs.items()
    }
    try:
        if op.op_type not in OPS:
            return _infer_values(op, arguments)
        arguments = {
            k: x if k in TENSOR_PARAMETERS or not isinstance(x, Tensor) else x.tolist()
            for k, x in arguments.items()
        }
        if op.op_type in SIZED_OPS:
            arguments["size"] = list(
                shape[-2:] if "resize" in op.op_type or "upsample" in op.op_type else shape[2:]
            )
        result = OPS[op.op_type](**arguments)
    except (NotImplementedError, KeyError) as error:
        raise TumambaError(
            f"Cannot verify the package without Core ML: no evaluator for operator {op.op_type} ({op.name}). "
            "Export on macOS, or replace the operator."
        ) from error
    if op.outputs[0].dtype == types.fp16 and _compute_largest_sum(op.op_type, arguments) > FP16_MAX:
        result = result + torch.inf
    return result if isinstance(result, tuple) else [result]


def _compute_largest_sum(op_type: str, arguments: dict[str, Any]) -> float:
    if op_type not in ("reduce_mean", "layer_norm"):
        return 0.0
    x, axes = arguments["x"], arguments.get("axes")
    terms = x.abs() if op_type == "reduce_mean" else (x - x.mean(axes, keepdim=True)).square()
    return terms.sum(axes).max().item()


def _infer_values(op: Any, arguments: dict[str, Any]) -> list[np.ndarray]:
    """Return the op's results by coremltools' value inference, which covers most ops with constant inputs."""

    def to_constant(value: Any, variable: Any) -> Any:
        if isinstance(value, list):
            return list(map(to_constant, value, variable))
        if isinstance(value, Tensor):
            if variable.dtype == types.bool and not value.dim():
                return value.item()
            is_float = types.is_float(variable.dtype)
            return value.numpy().astype(
                np.float32 if is_float else types.nptype_from_builtin(variable.dtype)
            )[()]
        return value

    if op.blocks:
        raise NotImplementedError
    with Function({}, opset_version=op.enclosing_block.opset_version), np.errstate(all="ignore"):
        results = getattr(mb, op.op_type)(
            **{name: to_constant(x, op.inputs[name]) for name, x in arguments.items()}
        )
    values = [x.val for x in (results if isinstance(results, list | tuple) else [results])]
    if any(x is None for x in values):
        raise NotImplementedError
    return values
