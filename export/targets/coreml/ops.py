"""PyTorch implementations of the iOS 17 MIL ops that coremltools evaluates slowly or not at all.

Each takes the op's inputs by name: those in `TENSOR_PARAMETERS` as
tensors, the others as Python values.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TENSOR_PARAMETERS = {
    *("x", "y", "values", "input", "weight", "bias", "mean", "variance", "gamma", "beta", "alpha"),
    *("data", "indices", "updates", "coordinates", "scale", "zero_point"),
}
# These also take `size`, the spatial shape of their result.
SIZED_OPS = {"conv", "conv_transpose", "max_pool", "avg_pool"} | {
    f"{kind}_{mode}" for kind in ("upsample", "resize") for mode in ("bilinear", "nearest_neighbor")
}


def _compute_padding(
    x: Tensor, kernel_extents: list[int], strides: list[int], size: list[int], kind: str, pad: Any
) -> list[int]:
    """Return the padding in `F.pad`'s order, last axis first."""
    pairs = []
    for axis, (extent, stride, count) in enumerate(zip(kernel_extents, strides, size, strict=True)):
        total = max(0, (count - 1) * stride + extent - x.shape[2 + axis])
        smaller, larger = total // 2, total - total // 2
        custom = pad[2 * axis : 2 * axis + 2] if kind == "custom" else (0, 0)
        pairs[:0] = {"same": (smaller, larger), "same_lower": (larger, smaller)}.get(kind, custom)
    return pairs


def _evaluate_conv(
    x: Tensor, weight: Tensor, size: list[int], bias: Tensor | None = None, **options: Any
) -> Tensor:
    strides, dilations = options["strides"], options["dilations"]
    kernel_extents = [
        (length - 1) * dilation + 1 for length, dilation in zip(weight.shape[2:], dilations, strict=True)
    ]
    x = F.pad(x, _compute_padding(x, kernel_extents, strides, size, options["pad_type"], options.get("pad")))
    return getattr(F, f"conv{len(size)}d")(x, weight, bias, strides, 0, dilations, options["groups"])


def _evaluate_conv_transpose(
    x: Tensor, weight: Tensor, size: list[int], bias: Tensor | None = None, **options: Any
) -> Tensor:
    convolve = getattr(F, f"conv_transpose{len(size)}d")
    y = convolve(x, weight, None, options["strides"], 0, 0, options["groups"], options["dilations"])
    starts = {"custom": options["pad"][::2], "valid": [0] * len(size)}[options["pad_type"]]
    for axis, (start, count) in enumerate(zip(starts, size, strict=True), 2):
        y = F.pad(y, [0, 0] * (y.dim() - 1 - axis) + [-start, start + count - y.shape[axis]])
    return y if bias is None else y + _broadcast_along(1, bias, y)


def _evaluate_pool(
    kind: str, x: Tensor, size: list[int], kernel_sizes: list[int], strides: list[int], **options: Any
) -> Tensor:
    padding = _compute_padding(x, kernel_sizes, strides, size, options["pad_type"], options.get("pad"))

    def apply_pool(padded: Tensor) -> Tensor:
        pooled = getattr(F, f"{kind}_pool{len(size)}d")(padded, kernel_sizes, strides, ceil_mode=True)
        return pooled[(..., *map(slice, size))]

    if kind == "max":
        return apply_pool(F.pad(x, padding, value=-torch.inf))
    valid_mask = F.pad(
        torch.ones_like(x[:1, :1]), padding, value=float(not options["exclude_padding_from_average"])
    )
    return apply_pool(F.pad(x, padding)) / apply_pool(valid_mask)


def _resize_planes(x: Tensor, size: list[int], mode: str, align_corners: bool | None = None) -> Tensor:
    planes = x.reshape(1, -1, *x.shape[-2:])
    return F.interpolate(planes, size[-2:], mode=mode, align_corners=align_corners).reshape(
        *x.shape[:-2], *size[-2:]
    )


def _evaluate_upsample_bilinear(x: Tensor, size: list[int], align_corners: bool, **options: Any) -> Tensor:
    if options.get("half_pixel_centers", not align_corners) == align_corners:
        raise NotImplementedError
    return _resize_planes(x, size, "bilinear", align_corners)


def _evaluate_resize_bilinear(x: Tensor, size: list[int], sampling_mode: str, **_: Any) -> Tensor:
    return _resize_planes(
        x, size, "bilinear", {"STRICT_ALIGN_CORNERS": True, "UNALIGN_CORNERS": False}[sampling_mode]
    )


