"""Where a tensor's elements come from, found by running data-movement ops on addresses."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

aten = torch.ops.aten

RESHAPE_OPS = {aten.view, aten._unsafe_view, aten.reshape, aten.flatten, aten.unflatten}
RESHAPE_OPS |= {aten.squeeze, aten.unsqueeze, aten.clone, aten.alias, aten.detach, aten._to_copy}
MOVEMENT_OPS = RESHAPE_OPS | {aten.permute, aten.transpose, aten.t, aten.flip, aten.roll, aten.expand}
MOVEMENT_OPS |= {
    aten.cat,
    aten.stack,
    aten.slice,
    aten.select,
    aten.split,
    aten.split_with_sizes,
    aten.unbind,
}
MOVEMENT_OPS |= {aten.index, aten.index_select, aten.gather, aten.repeat, aten.copy}
# An address is the index of a node in its high bits, and of an element in its low bits.
OFFSET_BITS = 32


def get_shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def get_op(node: fx.Node) -> Any:
    """The packet of the ATen op that `node` calls, or None."""
    return getattr(node.target, "overloadpacket", None)


def get_constant(node: Any) -> Tensor | None:
    if isinstance(node, fx.Node) and node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module).detach()
    return None


def is_static_float(value: Any) -> bool:
    """Whether `value` is a non-empty float32 tensor of static shape."""
    is_float = isinstance(value, Tensor) and value.dtype == torch.float32
    return is_float and all(isinstance(size, int) and size for size in value.shape)


def is_movement(node: fx.Node) -> bool:
    """Whether `node` only copies float32 elements, in a pattern that does not depend on the data."""
    if node.target is operator.getitem:
        return is_movement(node.all_input_nodes[0])
    if get_op(node) not in MOVEMENT_OPS:
        return False
    results = node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
    operands = [x for x in node.all_input_nodes if not _is_index_constant(x)]
    return bool(operands) and all(map(is_static_float, (*results, *(x.meta.get("val") for x in operands))))


def _is_index_constant(node: fx.Node) -> bool:
    return (constant := get_constant(node)) is not None and constant.dtype in (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Access:
    """A matrix whose element (i, j) is element `rows[i] + columns[j]` of a flattened tensor."""

    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def from_offsets(cls, offsets: np.ndarray) -> "Access | None":
        """Return the access with this matrix of offsets, or None if it is not a sum of rows and columns."""
        access = cls(offsets[:, 0].copy(), offsets[0] - offsets[0, 0])
        return access if np.array_equal(access.compute_offsets(), offsets) else None

    def compute_offsets(self) -> np.ndarray:
        return self.rows[:, None] + self.columns

    def unravel(self, shape: Sequence[int]) -> "Coordinates | None":
        """Return the coordinates in a tensor of `shape`, or None if rows and columns share an axis."""
        edges = self.rows + self.columns[0], self.rows[0] + self.columns
        rows, columns = (np.array(np.unravel_index(offsets, shape)) for offsets in edges)
        row_axes, column_axes = (set(np.flatnonzero(np.ptp(x, axis=1)).tolist()) for x in (rows, columns))
        return None if row_axes & column_axes else Coordinates(rows, columns, row_axes, column_axes)


@dataclass(frozen=True, eq=False)
class Coordinates:
    rows: np.ndarray
    """(axes, rows): the coordinates of the first column."""
    columns: np.ndarray
    """(axes, columns): the coordinates of the first row."""
    row_axes: set[int]
    """The axes whose coordinate changes from row to row."""
    column_axes: set[int]


class AddressTracer:
    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = list(graph.nodes)
        self._indices = {node: index for index, node in enumerate(self._nodes)}
        self._addresses: dict[fx.Node, Any] = {}

    def trace_offsets(self, node: fx.Node, offsets: np.ndarray) -> tuple[fx.Node, np.ndarray] | None:
        """Return the node that computes the elements of `node` at `offsets`, and their offsets in it.

        Returns None if they come from several nodes.
        """
        addresses = self._get_addresses(node).reshape(-1).numpy()[offsets]
        first, last = addresses.min() >> OFFSET_BITS, addresses.max() >> OFFSET_BITS
        return (self._nodes[first], addresses - (first << OFFSET_BITS)) if first == last else None

    def clear_cache(self) -> None:
        """Free the address tensors, which are twice the size of the activations."""
        self._addresses.clear()

    def _get_addresses(self, node: fx.Node) -> Any:
        if node not in self._addresses:
            self._addresses[node] = self._compute_addresses(node)
        return self._addresses[node]

    def _compute_addresses(self, node: fx.Node) -> Any:
        if _is_index_constant(node):
            return get_constant(node)
        if not is_movement(node):
            first, shape = self._indices[node] << OFFSET_BITS, get_shape(node)
            return torch.arange(first, first + math.prod(shape)).reshape(shape)
        if get_op(node) in RESHAPE_OPS:
            return self._get_addresses(node.all_input_nodes[0]).reshape(get_shape(node))
        arguments, options = fx.map_arg((node.args, dict(node.kwargs)), self._get_addresses)
        assert callable(node.target)
        return node.target(*arguments, **options)
