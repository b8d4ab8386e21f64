"""A .tflite model as an editable graph."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np

from ..base import SCAN_MARK
from .flatbuffer import create_empty_model, parse_model, schema, serialize_model

OP_TYPES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TENSOR_TYPES = {
    np.dtype(name.lower()): getattr(schema.TensorType, name)
    for name in ("FLOAT32", "FLOAT16", "INT64", "INT32", "INT8")
}
DTYPES = {code: dtype for dtype, code in TENSOR_TYPES.items()}
# Options tables whose name is not the op type in camel case.
OPTIONS_NAMES = {
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    "BATCH_MATMUL": "BatchMatMul",
}
MAX_CONCATENATION_INPUTS = 4
CONSTANT_MATRIX_MARK = "constant_matrix"
"""Ends the name of a matrix product that implements a flip or a resize. Its matrix is not a weight."""

RewriteRule = Callable[["Graph", Any], "int | None"]


class Graph:
    """A model's main subgraph. Tensors are indices, as in the file, and ops may be added in any order.

    A computed tensor is named `MODULE`, `MODULE/lowered_scan_N` or `MODULE/constant_matrix`, where
    `MODULE` is the path of the PyTorch submodule that it came from.
    """

    def __init__(self, content: bytes | None = None) -> None:
        """Parse a .tflite file's content, or start an empty graph."""
        self.model = create_empty_model() if content is None else parse_model(content)
        main = self.model.subgraphs[0]
        self.tensors: list[Any] = main.tensors
        self.ops: list[Any] = main.operators
        self.inputs: list[int] = main.inputs
        self.outputs: list[int] = main.outputs
        self.metadata: dict[str, bytes] = self.model.metadata
        self.scope = ""
        """The name of the tensors that are added next."""
        self._constants: dict[object, int] = {}

    def get_op_type(self, op: Any) -> str:
        return OP_TYPES[self.model.operatorCodes[op.opcodeIndex].builtinCode]

    def get_shape(self, tensor: int) -> tuple[int, ...]:
        return self.tensors[tensor].shape

    def get_name(self, tensor: int) -> str:
        return self.tensors[tensor].name

    def get_module_name(self, op: Any) -> str:
        """Return the path of the PyTorch submodule that `op` came from."""
        return self.get_name(op.outputs[0]).partition("/")[0]

    def is_scan_op(self, op: Any) -> bool:
        return SCAN_MARK in self.get_name(op.outputs[0])

    def requires_float(self, op: Any) -> bool:
        """Return whether `op` belongs to a scan, a flip or a resize, which must not be quantized."""
        return "/" in self.get_name(op.outputs[0])

    def get_axes(self, op: Any) -> list[int]:
        """Return the axes that a transpose, reverse or reduction takes as its second input."""
        axes = np.ravel(np.asarray(self.get_value(op.inputs[1])))
        return (axes % len(self.get_shape(op.inputs[0]))).tolist()

    def is_float(self, tensor: int) -> bool:
        return tensor >= 0 and self.tensors[tensor].type == schema.TensorType.FLOAT32

    def is_constant(self, tensor: int) -> bool:
        return tensor >= 0 and self.model.buffers[self.tensors[tensor].buffer].data is not None

    def get_value(self, tensor: int) -> np.ndarray | None:
        """Return a numeric constant's value, or None for any other tensor."""
        entry = self.tensors[tensor]
        if not self.is_constant(tensor) or entry.type not in DTYPES:
            return None
        return self.model.buffers[entry.buffer].data.view(DTYPES[entry.type]).reshape(entry.shape)

    def set_value(self, tensor: int, value: np.ndarray) -> None:
        self._set_buffer(tensor, value.tobytes())
        self.tensors[tensor].type = TENSOR_TYPES[value.dtype]

    def _set_buffer(self, tensor: int, content: bytes) -> None:
        self.tensors[tensor].buffer, self.tensors[tensor].name = len(self.model.buffers), ""
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))

    def get_producers(self) -> dict[int, Any]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def add_tensor(self, shape: Sequence[int], dtype: Any = np.float32) -> int:
        tensor_type = TENSOR_TYPES[np.dtype(dtype)]
        self.tensors.append(
            schema.TensorT(tuple(map(int, shape)), tensor_type, name=self.scope, hasRank=True)
        )
        return len(self.tensors) - 1

    def add_constant(self, value: np.ndarray) -> int:
        key = dtype, shape, content = value.dtype, value.shape, value.tobytes()
        if key not in self._constants:
            self._constants[key] = self.add_tensor(shape, dtype)
            self._set_buffer(self._constants[key], content)
        return self._constants[key]

    def add_int32_constant(self, values: Any) -> int:
        return self.add_constant(np.array(values, np.int32))

    def get_opcode_index(self, op_type: str, version: int = 1) -> int:
        builtin_code, opcodes = getattr(schema.BuiltinOperator, op_type), self.model.operatorCodes
        for index, opcode in enumerate(opcodes):
            if opcode.builtinCode == builtin_code and opcode.version == version:
                return index
        opcodes.append(schema.OperatorCodeT(min(builtin_code, 127), None, version, builtin_code))
        return len(opcodes) - 1

    def add_op(
        self, op_type: str, inputs: Sequence[int], outputs: Sequence[int], version: int = 1, **options: Any
    ) -> None:
        """Add an op that writes existing tensors. `options` are fields of its options table in the schema."""
        op = schema.OperatorT(self.get_opcode_index(op_type, version), list(inputs), list(outputs))
        if options:
            table_name = OPTIONS_NAMES.get(op_type, op_type.title().replace("_", "")) + "Options"
            op.builtinOptionsType = getattr(schema.BuiltinOptions, table_name)
            op.builtinOptions = getattr(schema, f"{table_name}T")(**options)
        self.ops.append(op)

    def emit_op(self, op_type: str, inputs: Sequence[int], shape: Sequence[int], **options: Any) -> int:
        """Add an op with one float32 output of `shape`, and return that tensor."""
        output = self.add_tensor(shape)
        self.add_op(op_type, inputs, [output], **options)
        return output

    def clone_op(self, op: Any, inputs: Sequence[int], shape: Sequence[int]) -> int:
        """Add a copy of `op` that reads `inputs`, and return its output, which has `shape`."""
        clone = copy(op)
        clone.inputs, clone.outputs = list(inputs), [self.add_tensor(shape)]
        self.ops.append(clone)
        return clone.outputs[0]

    def emit_data_movement(self, op_type: str, tensor: int, arguments: Sequence[Any], shape: Any) -> int:
        """Add an op whose output has the type of `tensor`, and whose other inputs are int32 constants."""
        output = self.emit_op(op_type, [tensor, *map(self.add_int32_constant, arguments)], shape)
        self.tensors[output].type = self.tensors[tensor].type
        return output

    def reshape(self, tensor: int, shape: Sequence[int]) -> int:
        if -1 in shape:
            inferred = math.prod(self.get_shape(tensor)) // -math.prod(shape)
            shape = [inferred if size == -1 else size for size in shape]
        if self.get_shape(tensor) == tuple(shape):
            return tensor
        if (value := self.get_value(tensor)) is not None:
            return self.add_constant(value.reshape(shape))
        return self.emit_data_movement("RESHAPE", tensor, [shape], shape)

    def transpose(self, tensor: int, permutation: Sequence[int]) -> int:
        if (value := self.get_value(tensor)) is not None:
            return self.add_constant(value.transpose(permutation))
        shape = [self.get_shape(tensor)[axis] for axis in permutation]
        return self.emit_data_movement("TRANSPOSE", tensor, [permutation], shape)

    def slice(self, tensor: int, begin: Sequence[int], shape: Sequence[int]) -> int:
        if self.get_shape(tensor) == tuple(shape):
            return tensor
        if (value := self.get_value(tensor)) is not None:
            return self.add_constant(value[tuple(map(slice, begin, np.add(begin, shape)))])
        return self.emit_data_movement("SLICE", tensor, [begin, shape], shape)

    def concatenate(self, parts: Sequence[int], axis: int) -> int:
        # XNNPACK leaves a wider concatenation to a reference kernel, and partitions the graph around it.
        while len(parts) > MAX_CONCATENATION_INPUTS:
            groups = np.array_split(np.array(parts), -(-len(parts) // MAX_CONCATENATION_INPUTS))
            parts = [self.concatenate(group.tolist(), axis) for group in groups]
        if all(map(self.is_constant, parts)):
            return self.add_constant(np.concatenate([np.asarray(self.get_value(x)) for x in parts], axis))
        shape = list(self.get_shape(parts[0]))
        shape[axis] = sum(self.get_shape(part)[axis] for part in parts)
        return self.emit_op("CONCATENATION", parts, shape, axis=axis) if parts[1:] else parts[0]

    def reduce(self, op_type: str, tensor: int, axes: Sequence[int]) -> int:
        shape = [1 if axis in axes else size for axis, size in enumerate(self.get_shape(tensor))]
        return self.emit_op(op_type, [tensor, self.add_int32_constant(axes)], shape, keepDims=True)

    def emit_pointwise_conv(
        self, tensor: int, filters: np.ndarray, bias: np.ndarray | None = None, activation: int = 0
    ) -> int:
        """Add a 1×1 convolution of an NHWC tensor. It is grouped if `filters` have fewer input channels."""
        bias = np.zeros(len(filters), np.float32) if bias is None else bias
        *leading_shape, channels = self.get_shape(tensor)
        return self.emit_op(
            "CONV_2D",
            [tensor, self.add_constant(filters), self.add_constant(bias)],
            (*leading_shape, len(filters)),
            version=6 if channels > filters.shape[3] else 1,
            strideW=1,
            strideH=1,
            fusedActivationFunction=activation,
        )

    def replace_tensors(self, replacements: dict[int, int]) -> None:
        """Make every reader of a key read its value instead."""

        def resolve_tensor(tensor: int) -> int:
            while tensor in replacements:
                tensor = replacements[tensor]
            return tensor

        for op in self.ops:
            op.inputs = list(map(resolve_tensor, op.inputs))
        self.outputs = list(map(resolve_tensor, self.outputs))

    def rewrite_ops(self, rule: RewriteRule, *op_types: str) -> None:
        """Replace the output of each float op of `op_types` (default: all) by the tensor that `rule` returns.

        The replacement is reshaped to the output's shape. A rule returns None to keep the op.
        """
        replacements: dict[int, int] = {}
        for op in list(self.ops):
            if (not op_types or self.get_op_type(op) in op_types) and self.is_float(output := op.outputs[0]):
                op.inputs = [replacements.get(tensor, tensor) for tensor in op.inputs]
                self.scope = self.get_name(output)
                if (replacement := rule(self, op)) is not None:
                    replacements[output] = self.reshape(replacement, self.get_shape(output))
        self.scope = ""
        if replacements:
            self.replace_tensors(replacements)
            self.eliminate_dead_code()

    def eliminate_dead_code(self) -> None:
        """Remove the ops that no output depends on, and sort the others topologically."""
        producers, live_ops, pending = self.get_producers(), set(), list(self.outputs)
        while pending:
            if (op := producers.get(pending.pop())) and op not in live_ops:
                live_ops.add(op)
                pending += op.inputs
        # A slice is scheduled just before its first reader, so that its output is still in the cache.
        stack = [op for op in self.ops if op in live_ops and self.get_op_type(op) != "SLICE"]
        stack = (stack + [producers[x] for x in self.outputs if x in producers])[::-1]
        schedule: dict[Any, None] = {}
        while stack:
            if unscheduled := [
                op for x in stack[-1].inputs if (op := producers.get(x)) and op not in schedule
            ]:
                stack += reversed(unscheduled)
            else:
                schedule.setdefault(stack.pop())
        self.ops = list(schedule)

    def serialize(self) -> bytes:
        """Return the file's content, without unused ops, tensors and buffers. Tensor indices stay valid."""
        self.eliminate_dead_code()
        main = self.model.subgraphs[0]
        main.operators, main.inputs, main.outputs = self.ops, self.inputs, self.outputs
        self.model.metadata = self.metadata
        return serialize_model(self.model)