def _evaluate_resample(
    x: Tensor, coordinates: Tensor, sampling_mode: str, padding_mode: str, **options: Any
) -> Tensor:
    if options["coordinates_mode"] != "normalized_minus_one_to_one" or options["padding_value"]:
        raise NotImplementedError
    padding = {"constant": "zeros", "border": "border", "reflection": "reflection"}[padding_mode]
    return F.grid_sample(x, coordinates, sampling_mode, padding, options["align_corners"])


def _broadcast_along(axis: int, values: Tensor, reference: Tensor) -> Tensor:
    return values.reshape([-1 if index == axis % reference.dim() else 1 for index in range(reference.dim())])


def _evaluate_layer_norm(
    x: Tensor, axes: list[int], epsilon: float, gamma: Any = None, beta: Any = None
) -> Tensor:
    axes, last = sorted(axis % x.dim() for axis in axes), list(range(-len(axes), 0))
    x = x.movedim(axes, last)
    return F.layer_norm(x, x.shape[last[0] :], gamma, beta, epsilon).movedim(last, axes)


def _evaluate_slice_by_index(x: Tensor, begin: list[int], end: list[int], **options: Any) -> Tensor:
    for axis in reversed(range(x.dim())):
        flags = {name: values[axis] for name, values in options.items()}
        start, stop = (
            None if flags.get("begin_mask") else begin[axis],
            None if flags.get("end_mask") else end[axis],
        )
        indices = range(x.shape[axis])[start : stop : flags.get("stride", 1)]
        if flags.get("squeeze_mask"):
            x = x.select(axis, start or 0)
        elif indices.step == 1:
            x = x.narrow(axis, indices.start, len(indices))
        else:
            x = x.index_select(axis, torch.tensor(indices))
    return x


def _evaluate_concat(values: list[Tensor], axis: int, interleave: bool) -> Tensor:
    values = [torch.atleast_1d(x) for x in values]
    axis %= values[0].dim()
    return torch.stack(values, axis + 1).flatten(axis, axis + 1) if interleave else torch.cat(values, axis)


def _evaluate_pad(x: Tensor, pad: list[int], mode: str, constant_val: float) -> Tensor:
    pairs = [amount for axis in range(len(pad) - 2, -1, -2) for amount in pad[axis : axis + 2]]
    if mode == "constant":
        return F.pad(x, pairs, value=constant_val)
    if any(pairs[4:]):
        raise NotImplementedError
    y = F.pad(x.reshape(-1, *x.shape[-2:]), [*pairs, 0, 0][:4], mode)
    return y.reshape(*x.shape[:-2], *y.shape[-2:])


def _evaluate_scatter(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str, **_: Any
) -> Tensor:
    scatter = {"update": torch.index_copy, "add": torch.index_add}[mode]
    return scatter(data, axis, indices.long(), updates)


def _evaluate_einsum(values: list[Tensor], equation: str) -> Tensor:
    # Every equation that MIL accepts is equivalent to this one.
    return torch.einsum("...chw,...whu->...chu", *values)


def _evaluate_scatter_along_axis(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str, **_: Any
) -> Tensor:
    scatter = {"update": torch.scatter, "add": torch.scatter_add}[mode]
    return scatter(data, axis, indices.long(), updates)


def _evaluate_scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, mode: str, **_: Any) -> Tensor:
    return data.index_put(indices.long().unbind(-1), updates, {"update": False, "add": True}[mode])


def _evaluate_gather(x: Tensor, indices: Tensor, axis: int, batch_dims: int = 0, **_: Any) -> Tensor:
    if batch_dims:
        raise NotImplementedError
    return x[(slice(None),) * (axis % x.dim()) + (indices.long(),)]


def _evaluate_gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0, **_: Any) -> Tensor:
    if batch_dims:
        raise NotImplementedError
    return x[indices.long().unbind(-1)]


def _evaluate_quantize(
    input: Tensor, scale: Tensor, output_dtype: str, zero_point: Any = None, axis: int = 0
) -> Tensor:
    limits = torch.iinfo(getattr(torch, output_dtype))
    quantized = torch.round(input / _broadcast_along(axis, scale, input))
    return (quantized if zero_point is None else quantized + _broadcast_along(axis, zero_point, input)).clamp(
        limits.min, limits.max
    )


def _evaluate_dequantize(input: Tensor, scale: Tensor, zero_point: Any = None, axis: int = 0) -> Tensor:
    quantized = input if zero_point is None else input - _broadcast_along(axis, zero_point, input)
    return quantized * _broadcast_along(axis, scale, input)


