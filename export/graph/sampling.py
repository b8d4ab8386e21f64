"""Replace sampling by its noise-free result, for models that sample in eval mode."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _compute_gumbel_softmax(
    logits: Tensor, tau: float = 1.0, hard: bool = False, eps: float = 0.0, dim: int = -1
) -> Tensor:
    if not hard:
        return (logits / tau).softmax(dim)
    trailing_axes = logits.dim() - 1 - dim % logits.dim()
    classes = torch.arange(logits.shape[dim]).reshape(-1, *[1] * trailing_axes)
    return (logits.argmax(dim, keepdim=True) == classes).to(logits.dtype)


def _select_most_likely(input: Tensor, num_samples: int, replacement: bool = False, **options: Any) -> Tensor:
    indices = input.topk(1 if replacement else num_samples).indices
    return indices.expand(*input.shape[:-1], num_samples)


def _compute_attention(*args: Any, **kwargs: Any) -> Tensor:
    args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
    kwargs.pop("dropout_p", None)
    return F.scaled_dot_product_attention(*args, **kwargs)


def _compute_normal_mean(
    mean: Any, std: Any = 1.0, size: Any = (), generator: Any = None, **options: Any
) -> Tensor:
    return torch.zeros(size, **options) * std + mean


def _skip_dropout(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _create_fill_function(create_zeros: Callable[..., Tensor], value: float) -> Callable[..., Tensor]:
    return lambda *args, generator=None, **kwargs: create_zeros(*args, **kwargs) + value


DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)

NOISE_FREE_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(DROPOUTS, _skip_dropout),
    F.scaled_dot_product_attention: _compute_attention,
    F.gumbel_softmax: _compute_gumbel_softmax,
    torch.multinomial: _select_most_likely,
    Tensor.multinomial: _select_most_likely,
    torch.randn: _create_fill_function(torch.zeros, 0.0),
    torch.randn_like: _create_fill_function(torch.zeros_like, 0.0),
    Tensor.normal_: lambda x, mean=0.0, std=1.0, generator=None: x.fill_(mean),
    torch.normal: _compute_normal_mean,
    Tensor.uniform_: lambda x, low=0.0, high=1.0, generator=None: x.fill_((low + high) / 2),
    Tensor.exponential_: lambda x, lambd=1.0, generator=None: x.fill_(1 / lambd),
    torch.rand: _create_fill_function(torch.zeros, 0.5),
    torch.rand_like: _create_fill_function(torch.zeros_like, 0.5),
}


class DeterministicMode(TorchFunctionMode):
    """Inside, noise has its mean value, a categorical sample is its mode, and dropout is off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (NOISE_FREE_FUNCTIONS.get(func) or func)(*args, **(kwargs or {}))
