"""Decompositions of exponential and logarithmic ops that neither overflow nor cancel.

Converters expand these ops by their definitions, such as log(sigmoid(x)) or exp(x) - 1, which give infinity
for inputs near 100 and lose all precision near 0. The forms here use no comparison or select, which mobile
delegates reject. Each function has the name and the signature of the ATen op that it replaces.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Above this, softplus(x) equals x in float32.
SOFTPLUS_LINEAR_THRESHOLD = 15.0
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _compute_small_log1p(x: Tensor) -> Tensor:
    """Return log(1 + x) for x in [-1/2, 1] as 2 atanh(s), a polynomial within 2e-7 on |s| <= 1/3."""
    s = x / (x + 2.0)
    square = s * s
    return s * (((square * 0.34203619 + 0.39593186) * square + 0.66675849) * square + 1.9999997)


def _clamp_finite(x: Tensor) -> Tensor:
    """Clamp a maximum before it is subtracted, so that rows of -inf give -inf and not NaN."""
    limit = torch.finfo(x.dtype).max
    return x.clamp(-limit, limit)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = x if beta == 1 else x * beta
    y = torch.relu(scaled) + _compute_small_log1p(torch.exp(torch.abs(scaled) * -1.0))
    y = y if beta == 1 else y / beta
    return y if threshold >= SOFTPLUS_LINEAR_THRESHOLD else torch.where(scaled > threshold, x, y)


def log_sigmoid(x: Tensor) -> Tensor:
    return softplus(x * -1.0) * -1.0


def mish(x: Tensor) -> Tensor:
    return x * torch.tanh(softplus(x))


def log1p(x: Tensor) -> Tensor:
    """log(1 + x) = log(1 + near) + log(1 + (x - near) / (1 + near)); the last term is 0 for small x."""
    near = x.clamp(-0.5, 1.0)
    return _compute_small_log1p(near) + torch.log((x - near) / (near + 1.0) + 1.0)


def expm1(x: Tensor) -> Tensor:
    return torch.tanh(x * 0.5) * (torch.exp(x) + 1.0)


def elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    y = torch.relu(x) + expm1(torch.relu(x * -1.0) * -float(input_scale)) * float(alpha)
    return y if scale == 1 else y * scale


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return elu(x, alpha, 1.0, 1 / alpha)


def selu(x: Tensor) -> Tensor:
    return elu(x, SELU_ALPHA, SELU_SCALE)


def cosh(x: Tensor) -> Tensor:
    exponent = torch.abs(x) - math.log(2)
    return torch.exp(exponent) + torch.exp(torch.abs(x) * -1.0) * 0.5


def sinh(x: Tensor) -> Tensor:
    return torch.tanh(x) * cosh(x)


def asinh(x: Tensor) -> Tensor:
    magnitude = torch.abs(x)
    # x / (1 + hypot(1, x)), with both terms of the sum of squares scaled to at most 1.
    scale = magnitude.clamp(min=1.0)
    scaled_x, scaled_one = magnitude / scale, torch.ones_like(scale) / scale
    ratio = scaled_x / (scaled_one + torch.sqrt(scaled_one * scaled_one + scaled_x * scaled_x))
    return torch.sign(x) * log1p(magnitude + magnitude * ratio)


def acosh(x: Tensor) -> Tensor:
    return log1p(x - 1.0 + torch.sqrt(x - 1.0) * torch.sqrt(x + 1.0))


def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(x * -1.0)) * 0.5


def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    larger = torch.maximum(x, other)
    return larger + _compute_small_log1p(torch.exp(torch.minimum(x, other) - _clamp_finite(larger)))


def logaddexp2(x: Tensor, other: Tensor) -> Tensor:
    return logaddexp(x * math.log(2), other * math.log(2)) / math.log(2)


def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    if not x.dim():
        return x * 1.0
    axes = [axis % x.dim() for axis in dim] or list(range(x.dim()))
    maximum = _clamp_finite(x.amax(axes, keepdim=True))
    y = torch.log(torch.exp(x - maximum).sum(axes, keepdim=True)) + maximum
    return y if keepdim else y.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype in (None, x.dtype) else x.to(dtype)
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - torch.log(torch.exp(shifted).sum(dim, keepdim=True))


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """A prefix scan of `logaddexp` in log2(length) rounds. One shared maximum would underflow early sums."""
    offset, length = 1, x.shape[dim] if x.dim() else 1
    while offset < length:
        sums = logaddexp(x.narrow(dim, offset, length - offset), x.narrow(dim, 0, length - offset))
        x, offset = torch.cat([x.narrow(dim, 0, offset), sums], dim), offset * 2
    return x


def _accept_integers(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cast integer operands to float32, as these ops do."""

    @functools.wraps(function)
    def call_with_floats(*args: Any, **kwargs: Any) -> Tensor:
        args = tuple(x.float() if isinstance(x, Tensor) and not x.is_floating_point() else x for x in args)
        return function(*args, **kwargs)

    return call_with_floats


STABLE_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.softplus.default: softplus,
    aten.log_sigmoid.default: log_sigmoid,
    aten.mish.default: mish,
    aten.elu.default: elu,
    aten.celu.default: celu,
    aten.selu.default: selu,
    aten.logaddexp.default: logaddexp,
    aten.logaddexp2.default: logaddexp2,
    aten.logcumsumexp.default: logcumsumexp,
    **dict.fromkeys((aten.log_softmax.int, aten.special_log_softmax.default), log_softmax),
    **dict.fromkeys((aten.logsumexp.default, aten.special_logsumexp.default), _accept_integers(logsumexp)),
    **dict.fromkeys((aten.log1p.default, aten.special_log1p.default), _accept_integers(log1p)),
    **dict.fromkeys((aten.expm1.default, aten.special_expm1.default), _accept_integers(expm1)),
    aten.sinh.default: _accept_integers(sinh),
    aten.cosh.default: _accept_integers(cosh),
    **dict.fromkeys((aten.asinh.default, aten.arcsinh.default), _accept_integers(asinh)),
    **dict.fromkeys((aten.acosh.default, aten.arccosh.default), _accept_integers(acosh)),
    **dict.fromkeys((aten.atanh.default, aten.arctanh.default), _accept_integers(atanh)),
}
