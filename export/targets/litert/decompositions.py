"""Decompositions of the ATen ops that LiteRT lacks, or that convert to ops that GPU delegates reject."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.decompositions import COMMON_DECOMPOSITIONS, DecompositionTable, adaptive_max_pool, aten

# Sampling by matrix products costs one multiply-add for each input pixel. Past this, gathering is faster.
MAX_GRID_SAMPLE_PIXELS = 2048


def decompose_strided_slice(
    x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """XNNPACK has no slice with a step: x[::step] becomes x.reshape(-1, step)[:, 0]."""
    indices = range(*slice(start, end, step).indices(x.shape[axis]))
    if step == 1 or not indices:
        return aten.slice.Tensor(x, axis, start, end, step)
    axis, span = axis % x.dim(), len(indices) * step
    first = max(0, min(indices.start, x.shape[axis] - span))
    if span > x.shape[axis]:
        x = F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, span - x.shape[axis]))
    return x.narrow(axis, first, span).unflatten(axis, (-1, step)).select(axis + 1, indices.start - first)


def decompose_repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    """The converter moves an image's channels last without permuting `repeats`, so expand each axis."""
    x = x.reshape((1,) * (len(repeats) - x.dim()) + x.shape)
    for axis, count in enumerate(repeats):
        if count != 1:
            x = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:]).flatten(axis, axis + 1)
    return x


def decompose_grouped_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    groups: int = 1,
) -> Tensor:
    """LiteRT's CONV_3D has no groups, so sum a 2-D convolution over each plane of the kernel."""
    if groups == 1 or x.dim() != 5:
        return F.conv3d(x, weight, bias, stride, padding, dilation, groups)
    x = F.pad(x, (0, 0, 0, 0, padding[0], padding[0])).transpose(1, 2)
    start_count = x.shape[1] - dilation[0] * (weight.shape[2] - 1)
    terms = []
    for plane, kernel in enumerate(weight.unbind(2)):
        first = plane * dilation[0]
        planes = decompose_strided_slice(x, 1, first, first + start_count, stride[0]).flatten(0, 1)
        terms.append(
            F.conv2d(planes, kernel, None if plane else bias, stride[1:], padding[1:], dilation[1:], groups)
        )
    return sum(terms[1:], terms[0]).unflatten(0, (len(x), -1)).transpose(1, 2)


def decompose_conv_transpose3d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any
) -> Tensor:
    """The converter has no transposed 3-D convolution. One whose stride is its kernel is a matrix product."""
    if x.dim() != 5 or [*options] != [list(weight.shape[2:])]:
        return aten.conv_transpose3d(x, weight, bias, *options)
    batch, _, depth, height, width = x.shape
    y = F.linear(x.flatten(2).mT, weight.flatten(1).T).reshape(batch, depth, height, width, *weight.shape[1:])
    y = y.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(6).flatten(4, 5).flatten(2, 3)
    return y if bias is None else y + bias[:, None, None, None]


LITERT_DECOMPOSITIONS: DecompositionTable = COMMON_DECOMPOSITIONS | {
    aten.slice.Tensor: decompose_strided_slice,
    aten.repeat.default: decompose_repeat,
    aten.conv3d.default: decompose_grouped_conv3d,
    aten.conv_transpose3d.input: decompose_conv_transpose3d,
    aten.adaptive_max_pool2d.default: adaptive_max_pool,
    # Decompositions change strides, after which a captured view may be invalid.
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
}
"""Applied to the captured graph, and so also to the ops that are left to the converter."""


def _normalize_axes(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centered = x - x.mean(axes, keepdim=True)
    return centered * torch.rsqrt(centered.square().mean(axes, keepdim=True) + eps)


def _apply_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def decompose_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _apply_affine(_normalize_axes(x, list(range(-len(shape), 0)), eps), weight, bias, shape)


def decompose_group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    y = _normalize_axes(x.unflatten(1, (groups, -1)), list(range(2, x.dim() + 1)), eps).reshape(x.shape)
    return _apply_affine(y, weight, bias, (-1, *[1] * (x.dim() - 2)))


def decompose_instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, use_input_stats: bool, momentum: float,
    eps: float, *_: Any,
) -> Tensor:  # fmt: skip
    if use_input_stats:
        return F.group_norm(x, x.shape[1], weight, bias, eps)
    return decompose_batch_norm(x, weight, bias, mean, variance, momentum, eps)[0]


