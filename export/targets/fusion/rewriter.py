"""Copy a graph, with some of its nodes replaced by expressions and fused ops."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from . import expressions as ex
from .addressing import get_shape
from .fused_ops import FusedOp, FusedTokenConvolution

aten = torch.ops.aten

# The op's left_padding is one byte.
MAX_FUSED_TAPS = 256
EMITTER_NAMES = {
    ex.Source: "_emit_source",
    ex.Take: "_emit_take",
    ex.Concatenation: "_emit_concatenation",
    ex.Sum: "_emit_sum",
    ex.Linear: "_emit_linear",
    ex.Elementwise: "_emit_elementwise",
    ex.DepthwiseConvolution: "_emit_convolution",
    ex.ScanOutput: "_emit_scan_output",
}


class Rewriter(ABC):
    """One pass over `module`. `fuses_convolutions` allows it to emit `FusedTokenConvolution`."""

    def __init__(self, module: fx.GraphModule, fuses_convolutions: bool) -> None:
        self._module, self._fuses_convolutions = module, fuses_convolutions
        self._graph = fx.Graph()
        self.origin: fx.Node = next(iter(module.graph.nodes))
        """The original node whose module name the next new nodes take."""
        self._attributes: dict[str, Any] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._emitted: dict[ex.Expression, Any] = {}

    @abstractmethod
    def replace_node(self, node: fx.Node) -> fx.Node | None:
        """Add the nodes that compute the original `node`, or return None to have it copied."""

    def build_module(self) -> fx.GraphModule:
        for node in self._module.graph.nodes:
            self.copy_node(node)
        for node in reversed(self._graph.nodes):
            if not node.users and node.op not in ("placeholder", "output"):
                self._graph.erase_node(node)
        return fx.GraphModule(self._attributes, self._graph)

    def copy_node(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            if (replacement := self.replace_node(node)) is not None:
                # The clone carries the original's strides, which the views after it rely on.
                self._copies[node] = self._graph.call_function(aten.clone.default, (replacement,))
                self._copies[node].meta = dict(node.meta)
            else:
                self._copies[node] = self._graph.node_copy(node, self.copy_node)
            if node.op in ("get_attr", "call_module"):
                self._attributes[str(node.target)] = operator.attrgetter(str(node.target))(self._module)
        return self._copies[node]

    def call_fused_op(
        self, op: FusedOp, operands: Mapping[str, Any], shapes: Sequence[Sequence[int]]
    ) -> list[fx.Node]:
        """Add a call of `op`, which has its `order` built in, and return its outputs of these `shapes`."""
        arguments = tuple(self._convert_to_node(operands.get(x)) for x in op.signature.inputs if x != "order")
        node = self._graph.call_module(self._add_attribute(op), arguments)
        node.meta = self.origin.meta | {"val": [torch.empty(tuple(shape), device="meta") for shape in shapes]}
        return [self.call(operator.getitem, node, index, shape=shape) for index, shape in enumerate(shapes)]

    def _add_attribute(self, value: Any) -> str:
        name = f"fused_{type(self).__name__}_{len(self._attributes)}"
        self._attributes[name] = value
        return name

    def call(self, op: Any, *arguments: Any, shape: Any = None) -> Any:
        """Add a node, or compute the result now if every operand is a constant."""
        if not any(isinstance(x, fx.Node) for x in _flatten(arguments)):
            return op(*arguments)
        arguments = map_aggregate(arguments, self._convert_to_node)
        node = self._graph.call_function(op, arguments)
        value = (
            torch.empty(shape, device="meta") if shape else op(*fx.map_arg(arguments, _create_meta_tensor))
        )
        node.meta = self.origin.meta | {"val": value}
        return node

    def _convert_to_node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        node = self._graph.get_attr(self._add_attribute(value.contiguous()))
        node.meta["val"] = value.to("meta")
        return node

    def reshape(self, x: Any, shape: Any) -> Any:
        contiguous = (
            self.call(aten.clone.default, x, shape=get_shape(x)) if isinstance(x, fx.Node) else x.contiguous()
        )
        return self.call(aten.view.default, contiguous, list(shape))

    def emit(self, x: ex.Expression) -> Any:
        if x not in self._emitted:
            operands = [self.emit(operand) for operand in x.operands]
            self.origin = x.origin
            self._emitted[x] = getattr(self, EMITTER_NAMES[type(x)])(x, *operands)
        return self._emitted[x]

    def _emit_source(self, x: ex.Source) -> Any:
        result = self.copy_node(x.node)
        for axis, index in x.selections:
            result = self.call(aten.slice.Tensor, result, axis, index, index + 1)
        axes = [*x.row_axes, *x.column_axes]
        axes = [axis for axis in range(len(get_shape(x.node))) if axis not in axes] + axes
        return self.reshape(self.call(aten.permute.default, result, axes), (x.height, x.width))

    def _emit_take(self, x: ex.Take, operand: Any) -> Any:
        indices = x.indices.array
        if (np.diff(indices) == 1).all():
            return self.call(aten.slice.Tensor, operand, x.axis, int(indices[0]), int(indices[-1]) + 1)
        return self.call(aten.index_select.default, operand, x.axis, torch.tensor(indices))

    def _emit_concatenation(self, x: ex.Concatenation, *operands: Any) -> Any:
        return self.call(aten.cat.default, list(operands), 1, shape=(x.height, x.width))

    def _emit_sum(self, x: ex.Sum, *operands: Any) -> Any:
        return functools.reduce(
            functools.partial(self.call, aten.add.Tensor, shape=(x.height, x.width)), operands
        )

    def _emit_linear(self, x: ex.Linear, operand: Any) -> Any:
        parameters = torch.tensor(x.weight.array), _convert_bias(x.bias)
        return self.call(aten.linear.default, operand, *parameters, shape=(x.height, x.width))

    def _emit_elementwise(self, x: ex.Elementwise, *operands: Any) -> Any:
        source, remaining = x.operands[0], iter(operands)
        is_activated_convolution = x.op is aten.silu.default and isinstance(source, ex.DepthwiseConvolution)
        if is_activated_convolution and (fused := self._emit_fused_convolution(source)):
            return fused
        arguments = [torch.tensor(y.array) if isinstance(y, ex.Constant) else y for y in x.arguments]
        return self.call(
            x.op, *(next(remaining) if y is None else y for y in arguments), shape=(x.height, x.width)
        )

    def _emit_fused_convolution(self, x: Any) -> fx.Node | None:
        if not self._fuses_convolutions or x.weight.array.shape[1] > MAX_FUSED_TAPS:
            return None
        self.origin, shape = x.origin, (x.batch, x.height // x.batch, x.width)
        operands = {"weight": torch.tensor(x.weight.array.T), "bias": torch.tensor(x.bias.array)}
        operands["x"] = self.reshape(self.emit(x.operands[0]), shape)
        (y,) = self.call_fused_op(FusedTokenConvolution(x.left_padding), operands, [shape])
        return self.reshape(y, (x.height, x.width))

    def _emit_convolution(self, x: ex.DepthwiseConvolution, operand: Any) -> Any:
        # As an image of one row: ONNX Runtime's depthwise kernel reads and writes it channels last.
        weight, length = torch.tensor(x.weight.array)[:, None, None], x.height // x.batch
        image = self.call(
            aten.permute.default, self.reshape(operand, (x.batch, 1, length, x.width)), [0, 3, 1, 2]
        )
        padded = self.call(
            aten.constant_pad_nd.default, image, [x.left_padding, weight.shape[3] - 1 - x.left_padding]
        )
        options = [1, 1], [0, 0], [1, 1], x.width
        result = self.call(
            aten.conv2d.default, padded, weight, _convert_bias(x.bias), *options, shape=get_shape(image)
        )
        return self.reshape(self.call(aten.permute.default, result, [0, 2, 3, 1]), (x.height, x.width))


def _flatten(arguments: tuple[Any, ...]) -> list[Any]:
    return [x for argument in arguments for x in (argument if isinstance(argument, list) else [argument])]


def _create_meta_tensor(node: fx.Node) -> Tensor:
    value = node.meta["val"]
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _convert_bias(bias: ex.Constant) -> Tensor | None:
    return torch.tensor(bias.array) if bias.array.any() else None
