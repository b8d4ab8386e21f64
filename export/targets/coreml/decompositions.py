"""Decompositions of the ops that coremltools rejects or converts inaccurately."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...graph.decompositions import (
    COMMON_DECOMPOSITIONS,
    DecompositionTable,
    adaptive_max_pool,
)

aten = torch.ops.aten


def _set_default_stride(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """coremltools fails on a pool whose stride defaults to its kernel size."""

    def apply_pool(x: Tensor, kernel: Any, stride: Any = (), *args: Any) -> Tensor:
        return pool(x, kernel, stride or kernel, *args)

    return apply_pool


def _decompose_reciprocal(x: Tensor) -> Tensor:
    """coremltools would add 1e-4 to x."""
    return torch.ones_like(x) / x


def _decompose_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """coremltools would scale the epsilon with x, and give NaN for zeros."""
    mean_square = x.pow(2).mean(list(range(-len(shape), 0)), keepdim=True)
    y = x * torch.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return y if weight is None else y * weight


def _decompose_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """coremltools ignores `approximate`. Clamping changes no result, and keeps the cube within fp16."""
    if approximate == "none":
        return aten.gelu(x)
    clamped = x.clamp(-8.0, 8.0)
    return x * torch.sigmoid((clamped * clamped * 0.044715 + 1) * clamped * math.sqrt(8 / math.pi))


def _decompose_circular_pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Core ML has no circular padding."""
    if mode != "circular" or min(pad) < 0:
        return aten.pad(x, pad, mode, value)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        parts = x.narrow(-axis, -before, before), x, x.narrow(-axis, 0, after)
        x = torch.cat([part for part in parts if part.numel()], -axis)
    return x


def _flatten_group_norm(x: Tensor, *args: Any) -> Tensor:
    """coremltools adds an axis for the groups, so a rank-5 input would exceed Core ML's maximum rank."""
    return aten.group_norm(x.flatten(3), *args).reshape(x.shape) if x.dim() > 4 else aten.group_norm(x, *args)


POOL_OPS = [getattr(aten, f"{kind}_pool{rank}d").default for kind in ("max", "avg") for rank in (1, 2, 3)]
COREML_DECOMPOSITIONS: DecompositionTable = {
    **COMMON_DECOMPOSITIONS,
    **{pool: _set_default_stride(pool) for pool in POOL_OPS},
    aten.adaptive_max_pool2d.default: adaptive_max_pool,
    aten.gelu.default: _decompose_gelu,
    aten.group_norm.default: _flatten_group_norm,
    aten.pad.default: _decompose_circular_pad,
    aten.reciprocal.default: _decompose_reciprocal,
    aten.rms_norm.default: _decompose_rms_norm,
}