def _evaluate_gelu(x: Tensor, mode: str) -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


def _apply_unary(function: Callable[..., Tensor], x: Tensor, epsilon: float = 0.0) -> Tensor:
    return function(x + epsilon if epsilon else x)


def _apply_binary(function: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    return function(x, y)


def _apply_reduction(function: Callable[..., Tensor], x: Tensor, keep_dims: bool, axes: Any = None) -> Tensor:
    return function(x, axes or list(range(x.dim())), keep_dims)


_UNARY_OPS = {
    name: getattr(torch, name)
    for name in ["abs", "exp", "log", "rsqrt", "sqrt", "square", "relu", "sigmoid", "tanh"]
}
_UNARY_OPS |= {"silu": F.silu, "relu6": F.relu6, "inverse": torch.reciprocal}
_BINARY_OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "real_div": operator.truediv}
_BINARY_OPS |= {"maximum": torch.maximum, "minimum": torch.minimum, "pow": torch.pow}
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
_REDUCTIONS["l2_norm"] = lambda x, axes, keep_dims: torch.linalg.vector_norm(x, 2, axes, keep_dims)

OPS: dict[str, Callable[..., Any]] = {
    **{name: partial(_apply_unary, function) for name, function in _UNARY_OPS.items()},
    **{name: partial(_apply_binary, function) for name, function in _BINARY_OPS.items()},
    **{f"reduce_{name}": partial(_apply_reduction, function) for name, function in _REDUCTIONS.items()},
    "avg_pool": partial(_evaluate_pool, "avg"),
    "batch_norm": lambda x, mean, variance, epsilon, gamma=None, beta=None: F.batch_norm(
        x, mean, variance, gamma, beta, eps=epsilon
    ),
    "cast": lambda x, dtype: x,  # Every result is converted to its declared type.
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "concat": _evaluate_concat,
    "conv": _evaluate_conv,
    "conv_transpose": _evaluate_conv_transpose,
    "crop": lambda x, crop_height, crop_width: F.pad(x, [-amount for amount in crop_width + crop_height]),
    "depth_to_space": lambda x, block_size: F.pixel_shuffle(F.channel_shuffle(x, block_size**2), block_size),
    "dequantize": _evaluate_dequantize,
    "einsum": _evaluate_einsum,
    "gather": _evaluate_gather,
    "gather_along_axis": lambda x, indices, axis, **_: x.gather(axis, indices.long()),
    "gather_nd": _evaluate_gather_nd,
    "gelu": _evaluate_gelu,
    "instance_norm": lambda x, epsilon, gamma=None, beta=None: F.instance_norm(
        x, weight=gamma, bias=beta, eps=epsilon
    ),
    "layer_norm": _evaluate_layer_norm,
    "linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "matmul": lambda x, y, transpose_x, transpose_y: (
        (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)
    ),
    "max_pool": partial(_evaluate_pool, "max"),
    "pad": _evaluate_pad,
    "pixel_shuffle": lambda x, upscale_factor: F.pixel_shuffle(x, upscale_factor),
    "pixel_unshuffle": lambda x, downscale_factor: F.pixel_unshuffle(x, downscale_factor),
    "prelu": lambda x, alpha: F.prelu(x, alpha),
    "quantize": _evaluate_quantize,
    "range_1d": lambda start, end, step: torch.arange(start, end, step),  # coremltools folds only short ones.
    "resample": _evaluate_resample,
    "resize_bilinear": _evaluate_resize_bilinear,
    "resize_nearest_neighbor": lambda x, size, **_: _resize_planes(x, size, "nearest"),
    "reverse": lambda x, axes=None: x.flip(axes or list(range(x.dim()))),
    "scatter": _evaluate_scatter,
    "scatter_along_axis": _evaluate_scatter_along_axis,
    "scatter_nd": _evaluate_scatter_nd,
    "sigmoid_hard": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    "slice_by_index": _evaluate_slice_by_index,
    "softmax": lambda x, axis: x.softmax(axis),
    "split": lambda x, axis, num_splits=None, split_sizes=None: x.split(
        split_sizes or x.shape[axis] // num_splits, axis
    ),
    "stack": lambda values, axis: torch.stack(values, axis),
    "tile": lambda x, reps: x.repeat(reps),
    "transpose": lambda x, perm: x.permute(perm),
    "upsample_bilinear": _evaluate_upsample_bilinear,
    "upsample_nearest_neighbor": lambda x, size, **_: _resize_planes(x, size, "nearest"),
}
