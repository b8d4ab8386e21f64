"""Express any matrix of a node's elements in terms of the ops that compute them, skipping data movement."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import fx

from ...graph.passes import get_scan_shape
from . import expressions as ex
from .addressing import Access, AddressTracer, get_constant, get_op, get_shape, is_movement, is_static_float
from .convolution import PAD_OPS, match_sequence_convolution
from .linear import match_contraction
from .matching import ScanMatch

aten = torch.ops.aten

UNARY_OPS = {aten.silu, aten.gelu, aten.relu, aten.sigmoid, aten.tanh, aten.softplus, aten.exp, aten.neg}
ELEMENTWISE_OPS = UNARY_OPS | {aten.add, aten.sub, aten.mul, aten.div}
# A sum over a longer axis is a pooling, and not a merge of scan directions.
MAX_SUM_TERMS = 16
# How many arithmetic ops from a scan are rewritten. Comparing expressions can be exponential in this.
MAX_DEPTH = 10


def is_elementwise(node: fx.Node) -> bool:
    """Whether `node` is an elementwise op whose computed operands are not broadcast, or a short sum."""
    operands = [x.meta.get("val") for x in node.all_input_nodes]
    if node.kwargs or not operands or not all(map(is_static_float, (node.meta.get("val"), *operands))):
        return False
    if node.target is aten.sum.dim_IntList:
        axes: Any = node.args[1]
        return len(axes or ()) == 1 and get_shape(node.all_input_nodes[0])[axes[0]] <= MAX_SUM_TERMS
    computed = [x for x in node.all_input_nodes if x.op != "get_attr"]
    return get_op(node) in ELEMENTWISE_OPS and {get_shape(x) for x in computed} == {get_shape(node)}


def get_first_term_offsets(node: fx.Node, offsets: np.ndarray) -> np.ndarray:
    """Map offsets in an `is_elementwise` node to offsets in its operands. A sum maps to its first term."""
    if get_op(node) is not aten.sum:
        return offsets
    term_count, stride = _get_summed_axis(node)
    return offsets // stride * stride * term_count + offsets % stride


def _get_summed_axis(node: fx.Node) -> tuple[int, int]:
    """The size and the stride of the axis that a sum reduces."""
    axes: Any = node.args[1]
    term_count, *inner_sizes = get_shape(node.all_input_nodes[0])[axes[0] :]
    return term_count, math.prod(inner_sizes)


def find_private_ancestors(graph: fx.Graph, region: Iterable[fx.Node]) -> set[fx.Node]:
    """Return `region` with the nodes that only it uses, and that can be recomputed in another order."""
    depths = dict.fromkeys(region, 0)
    for node in reversed(graph.nodes):
        if node.users and node.users.keys() <= depths.keys() and node not in depths:
            depth = max(map(depths.__getitem__, node.users)) + (not is_movement(node))
            is_tokenwise = is_movement(node) or is_elementwise(node) or get_op(node) in PAD_OPS
            if depth <= MAX_DEPTH and (
                is_tokenwise or match_contraction(node) or match_sequence_convolution(node)
            ):
                depths[node] = depth
    return set(depths)


class Resolver:
    """Builds expressions, and reuses them for equal accesses.

    Args:
        tracer: The graph's address tracer.
        recomputable: The nodes that expressions may replace. Any other is read as a `Source`.
    """

    def __init__(self, tracer: AddressTracer, recomputable: set[fx.Node]) -> None:
        self._tracer, self._recomputable = tracer, recomputable
        self._scans: dict[fx.Node | None, tuple[ScanMatch, np.ndarray]] = {}
        self._cache: dict[tuple[fx.Node, bytes, bytes], ex.Expression | None] = {}

    def register_scan(self, match: ScanMatch, order: np.ndarray) -> None:
        """Resolve the scan's result to the fused op's output, whose groups visit the tokens in `order`."""
        self._scans[match.result] = match, order

    def resolve(self, node: fx.Node, access: Access) -> ex.Expression | None:
        """Return an expression for `access` to `node`, or None if its rows and columns share an axis."""
        key = node, access.rows.tobytes(), access.columns.tobytes()
        if key not in self._cache:
            self._cache[key] = self._recompute(node, access) or _read_source(node, access)
        return self._cache[key]

    def _recompute(self, node: fx.Node, access: Access) -> ex.Expression | None:
        if node in self._scans:
            return self._resolve_scan(node, access)
        if is_movement(node):
            traced = self._tracer.trace_offsets(node, access.compute_offsets())
            source_access = traced and Access.from_offsets(traced[1])
            return self.resolve(traced[0], source_access) if traced and source_access else None
        if node not in self._recomputable:
            return None
        if is_elementwise(node):
            return (self._resolve_sum if get_op(node) is aten.sum else self._resolve_elementwise)(
                node, access
            )
        return self._resolve_convolution(node, access) or self._resolve_contraction(node, access)

    def _resolve_scan(self, node: fx.Node, access: Access) -> ex.Expression | None:
        match, order = self._scans[node]
        shape, coordinates = get_scan_shape(match.scan), access.unravel(get_shape(node))
        if coordinates is None or 1 in coordinates.row_axes or coordinates.column_axes - {1}:
            return None
        height, can_sum = shape.batch * shape.length, not match.last_states
        output = ex.ScanOutput(height, shape.channels, (), match.scan, match.scan, shape.groups, can_sum)
        batch_indices, _, steps = coordinates.rows
        parts = []
        for group, channels in groupby(coordinates.columns[1], lambda channel: channel // shape.width):
            columns = ex.take(output, 1, np.array(list(channels)))
            parts.append(ex.take(columns, 0, batch_indices * shape.length + order[group, steps]))
        return ex.concatenate(parts)

    def _resolve_elementwise(self, node: fx.Node, access: Access) -> ex.Expression | None:
        operands, arguments = [], []
        for argument in node.args:
            if (constant := get_constant(argument)) is not None:
                values = constant.expand(get_shape(node)).reshape(-1).numpy()[access.compute_offsets()]
                if (values != values[0]).any():
                    return None
                arguments.append(ex.Constant(values[0]))
            elif isinstance(argument, fx.Node):
                if (operand := self.resolve(argument, access)) is None:
                    return None
                operands.append(operand)
                arguments.append(None)
            else:
                arguments.append(argument)
        first, constants = operands[0], [x.array for x in arguments if isinstance(x, ex.Constant)]
        if node.target is aten.add.Tensor and len(operands) == 2:
            return ex.add(operands, node)
        if node.target is aten.add.Tensor and constants and isinstance(first, ex.Linear):
            return replace(first, bias=ex.Constant(first.bias.array + constants[0]))
        return ex.Elementwise(first.height, first.width, tuple(operands), node, node.target, tuple(arguments))

    def _resolve_sum(self, node: fx.Node, access: Access) -> ex.Expression | None:
        x, (term_count, stride) = node.all_input_nodes[0], _get_summed_axis(node)
        if (first := Access.from_offsets(get_first_term_offsets(node, access.compute_offsets()))) is None:
            return None
        terms = [
            self.resolve(x, Access(first.rows + index * stride, first.columns)) for index in range(term_count)
        ]
        return ex.add([term for term in terms if term], node) if all(terms) else None

    def _resolve_contraction(self, node: fx.Node, access: Access) -> ex.Expression | None:
        if not (contraction := match_contraction(node)) or not (selected := contraction.select(access)):
            return None
        x_access, weight, bias = selected
        x = self.resolve(contraction.x, x_access)
        return x and ex.Linear(x.height, len(weight), (x,), node, ex.Constant(weight), ex.Constant(bias))

    def _resolve_convolution(self, node: fx.Node, access: Access) -> ex.Expression | None:
        if not (whole := match_sequence_convolution(node)) or not (selected := whole.select(access)):
            return None
        x_access, part = selected
        x = self.resolve(part.x, x_access)
        parameters = part.output_shape[0], ex.Constant(part.weight), ex.Constant(part.bias), part.left_padding
        return x and ex.DepthwiseConvolution(x.height, x.width, (x,), node, *parameters)


def _read_source(node: fx.Node, access: Access) -> ex.Expression | None:
    shape = get_shape(node)
    if not shape or (coordinates := access.unravel(shape)) is None:
        return None
    row_axes, column_axes = sorted(coordinates.row_axes), sorted(coordinates.column_axes)
    fixed_axes = [axis for axis, size in enumerate(shape) if size > 1 and axis not in row_axes + column_axes]
    selections = tuple((axis, int(coordinates.rows[axis, 0])) for axis in fixed_axes)
    height, width = (math.prod(shape[axis] for axis in axes) for axes in (row_axes, column_axes))
    result = ex.Source(height, width, (), node, node, tuple(row_axes), tuple(column_axes), selections)
    for axis, axes, positions in ((1, column_axes, coordinates.columns), (0, row_axes, coordinates.rows)):
        strides = [math.prod(shape[later] for later in axes if later > current) for current in axes]
        result = ex.take(result, axis, np.array(strides, np.int64) @ positions[axes])
    return result
