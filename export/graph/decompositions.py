"""Decompositions of ops that runtimes reject, run slowly or compute inaccurately. A target may add more."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .stable_ops import STABLE_DECOMPOSITIONS

aten = torch.ops.aten

DecompositionTable = dict[Any, Callable[..., Any]]
"""The function that replaces each op. An op of a package that may not be imported is keyed by its name."""


def adaptive_max_pool(x: Tensor, size: Sequence[int]) -> tuple[Tensor, ...]:
    """Return only the values, since coremltools and litert-torch fail on this op's pair of results."""
    (height, width), (rows, columns) = x.shape[-2:], size
    if height % rows or width % columns:
        return aten.adaptive_max_pool2d(x, size)
    window = [height // rows, width // columns]
    return (x.amax((-2, -1), keepdim=True) if rows == columns == 1 else aten.max_pool2d(x, window, window),)


def einsum_as_matmul(equation: str, operands: Sequence[Tensor], path: Any = None) -> Tensor:
    """Compute a two-operand einsum as one matmul of rank 3, where converters use rank 5 or Einsum."""
    terms, arrow, output_axes = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation or len(operands) != 2:
        return torch.einsum(equation, *operands)
    (x, y), (x_axes, y_axes) = operands, terms.split(",")
    if x_axes and y_axes and output_axes and output_axes[-1] not in y_axes:
        x, y, x_axes, y_axes = y, x, y_axes, x_axes  # Saves transposing the result.
    size = dict(zip(x_axes + y_axes, (*x.shape, *y.shape), strict=True))
    shared = [axis for axis in output_axes if axis in x_axes and axis in y_axes]
    rows = [axis for axis in output_axes if axis not in y_axes]
    columns = [axis for axis in output_axes if axis not in x_axes]
    summed = [axis for axis in x_axes if axis in y_axes and axis not in output_axes]
    is_matmul = len(shared + rows + summed) == len(x_axes) and len(shared + summed + columns) == len(y_axes)
    if not is_matmul or not summed or x.shape != tuple(size[axis] for axis in x_axes):
        return torch.einsum(equation, *operands)

    def reshape_to_matrices(z: Tensor, axes: str, *groups: list[str]) -> Tensor:
        order = [axes.index(axis) for group in groups for axis in group]
        return _permute_axes(z, order).reshape([math.prod(size[axis] for axis in group) for group in groups])

    product = reshape_to_matrices(x, x_axes, shared, rows, summed) @ reshape_to_matrices(
        y, y_axes, shared, summed, columns
    )
    axes = shared + rows + columns
    return _permute_axes(
        product.reshape([size[axis] for axis in axes]), [axes.index(axis) for axis in output_axes]
    )


def _permute_axes(x: Tensor, order: list[int]) -> Tensor:
    """Permute by reshaping if only axes of size 1 move, since runtimes copy for every transpose."""
    moved = [axis for axis in order if not statically_known_true(x.shape[axis] == 1)]
    return x.reshape([x.shape[axis] for axis in order]) if moved == sorted(moved) else x.permute(order)


def deform_conv_by_sampling(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, groups: int, offset_groups: int, use_mask: bool,
) -> Tensor:  # fmt: skip
    """Sample each kernel tap with `grid_sample`, then convolve 1x1. ONNX opset 18 has no DeformConv."""
    (batch, _, height, width), (rows, columns) = x.shape, offset.shape[2:]
    kernel_h, kernel_w = weight.shape[2:]
    taps = kernel_h * kernel_w
    tap_y, tap_x = (torch.tensor(index).float()[:, None, None] for index in divmod(np.arange(taps), kernel_w))
    offset_y, offset_x = offset.reshape(-1, taps, 2, rows * columns).unbind(2)
    y_pixels = torch.arange(rows)[:, None] * stride_h + (tap_y * dilation_h - pad_h)
    x_pixels = torch.arange(columns) * stride_w + (tap_x * dilation_w - pad_w)
    grid = [
        ((shift.reshape(-1, taps, rows, columns) + pixels) * 2 + 1).flatten(1, 2) / size - 1
        for shift, pixels, size in ((offset_x, x_pixels, width), (offset_y, y_pixels, height))
    ]
    planes = x.reshape(batch * offset_groups, -1, height, width)
    samples = F.grid_sample(planes, torch.stack(grid, 3), align_corners=False)
    if use_mask:
        samples = samples * mask.reshape(-1, 1, taps * rows, columns)
    kernel = weight.flatten(1)[:, :, None, None]
    return F.conv2d(samples.reshape(batch, -1, rows, columns), kernel, bias, groups=groups)


def sort_stably(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Converters know only the plain overload. ONNX's TopK, which it becomes, keeps ties in order."""
    return aten.sort.default(x, dim, descending)


def nms_with_float32_threshold(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision compares an IoU with a float64 threshold, so a runtime's float32 one must round down."""
    threshold = np.float32(iou_threshold)
    threshold = np.nextafter(threshold, np.float32(0)) if float(threshold) > iou_threshold else threshold
    return torch.ops.torchvision.nms.default(boxes, scores, float(threshold))


COMMON_DECOMPOSITIONS: DecompositionTable = {
    aten.einsum.default: einsum_as_matmul,
    aten.sort.stable: sort_stably,
    "torchvision.deform_conv2d.default": deform_conv_by_sampling,
    "torchvision.nms.default": nms_with_float32_threshold,
    **STABLE_DECOMPOSITIONS,
}