def decompose_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return _apply_affine(x, scale, shift, (-1, *[1] * (x.dim() - 2))), torch.empty(0), torch.empty(0)


def decompose_var_mean(
    x: Tensor, dims: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    dims = dims or list(range(x.dim()))
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().mean(dims, keepdim=keepdim)
    count, correction = x.numel() // mean.numel(), 1 if correction is None else correction
    scale = count / (count - correction) if count > correction else math.nan
    return variance if scale == 1 else variance * scale, mean.reshape(variance.shape)


def decompose_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: float = 0, is_causal: bool = False,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """Without a computed mask, no row is fully masked, and so the softmax needs no comparison."""
    if is_causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
    if enable_gqa or (mask is not None and (mask.is_meta or mask.isinf().all(-1).any())):
        return NotImplemented
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    return (scores if mask is None else scores + mask).softmax(-1) @ value


def decompose_where(condition: Tensor, x: Tensor, y: Tensor) -> Any:
    """GPU delegates reject a constant condition. Clamping to it selects exactly, even an infinity."""
    if x.is_meta and y.is_meta:
        return decompose_where(condition, x, torch.zeros(())) + decompose_where(condition, torch.zeros(()), y)
    computed, constant, is_kept = (x, y, condition) if x.is_meta else (y, x, ~condition)
    bounds = (torch.where(is_kept, limit, constant.float()) for limit in (-math.inf, math.inf))
    return computed.clamp(*bounds)


def decompose_pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode == "constant":
        return aten.constant_pad_nd(x, pad, value or 0)
    for index in range(len(pad) // 2):
        positions = torch.arange(float(x.shape[-1 - index]))[None]
        x = x.index_select(-1 - index, F.pad(positions, pad[2 * index : 2 * index + 2], mode)[0].long())
    return x


def decompose_grid_sample(x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Any:
    """Bilinear sampling of a small image, as products with triangular weights instead of GATHER_ND."""
    is_bilinear, is_reflected = mode == 0, padding_mode == 2
    if x.dim() != 4 or not is_bilinear or is_reflected or math.prod(x.shape[2:]) > MAX_GRID_SAMPLE_PIXELS:
        return NotImplemented
    batch, channels, height, width = x.shape

    def compute_weights(axis: int, size: int) -> Tensor:
        half_extent = (size - 1 if align_corners else size) / 2
        positions = grid[..., axis].reshape(batch, -1, 1) * half_extent + (size - 1) / 2
        positions = positions.clamp(0, size - 1) if padding_mode else positions
        return torch.relu(1 - (positions - torch.arange(float(size))).abs())

    rows = compute_weights(0, width) @ x.permute(0, 3, 2, 1).flatten(2)
    y = (rows.unflatten(2, (height, channels)) * compute_weights(1, height)[..., None]).sum(2)
    return y.mT.unflatten(2, grid.shape[1:3])


RECORDER_DECOMPOSITIONS: DecompositionTable = {
    aten.layer_norm.default: decompose_layer_norm,
    aten.instance_norm.default: decompose_instance_norm,
    aten._native_batch_norm_legit_no_training.default: decompose_batch_norm,
    aten.var_mean.correction: decompose_var_mean,
    aten.var.correction: lambda *args, **kwargs: decompose_var_mean(*args, **kwargs)[0],
    aten.scaled_dot_product_attention.default: decompose_attention,
    aten.where.self: decompose_where,
    aten.pad.default: decompose_pad,
    aten.grid_sampler.default: decompose_grid_sample,
    aten.repeat.default: decompose_repeat,
    aten.silu.default: lambda x: x * x.sigmoid(),
    aten.hardsigmoid.default: lambda x: F.relu6(x + 3) * (1 / 6),
    aten.prelu.default: lambda x, slope: x.relu() + x.clamp(max=0) * slope.reshape(-1, *[1] * (x.dim() - 2)),
    aten.reciprocal.default: lambda x: torch.ones(()) / x,
    aten.addmm.default: lambda bias, x, y, beta=1, alpha=1: torch.add(bias * beta, x @ y, alpha=alpha),
}
"""Applied to an op that no handler supports, in preference to PyTorch's. `NotImplemented` declines a call."""

VALUES_ONLY_DECOMPOSITIONS: DecompositionTable = {
    aten.max.dim: lambda *args: (torch.amax(*args),),
    aten.min.dim: lambda *args: (torch.amin(*args),),
}
"""For ops that return values and indices, where only the values are read."""
