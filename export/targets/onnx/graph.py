"""An ONNX graph under construction, in which every value has a static shape."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir


def get_value_shape(x: ir.Value) -> tuple[int, ...]:
    assert x.shape is not None
    return x.shape.numpy()


def get_producer_input(x: ir.Value | None, op_type: str) -> ir.Value | None:
    """Return the first input of the node that computes `x`, if that node is an `op_type`."""
    node = None if x is None else x.producer()
    return node.inputs[0] if node is not None and node.op_type == op_type else None


def get_permutation(transposed: ir.Value) -> list[int]:
    node = transposed.producer()
    assert node is not None
    return list(node.attributes["perm"].as_ints())


class Graph:
    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self.constants: dict[object, ir.Value] = {}
        self.name_prefix = ""
        """Starts the names of the nodes that are added next."""
        self._counter = count()

    def create_value(self, shape: Sequence[int], name: str = "Value") -> ir.Value:
        return ir.val(f"{name}_{next(self._counter)}", ir.DataType.FLOAT, shape)

    def add_constant(self, value: np.ndarray) -> ir.Value:
        key = dtype, shape, content = value.dtype, value.shape, value.tobytes()
        if key not in self.constants:
            name = f"Constant_{next(self._counter)}"
            tensor = ir.tensor(np.frombuffer(content, dtype).reshape(shape), name=name)
            self.constants[key] = ir.val(name, tensor.dtype, shape, const_value=tensor)
        return self.constants[key]

    def add_integers(self, values: Any) -> ir.Value:
        return self.add_constant(np.array(values, np.int64))

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        shapes: Sequence[Sequence[int]],
        domain: str = "",
        **attributes: Any,
    ) -> list[ir.Value]:
        """Add a node with a float32 output of each of `shapes`, and return the outputs."""
        outputs = [self.create_value(shape, self.name_prefix + op_type) for shape in shapes]
        name = outputs[0].name
        self.nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name))
        return outputs

    def add_op(
        self, op_type: str, inputs: Sequence[ir.Value], shape: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """Add a node with one output, and return the output."""
        return self.add_node(op_type, inputs, [shape], **attributes)[0]

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        if get_value_shape(x) != tuple(shape):
            x = get_producer_input(x, "Reshape") or x
        if get_value_shape(x) == tuple(shape):
            return x
        return self.add_op("Reshape", [x, self.add_integers(shape)], shape)

    def transpose(self, x: ir.Value, permutation: Sequence[int]) -> ir.Value:
        if source := get_producer_input(x, "Transpose"):
            x, permutation = source, [get_permutation(x)[axis] for axis in permutation]
        shape = [get_value_shape(x)[axis] for axis in permutation]
        moved_axes = [axis for axis in permutation if get_value_shape(x)[axis] > 1]
        if moved_axes == sorted(moved_axes):
            return self.reshape(x, shape)
        return self.add_op("Transpose", [x], shape, perm=list(permutation))

    def slice(self, x: ir.Value, begin: Sequence[int], shape: Sequence[int]) -> ir.Value:
        axes = [axis for axis, size in enumerate(get_value_shape(x)) if size != shape[axis]]
        bounds = [begin[axis] for axis in axes], [begin[axis] + shape[axis] for axis in axes], axes
        return self.add_op("Slice", [x, *map(self.add_integers, bounds)], shape) if axes else x

    def concatenate(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        shape = list(get_value_shape(parts[0]))
        shape[axis] = sum(get_value_shape(part)[axis] for part in parts)
        return self.add_op("Concat", parts, shape, axis=axis) if parts[1:] else parts[0]
