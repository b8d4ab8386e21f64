"""Matrix products, and the flips and resizes that are written as products with a constant matrix."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...recorder import Call, aten, handles
from ..graph import CONSTANT_MATRIX_MARK
from ..views import GPU_RANK, View, create_view, get_frame_shape, pad_frame
from .base import ViewRecorder

MAX_FLIP_MATRIX_SIZE = 32


class MatmulRecorder(ViewRecorder):
    def emit_linear(self, view: View, axis: int, weights: np.ndarray, bias: np.ndarray | None = None) -> View:
        """Multiply `view` along `axis` by constant `weights` of shape (batch..., outputs, inputs).

        The batch axes of `weights` broadcast against the leading axes of `view`.
        """
        graph, (*batch_shape, output_count, input_count) = self.graph, weights.shape
        first_batch_axis = len(view.shape) - weights.ndim
        group_axes = [first_batch_axis + index for index, size in enumerate(batch_shape) if size > 1]
        frame = pad_frame([*(x for x in view.order if x != axis and x not in group_axes), *group_axes, axis])
        shape = [output_count if index == axis else size for index, size in enumerate(view.shape)]
        tensor = self.views.arrange(view, frame)
        if group_axes:
            # GPU delegates reject BATCH_MATMUL with several constant matrices, but not a grouped CONV_2D.
            rows = graph.reshape(tensor, (1, 1, -1, math.prod(batch_shape) * input_count))
            tensor = graph.emit_pointwise_conv(rows, weights.reshape(-1, 1, 1, input_count))
        else:
            tensor = graph.reshape(tensor, (1, 1, -1, input_count)) if len(frame) > GPU_RANK else tensor
            bias = np.zeros(output_count, np.float32) if bias is None else bias
            inputs = [tensor, *map(graph.add_constant, (weights.reshape(output_count, input_count), bias))]
            output_shape = (*graph.get_shape(tensor)[:-1], output_count)
            tensor = graph.emit_op("FULLY_CONNECTED", inputs, output_shape, version=5, keepNumDims=True)
        return create_view(tensor, shape, frame, is_layer_layout=True)

    @handles(aten.linear.default)
    def record_linear(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> View | None:
        if weight.is_meta or weight.dim() != 2:
            return None
        if bias is not None and (bias.is_meta or bias.shape != weight.shape[:1]):
            return None
        return self.emit_linear(
            self.get_handle(x), x.dim() - 1, weight.numpy(), None if bias is None else bias.numpy()
        )

    @handles(aten.matmul.default, aten.mm.default, aten.bmm.default)
    def record_matmul(self, call: Call, left: Tensor, right: Tensor) -> View | None:
        if min(left.dim(), right.dim()) < 2:
            return None
        rank, batch_shape = len(call.shape), call.shape[:-2]

        def broadcast_batch(x: Tensor) -> View:
            return self.views.broadcast(self.get_handle(x), (*batch_shape, *x.shape[-2:]))

        # GPU delegates reject a constant left operand, so both cases become a layer.
        if not right.is_meta:
            return self.emit_linear(broadcast_batch(left), rank - 1, _remove_batch_repeats(right.mT))
        if not left.is_meta:
            return self.emit_linear(broadcast_batch(right), rank - 2, _remove_batch_repeats(left))

        # The GPU delegate ignores adjX and adjY. Compute x @ y, or (y' @ x')' if that transposes less.
        operands = [broadcast_batch(left), broadcast_batch(right)]
        batch_axes = [axis for axis in max(operands, key=lambda x: x.size).order if axis < rank - 2]
        frames = [pad_frame([*batch_axes, rank - 2, rank - 1]), pad_frame([*batch_axes, rank - 1, rank - 2])]
        costs = [sum(view.size for view in operands if not view.has_layout(frame)) for frame in frames]
        is_transposed = costs[1] < costs[0] and not self.views.prefers_row_major
        frame, operands = (frames[1], operands[::-1]) if is_transposed else (frames[0], operands)
        inputs = [self.views.arrange(view, frame) for view in operands]
        tensor = self.graph.emit_op("BATCH_MATMUL", inputs, get_frame_shape(call.shape, frame), adjX=False)
        return create_view(tensor, call.shape, frame)

    @contextmanager
    def use_constant_matrix_scope(self) -> Iterator[None]:
        scope = self.graph.scope
        self.graph.scope = scope if "/" in scope else f"{scope}/{CONSTANT_MATRIX_MARK}"
        try:
            yield
        finally:
            self.graph.scope = scope

    @handles(aten.flip.default)
    def record_flip(self, call: Call, x: Tensor, dims: Sequence[int]) -> View:
        """The GPU delegate has no REVERSE_V2, and XNNPACK leaves it to a reference kernel."""
        view = self.get_handle(x)
        with self.use_constant_matrix_scope():
            for dim in dims:
                view = self._reverse_axis(view, dim % x.dim()) if view.size > 1 else view
        return view

    def _reverse_axis(self, view: View, axis: int) -> View:
        """Reverse each digit of the index in turn, by a product with a small exchange matrix."""
        views, shape, length = self.views, view.shape, view.shape[axis]
        if length == 1:
            return view
        radix = max(size for size in range(1, MAX_FLIP_MATRIX_SIZE + 1) if length % size == 0)
        if radix == 1:
            begin = [length - 1 if index == axis else 0 for index in range(len(shape))]
            last = views.slice(view, begin, (*shape[:axis], 1, *shape[axis + 1 :]))
            others = views.slice(view, [0] * len(shape), (*shape[:axis], length - 1, *shape[axis + 1 :]))
            return views.concatenate([last, self._reverse_axis(others, axis)], axis)
        digits = views.reshape(view, (*shape[:axis], length // radix, radix, *shape[axis + 1 :]))
        result = self.emit_linear(digits, axis + 1, np.eye(radix, dtype=np.float32)[::-1])
        result = views.change_layout(self._reverse_axis(result, axis), digits.order)
        return views.reshape(View(result.tensor, result.shape, result.order, view.is_layer_layout), shape)

    @handles(aten.upsample_bicubic2d.vec, aten._upsample_bicubic2d_aa.vec, aten._upsample_bilinear2d_aa.vec)
    def record_separable_resize(
        self, call: Call, x: Tensor, size: Any, align_corners: bool, scales: Sequence[float] | None
    ) -> View:
        """LiteRT has no such op, and the converter's GATHER_ND runs on no GPU."""
        resize = getattr(aten, call.name).vec

        def resize_rows(identity: Tensor, axis: int) -> Tensor:
            row_size = size and [size[axis], identity.shape[-1]]
            return resize(identity, row_size, align_corners, scales and [scales[axis], 1.0])

        return self.emit_separable_filter(x, resize_rows)

    def emit_separable_filter(self, x: Tensor, filter_rows: Any) -> View:
        """Apply a linear op that treats height and width independently, as one matrix product for each.

        `filter_rows(identity, axis)` applies the filter for `axis` (0 or 1) to an NCHW tensor's rows.
        """
        view = original = self.get_handle(x)
        with self.use_constant_matrix_scope():
            for axis, size in enumerate(x.shape[-2:]):
                matrix = filter_rows(torch.eye(size)[None, None], axis)[0, 0]
                if not torch.equal(matrix, torch.eye(size)):
                    view = self.emit_linear(view, x.dim() - 2 + axis, matrix.numpy())
        return View(view.tensor, view.shape, view.order, view is original and original.is_layer_layout)


def _remove_batch_repeats(weights: Tensor) -> np.ndarray:
    """Return `weights` with size 1 along each batch axis over which they were expanded."""
    for axis in range(weights.dim() - 2):
        weights = weights if weights.stride(axis) else weights.narrow(axis, 0, 1)
    return weights.numpy()
