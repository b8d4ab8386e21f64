"""Gathers and scatters with constant indices, such as a fixed scan order.

The converter writes them as GATHER_ND or a scatter, which GPU delegates reject. Running the op on element IDs
shows where each output element comes from, and so gives one GATHER, or a few slices, with the same result.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...recorder import Call, aten, handles
from ..graph import MAX_CONCATENATION_INPUTS
from ..views import View, create_view
from .base import ViewRecorder

# GATHER copies one innermost run at a time. Shorter runs are slower than transposing first.
MIN_GATHER_RUN = 8


class IndexingRecorder(ViewRecorder):
    @handles(aten.index.Tensor, aten._unsafe_index.Tensor, aten.index_select.default, aten.gather.default)
    def record_gather(self, call: Call, x: Tensor, *args: Any) -> View | None:
        args = args[:2]  # Without `sparse_grad`, which is keyword-only.
        return self._emit_selection(call, [x], lambda ids: getattr(aten, call.name)(ids, *args))

    @handles(aten.unfold.default, aten.diagonal.default)
    def record_strided_view(self, call: Call, x: Tensor, *args: Any) -> View | None:
        return self._emit_selection(call, [x], lambda ids: getattr(aten, call.name)(ids, *args))

    def record_slice(
        self, call: Call, x: Tensor, dim: int, start: int | None, end: int | None, step: int
    ) -> View | None:
        if step == 1:
            return super().record_slice(call, x, dim, start, end, step)
        return self.emit_gather(self.get_handle(x), dim % x.dim(), np.arange(x.shape[dim])[start:end:step])

    @handles(aten.slice_scatter.default, aten.select_scatter.default)
    def record_slice_scatter(self, call: Call, x: Tensor, source: Tensor, *args: Any) -> View | None:
        return self._emit_selection(call, [x, source], lambda *ids: getattr(aten, call.name)(*ids, *args))

    @handles(aten.scatter.src, aten.index_copy.default)
    def record_scatter(self, call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> View | None:
        return self._emit_selection(
            call, [x, source], lambda a, b: getattr(aten, call.name)(a, dim, index, b)
        )

    @handles(aten.index_put.default)
    def record_index_put(
        self, call: Call, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool
    ) -> View | None:
        if accumulate:
            return None
        return self._emit_selection(call, [x, values], lambda a, b: aten.index_put(a, indices, b))

    def _emit_selection(
        self, call: Call, sources: list[Tensor], select: Callable[..., Tensor]
    ) -> View | None:
        """Write an op whose every output element is a copy of an element of `sources`."""
        offsets = np.cumsum([0, *(x.numel() for x in sources)]).tolist()
        ids = [
            torch.arange(*ends).reshape(x.shape) for x, ends in zip(sources, pairwise(offsets), strict=True)
        ]
        selected = select(*ids).contiguous()
        used = [i for i, (a, b) in enumerate(pairwise(offsets)) if ((selected >= a) & (selected < b)).any()]

        # Find the fewest consecutive output axes outside which the op does nothing.
        rank, shape = len(call.shape), call.shape
        spans = [(start, end) for end in range(rank + 1) for start in range(end + 1)]
        for start, end in sorted(spans, key=lambda span: math.prod(shape[span[0] : span[1]])):
            outer, inner = math.prod(shape[:start]), math.prod(shape[end:])
            if any(sources[i].numel() % (outer * inner) for i in used):
                continue
            table = torch.cat([ids[i].reshape(outer, -1, inner) for i in used], 1)
            expected = selected.reshape(outer, -1, inner)
            indices = torch.searchsorted(table[0, :, 0].contiguous(), expected[0, :, 0].contiguous())
            if indices.max() < table.shape[1] and torch.equal(table[:, indices], expected):
                parts = []
                for i in used:
                    part_shape = (*shape[:start], sources[i].numel() // (outer * inner), *shape[end:])
                    parts.append(self.views.reshape(self.get_handle(sources[i]), part_shape))
                gathered = self.emit_gather(self.views.concatenate(parts, start), start, indices.numpy())
                return self.views.reshape(gathered, shape)
        return None

    def emit_gather(self, view: View, axis: int, indices: np.ndarray) -> View:
        """Select the non-negative `indices` along `axis`."""
        graph, views, shape = self.graph, self.views, list(view.shape)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        shape[axis] = len(indices)
        if view.shape[axis] == 1:
            return views.broadcast(view, shape)
        if len(runs) <= MAX_CONCATENATION_INPUTS:
            # XNNPACK has these ops, and no GATHER.
            begins = [[int(run[0]) * (index == axis) for index in range(len(shape))] for run in runs]
            shapes = [(*shape[:axis], len(run), *shape[axis + 1 :]) for run in runs]
            return views.concatenate([views.slice(view, *x) for x in zip(begins, shapes, strict=True)], axis)
        order = list(view.order)
        if math.prod(shape[other] for other in order[order.index(axis) + 1 :]) < MIN_GATHER_RUN:
            order.insert(0, order.pop(order.index(axis)))
        outer = math.prod(shape[other] for other in order[: order.index(axis)])
        # Axis 1 of 4, since the GPU delegate's kernel for axis 2 does not compile.
        tensor = graph.reshape(views.arrange(view, order), (outer, view.shape[axis], 1, -1))
        inputs = [tensor, graph.add_int32_constant(indices)]
        tensor = graph.emit_op("GATHER", inputs, (outer, len(indices), *graph.get_shape(tensor)[2:]), axis=1)
        return create_view(tensor, shape, order, view.is_layer_layout and tuple(order) == view.order)
