"""Convolutions, pooling and resizing, which LiteRT computes in NHWC."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ...recorder import Call, aten, handles
from ..flatbuffer import schema
from ..views import Frame, View, create_view, get_frame_shape
from .matmuls import MatmulRecorder

# By the PyTorch tensor's rank. A sequence is an image of height 1.
NHWC_FRAMES: dict[int, Frame] = {3: (0, None, 2, 1), 4: (0, 2, 3, 1)}
NHWC = NHWC_FRAMES[4]


class SpatialRecorder(MatmulRecorder):
    def emit_nhwc_op(self, op_type: str, inputs: Sequence[int], call: Call, **options: Any) -> View:
        frame = NHWC_FRAMES[len(call.shape)]
        tensor = self.graph.emit_op(op_type, inputs, get_frame_shape(call.shape, frame), **options)
        return create_view(tensor, call.shape, frame, is_layer_layout=True)

    def pad_windows(
        self, x: Tensor, call: Call, window: Any, stride: Any, padding: Any, value: float | None = 0
    ) -> tuple[int, dict[str, int]]:
        """Return `x` in NHWC, padded unless the op's SAME mode does that, and the op's window options.

        `window`, `stride` and `padding` have a height and a width. `value` None always pads, with zeros.
        """
        frame = NHWC_FRAMES[x.dim()]
        tensor = self.views.arrange(self.get_handle(x), frame)
        input_size, output_size = (np.array(get_frame_shape(y, frame)[1:3]) for y in (x.shape, call.shape))
        total_padding = np.maximum((output_size - 1) * stride + window - input_size, 0)
        is_same = (output_size == -(-input_size // stride)).all() and (total_padding // 2 == padding).all()
        options = {"strideH": int(stride[0]), "strideW": int(stride[1]), "padding": schema.Padding.VALID}
        if is_same and total_padding.any() and value is not None:
            return tensor, options | {"padding": schema.Padding.SAME}
        amounts = np.stack([padding, np.maximum(total_padding - padding, 0)], 1)
        return self.emit_pad(tensor, np.pad(amounts, ((1, 1), (0, 0))), value or 0), options

    @handles(aten.convolution.default)
    def record_convolution(
        self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any,
        dilation: Any, transposed: bool, output_padding: Any, groups: int,
    ) -> View | None:  # fmt: skip
        if x.dim() not in NHWC_FRAMES or weight.is_meta or (bias is not None and bias.is_meta):
            return None
        graph, spatial_rank = self.graph, x.dim() - 2
        stride, dilation = (_expand_pair(values, spatial_rank, 1) for values in (stride, dilation))
        padding = _expand_pair(padding, spatial_rank, 0)
        kernel = (weight if spatial_rank == 2 else weight[:, :, None]).numpy()
        biases = graph.add_constant(np.zeros(call.shape[1], np.float32) if bias is None else bias.numpy())
        if transposed:
            is_supported = groups == 1 and (dilation == 1).all()
            return self._emit_transposed(call, x, kernel, biases, stride, padding) if is_supported else None

        tensor, options = self.pad_windows(
            x, call, (np.array(kernel.shape[2:]) - 1) * dilation + 1, stride, padding
        )
        options |= {"dilationHFactor": int(dilation[0]), "dilationWFactor": int(dilation[1])}
        if groups == x.shape[1] > 1:
            inputs = [tensor, graph.add_constant(kernel.transpose(1, 2, 3, 0)), biases]
            options |= {"depthMultiplier": len(kernel) // groups, "version": 2 if dilation.max() > 1 else 1}
            return self.emit_nhwc_op("DEPTHWISE_CONV_2D", inputs, call, **options)
        inputs = [tensor, graph.add_constant(kernel.transpose(0, 2, 3, 1)), biases]
        return self.emit_nhwc_op("CONV_2D", inputs, call, version=6 if groups > 1 else 1, **options)

    def _emit_transposed(
        self, call: Call, x: Tensor, kernel: np.ndarray, biases: int, stride: np.ndarray, padding: np.ndarray
    ) -> View | None:
        """Compute the whole output, and crop the padding from it."""
        graph, frame = self.graph, NHWC_FRAMES[x.dim()]
        (batch, *input_size, _), shape = (get_frame_shape(y, frame) for y in (x.shape, call.shape))
        full_size = (np.array(input_size) - 1) * stride + kernel.shape[2:]
        if (padding + shape[1:3] > full_size).any():
            return None
        full_shape = [batch, *full_size.tolist(), shape[3]]
        inputs = [graph.add_int32_constant(full_shape), graph.add_constant(kernel.transpose(1, 2, 3, 0))]
        inputs += [self.views.arrange(self.get_handle(x), frame), biases]
        options = {"strideH": int(stride[0]), "strideW": int(stride[1]), "padding": schema.Padding.VALID}
        tensor = graph.emit_op("TRANSPOSE_CONV", inputs, full_shape, version=3, **options)
        return create_view(graph.slice(tensor, [0, *padding.tolist(), 0], shape), call.shape, frame, True)

    @handles(aten.max_pool2d.default)
    def record_max_pool(
        self,
        call: Call,
        x: Tensor,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: bool,
    ) -> View | None:
        if np.max(dilation) > 1:
            return None
        return self._emit_pool("MAX_POOL_2D", call, x, kernel_size, stride, padding, float("-inf"))

    @handles(aten.avg_pool2d.default)
    def record_average_pool(
        self, call: Call, x: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool,
        count_include_pad: bool, divisor_override: int | None,
    ) -> View | None:  # fmt: skip
        if divisor_override:
            return None
        if not ceil_mode and (count_include_pad or not np.any(padding)):
            return self._emit_pool("AVERAGE_POOL_2D", call, x, kernel_size, stride, padding, None)
        windows = [_expand_pair(values, 2, 0) for values in (kernel_size, stride or kernel_size, padding)]
        if call.shape == x.shape and (windows[1] == 1).all() and not count_include_pad:
            # SAME padding is left out of the count, as here.
            return self._emit_pool("AVERAGE_POOL_2D", call, x, kernel_size, stride, padding, 0)

        def pool_rows(identity: Tensor, axis: int) -> Tensor:
            size, step, pad = (int(values[axis]) for values in windows)
            return F.avg_pool2d(identity, (size, 1), (step, 1), (pad, 0), ceil_mode, count_include_pad)

        return self.emit_separable_filter(x, pool_rows)

    @handles(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
    def record_adaptive_average_pool(self, call: Call, x: Tensor, size: Sequence[int]) -> View | None:
        if tuple(size) == (1, 1):
            with self:
                mean = x.mean((-2, -1), keepdim=True)
            return self.get_handle(mean)
        window, remainder = np.divmod(x.shape[-2:], size)
        if x.dim() == 4 and not remainder.any():
            return self._emit_pool("AVERAGE_POOL_2D", call, x, window.tolist(), None, 0, None)
        return self.emit_separable_filter(x, lambda eye, axis: F.adaptive_avg_pool2d(eye, (size[axis], None)))

    def _emit_pool(
        self, op_type: str, call: Call, x: Tensor, kernel_size: Any, stride: Any, padding: Any, value: Any
    ) -> View | None:
        if x.dim() != 4:
            return None
        window, stride, padding = (
            _expand_pair(y, 2, 0) for y in (kernel_size, stride or kernel_size, padding)
        )
        tensor, options = self.pad_windows(x, call, window, stride, padding, value)
        options |= {"filterHeight": int(window[0]), "filterWidth": int(window[1])}
        return self.emit_nhwc_op(op_type, [tensor], call, **options)

    @handles(aten.upsample_bilinear2d.vec)
    def record_bilinear_resize(
        self, call: Call, x: Tensor, size: Any, align_corners: bool, scales: Sequence[float] | None
    ) -> View:
        if call.shape == x.shape and not scales:
            return self.get_handle(x)
        if scales and (np.multiply(scales, x.shape[2:]) != call.shape[2:]).any():
            # PyTorch then samples by the given scale, and LiteRT by the ratio of the sizes.
            return self.record_separable_resize(call, x, size, align_corners, scales)
        options = {"alignCorners": align_corners, "halfPixelCenters": not align_corners}
        return self._emit_resize("RESIZE_BILINEAR", call, x, version=3, **options)

    @handles(aten.upsample_nearest2d.vec)
    def record_nearest_resize(self, call: Call, x: Tensor, size: Any, scales: Any) -> View | None:
        ratios = np.divide(call.shape[2:], x.shape[2:])
        if (np.log2(ratios) % 1).any() or (scales and (ratios != scales).any()):
            return None  # Its decomposition gathers exactly the pixels that PyTorch's rounding picks.
        return self._emit_resize("RESIZE_NEAREST_NEIGHBOR", call, x, alignCorners=False)

    def _emit_resize(self, op_type: str, call: Call, x: Tensor, **options: Any) -> View:
        inputs = [self.views.arrange(self.get_handle(x), NHWC), self.graph.add_int32_constant(call.shape[2:])]
        return self.emit_nhwc_op(op_type, inputs, call, **options)


def _expand_pair(values: Any, spatial_rank: int, height_default: int) -> np.ndarray:
    """Return a layer's option for the height and the width. A 1-D layer gets `height_default`."""
    return np.concatenate(
        [[height_default] * (2 - spatial_rank), np.broadcast_to(values, spatial_rank)]
    ).astype(int)
