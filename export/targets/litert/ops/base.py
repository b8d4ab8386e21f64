"""The recorder's dispatch: an op's handler if it has one, and otherwise its decomposition."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...recorder import Call, OpRecorder, aten, convert_padding, handles
from ..decompositions import RECORDER_DECOMPOSITIONS
from ..graph import Graph
from ..views import View, ViewBuilder, create_view, get_frame

# These read only the shape of their first argument.
SHAPE_ONLY_OPS = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
}

get_default_decompositions = cache(torch.export.default_decompositions)


class ViewRecorder(OpRecorder[View]):
    """Use it under `torch.inference_mode`, where composite ops such as `linear` arrive undecomposed."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.views = graph, ViewBuilder(graph)
        super().__init__(self.views)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            # Code that creates a tensor on its input's device creates a constant.
            kwargs = kwargs | {"device": None}
        if func.overloadpacket in SHAPE_ONLY_OPS:
            return func(torch.zeros(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def record_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], example_output: Any) -> Any:
        if isinstance(example_output, Tensor) and not example_output.numel():
            return torch.empty(example_output.shape, dtype=example_output.dtype)
        try:
            return super().record_op(op, args, kwargs, example_output)
        except NotImplementedError:
            defaults = get_default_decompositions()
            decompose = RECORDER_DECOMPOSITIONS.get(op) or (defaults[op] if op in defaults else op.decompose)
            with self:
                result = decompose(*args, **kwargs)
            if result is NotImplemented:
                raise
            return result

    @handles(aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
    def record_composite_reshape(self, call: Call, x: Tensor, *_: Any) -> View:
        return self.views.reshape(self.get_handle(x), call.shape)

    @handles(aten.expand.default)
    def record_expand(self, call: Call, x: Tensor, *_: Any) -> View:
        return self.views.broadcast(self.get_handle(x), call.shape)

    @handles(aten.copy.default)
    def record_copy(self, call: Call, destination: Tensor, source: Tensor, non_blocking: bool) -> View:
        return self.record_expand(call, source)

    @handles(aten.select.int)
    def record_select(self, call: Call, x: Tensor, dim: int, index: int) -> View:
        begin, shape = [0] * x.dim(), list(x.shape)
        begin[dim], shape[dim] = index % x.shape[dim], 1
        return self.views.reshape(self.views.slice(self.get_handle(x), begin, shape), call.shape)

    def record_split(self, call: Call, x: Tensor, sizes: Any, dim: int) -> Sequence[Any] | None:
        if self.views.prefers_row_major:
            x = self.create_meta_tensor(self.views.change_layout(self.get_handle(x), range(x.dim())), x.shape)
        return super().record_split(call, x, sizes, dim)

    @handles(aten.constant_pad_nd.default)
    def record_pad(self, call: Call, x: Tensor, pad: Sequence[int], value: float) -> View:
        amounts = convert_padding(pad, x.dim())
        cropped = np.maximum(-amounts, 0)
        view = self.views.slice(
            self.get_handle(x), cropped[:, 0].tolist(), (x.shape - cropped.sum(1)).tolist()
        )
        frame = get_frame(view, call.shape)
        frame_amounts = [(0, 0) if axis is None else np.maximum(amounts[axis], 0) for axis in frame]
        tensor = self.emit_pad(self.views.arrange(view, frame), np.array(frame_amounts), value)
        return create_view(tensor, call.shape, frame, view.is_layer_layout)

    def emit_pad(self, tensor: int, amounts: np.ndarray, value: float = 0) -> int:
        """Pad a graph tensor with `value`, by `amounts` of shape (rank, 2)."""
        graph = self.graph
        if not amounts.any():
            return tensor
        inputs = [tensor, graph.add_int32_constant(amounts)]
        inputs += [graph.add_constant(np.array(value, np.float32))] if value else []
        return graph.emit_op(
            "PADV2" if value else "PAD", inputs, (amounts.sum(1) + graph.get_shape(tensor)).tolist()
        )
