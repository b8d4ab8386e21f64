"""Expressions over matrices of (batch * tokens, channels).

Equal expressions compare equal, so that work which several scan directions share is emitted once. Build them
with the functions below, which simplify.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import fx


class Constant:
    """An array that is hashed and compared by value."""

    def __init__(self, array: Any) -> None:
        self.array = np.ascontiguousarray(array)
        self._key = self.array.shape, self.array.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


@dataclass(frozen=True)
class Expression:
    height: int
    width: int
    operands: tuple["Expression", ...]
    origin: fx.Node = field(compare=False)
    """The node whose module name the emitted nodes take."""


@dataclass(frozen=True)
class Source(Expression):
    """A node of the original graph. The axes that are neither rows nor columns are fixed by `selections`."""

    node: fx.Node
    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    selections: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Take(Expression):
    axis: int
    indices: Constant


@dataclass(frozen=True)
class Concatenation(Expression):
    """Along the columns."""


@dataclass(frozen=True)
class Sum(Expression):
    pass


@dataclass(frozen=True)
class Linear(Expression):
    weight: Constant
    """(output channels, input channels)."""
    bias: Constant


@dataclass(frozen=True)
class Elementwise(Expression):
    op: Any
    arguments: tuple[Any, ...]
    """None for each operand in turn, a Constant with a value for each column, or a Python scalar."""


@dataclass(frozen=True)
class DepthwiseConvolution(Expression):
    """Along the tokens, whose count it keeps."""

    batch: int
    weight: Constant
    """(channels, taps)."""
    bias: Constant
    left_padding: int


@dataclass(frozen=True)
class ScanOutput(Expression):
    """The fused scan's y, with the groups side by side or summed."""

    scan: fx.Node
    group_count: int
    can_sum: bool
    sums_groups: bool = False


def take(x: Expression, axis: int, indices: np.ndarray) -> Expression:
    shape = [x.height, x.width]
    if np.array_equal(indices, np.arange(shape[axis])):
        return x
    if isinstance(x, Take) and x.axis == axis:
        return take(x.operands[0], axis, x.indices.array[indices])
    shape[axis] = len(indices)
    return Take(shape[0], shape[1], (x,), x.origin, axis, Constant(indices))


def concatenate(parts: Sequence[Expression]) -> Expression:
    merged = [parts[0]]
    for part in parts[1:]:
        merged[-1:] = _merge_neighbors(merged[-1], part)
    if len(merged) == 1:
        return merged[0]
    return Concatenation(parts[0].height, sum(x.width for x in merged), tuple(merged), parts[0].origin)


def _merge_neighbors(left: Expression, right: Expression) -> list[Expression]:
    if left.operands != right.operands:
        return [left, right]
    if isinstance(left, Linear) and isinstance(right, Linear):
        weight = Constant(np.concatenate([left.weight.array, right.weight.array]))
        bias = Constant(np.concatenate([left.bias.array, right.bias.array]))
        return [replace(left, width=left.width + right.width, weight=weight, bias=bias)]
    if isinstance(left, Take) and isinstance(right, Take) and left.axis == right.axis == 1:
        return [take(left.operands[0], 1, np.concatenate([left.indices.array, right.indices.array]))]
    return [left, right]


def add(terms: Sequence[Expression], origin: fx.Node) -> Expression:
    """The sum of `terms`. Those that are all the groups of one scan are summed by the kernel."""
    flat = [x for term in terms for x in (term.operands if isinstance(term, Sum) else [term])]
    for output in dict.fromkeys(x.operands[0] for x in flat if isinstance(x, Take)):
        if isinstance(output, ScanOutput) and output.can_sum and not output.sums_groups:
            columns = np.arange(output.width).reshape(output.group_count, -1)
            groups = [take(output, 1, indices) for indices in columns]
            if all(flat.count(group) == 1 for group in groups):
                flat = [x for x in flat if x not in groups]
                flat.append(replace(output, width=columns.shape[1], sums_groups=True))
    return flat[0] if len(flat) == 1 else Sum(flat[0].height, flat[0].width, tuple(flat), origin)


def find_row_selection(x: Expression) -> np.ndarray | None:
    """The indices of the first reordering of rows along the chain of first operands, if there is one."""
    if isinstance(x, Take) and x.axis == 0:
        return x.indices.array
    return find_row_selection(x.operands[0]) if x.operands else None
