"""Track each tensor's memory layout apart from its logical shape, and transpose only where an op needs it.

PyTorch code is channels-first, LiteRT's layers are channels-last, and Mamba code transposes between most
steps. A `View` absorbs those transposes. Most ops then run in whichever layout their input has.

A *frame* lists the logical axis that each axis of a graph tensor holds, or None for an extra axis of size 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

import numpy as np

from ..recorder import Shape
from .graph import Graph

Frame = Sequence[int | None]

# GPU delegates take at most this rank, and handle lower ranks inconsistently.
GPU_RANK = 4


@dataclass(frozen=True)
class View:
    tensor: int
    """The graph tensor with the values. Its own shape is arbitrary."""
    shape: Shape
    order: tuple[int, ...]
    """The axes of `shape` that are longer than 1, from outermost to innermost in `tensor`."""
    is_layer_layout: bool = False
    """Whether a convolution or linear layer produced this layout. The next layer probably needs it too."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def has_layout(self, frame: Frame) -> bool:
        return self.order == _get_order(self.shape, frame)


def create_view(tensor: int, shape: Sequence[int], frame: Frame, is_layer_layout: bool = False) -> View:
    """Return the view of logical `shape` over a `tensor` whose axes are `frame`."""
    return View(tensor, tuple(shape), _get_order(shape, frame), is_layer_layout)


def _get_order(shape: Sequence[int], frame: Frame) -> tuple[int, ...]:
    return tuple(axis for axis in frame if axis is not None and shape[axis] > 1)


def pad_frame(axes: Frame) -> Frame:
    return (*[None] * (GPU_RANK - len(axes)), *axes)


def get_frame(view: View, shape: Sequence[int]) -> Frame:
    """Return a frame in the layout of `view` for an op whose output has `shape`, of the same rank."""
    order = list(view.order)
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and axis not in order:
            # A new axis goes just outside its logical successor, with which a later reshape may merge it.
            successor = min((other for other in order if other > axis), default=None)
            order.insert(len(order) if successor is None else order.index(successor), axis)
    is_row_major = order == sorted(order) and len(shape) <= GPU_RANK
    return pad_frame(range(len(shape)) if is_row_major else order)


def get_frame_shape(shape: Sequence[int], frame: Frame) -> list[int]:
    return [1 if axis is None else shape[axis] for axis in frame]


class ViewBuilder:
    """The recorder's `GraphBuilder`, on views."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.prefers_row_major = False
        """Set within a scan lowering, whose layouts were chosen for the cache and must be kept."""
        self._tensor_cache: dict[object, int] = {}

    def arrange(self, view: View, frame: Frame) -> int:
        """Return a graph tensor with the values of `view`, whose axes are `frame`."""
        graph, tensor, order = self.graph, view.tensor, _get_order(view.shape, frame)
        if order != view.order:
            stored_frame = pad_frame(view.order)
            stored_shape = get_frame_shape(view.shape, stored_frame)
            added_rank = len(stored_frame) - len(order)
            permutation = [*range(added_rank), *map(stored_frame.index, order)]
            if (key := (tensor, *stored_shape, None, *permutation)) not in self._tensor_cache:
                self._tensor_cache[key] = graph.transpose(graph.reshape(tensor, stored_shape), permutation)
            tensor = self._tensor_cache[key]
        shape = get_frame_shape(view.shape, frame)
        if (key := (tensor, *shape)) not in self._tensor_cache:
            self._tensor_cache[key] = graph.reshape(tensor, shape)
        return self._tensor_cache[key]

    def change_layout(self, view: View, frame: Frame) -> View:
        if view.has_layout(frame):
            return view
        return create_view(self.arrange(view, pad_frame(_get_order(view.shape, frame))), view.shape, frame)

    def choose_frame(self, views: Sequence[View], shape: Sequence[int]) -> tuple[Frame, bool]:
        """Return the frame that transposes the least of `views`, and whether a layer produced it."""
        computed = [view for view in views if not self.graph.is_constant(view.tensor)] or views
        reference = max(computed, key=lambda view: (view.size, view.is_layer_layout))
        frame = get_frame(reference, shape)
        if self.prefers_row_major and any(
            view.shape != tuple(shape) or not view.has_layout(frame) for view in computed
        ):
            return get_frame(create_view(reference.tensor, shape, range(len(shape))), shape), False
        return frame, reference.is_layer_layout

    def add_constant(self, value: np.ndarray) -> View:
        return create_view(self.graph.add_constant(value), value.shape, range(value.ndim))

    def transpose(self, view: View, permutation: Sequence[int]) -> View:
        shape = tuple(view.shape[axis] for axis in permutation)
        return replace(view, shape=shape, order=tuple(map(list(permutation).index, view.order)))

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """Copies only if axes that the reshape merges are not adjacent in memory."""
        boundaries = sorted({*accumulate(view.shape, mul)} & {*accumulate(shape, mul)} - {1})
        groups = zip(_group_axes(view.shape, boundaries), _group_axes(shape, boundaries), strict=True)
        groups = sorted(groups, key=lambda group: max(map(view.order.index, group[0])))
        old_order = [axis for old_axes, _ in groups for axis in old_axes]
        if self.prefers_row_major and not view.has_layout(old_order):
            old_order, groups = sorted(old_order), sorted(groups)
        tensor = self.change_layout(view, old_order).tensor
        return create_view(tensor, shape, [axis for _, axes in groups for axis in axes], view.is_layer_layout)

    def slice(self, view: View, begin: Sequence[int], shape: Sequence[int]) -> View:
        if view.shape == tuple(shape):
            return view
        frame = get_frame(view, view.shape)
        frame_begin = [0 if axis is None else begin[axis] for axis in frame]
        tensor = self.graph.slice(self.arrange(view, frame), frame_begin, get_frame_shape(shape, frame))
        return create_view(tensor, shape, frame, view.is_layer_layout)

    def concatenate(self, parts: Sequence[View], axis: int) -> View:
        if len(parts := [part for part in parts if part.size]) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        frame, is_layer_layout = self.choose_frame(parts, shape)
        tensor = self.graph.concatenate([self.arrange(part, frame) for part in parts], frame.index(axis))
        return create_view(tensor, shape, frame, is_layer_layout)

    def broadcast(self, view: View, shape: Sequence[int]) -> View:
        if (view := self.raise_rank(view, len(shape))).shape == tuple(shape):
            return view
        frame = get_frame(view, shape)
        tensor, frame_shape = self.arrange(view, frame), get_frame_shape(shape, frame)
        if (value := self.graph.get_value(tensor)) is None:
            tensor = self.graph.emit_data_movement("BROADCAST_TO", tensor, [frame_shape], frame_shape)
        else:
            tensor = self.graph.add_constant(np.broadcast_to(value, frame_shape))
        return create_view(tensor, shape, frame, view.is_layer_layout)

    def raise_rank(self, view: View, rank: int) -> View:
        """Prepend axes of size 1, as broadcasting does."""
        if not (added := rank - len(view.shape)):
            return view
        return replace(view, shape=(1,) * added + view.shape, order=tuple(x + added for x in view.order))


def _group_axes(shape: Sequence[int], boundaries: Sequence[int]) -> list[list[int]]:
    """Group the axes longer than 1. A group ends where the running product of sizes is in `boundaries`."""
    groups: list[list[int]] = [[] for _ in boundaries]
    index = 0
    for axis, product in enumerate(accumulate(shape, mul)):
        if shape[axis] > 1:
            groups[index].append(axis)
            index += product == boundaries[index]
    return groups
