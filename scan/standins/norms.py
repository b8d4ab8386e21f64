"""mamba-ssm's fused norms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .unsupported import raise_unsupported


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    """Normalize over the last axis, in float32 as the kernels do."""
    x, weight, bias = x.float(), *(t if t is None else t.float() for t in (weight, bias))
    if not rms:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,  # Versions disagree on the order of the rest.
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """norm(x rowscale + x1 + residual), then the same by weight1 if given, then the sum if `prenorm`."""
    if dropout_p or return_dropout_mask:
        raise_unsupported("A fused norm with dropout", "Put the model in eval mode")
    total = x.float() if rowscale is None else x.float() * rowscale[..., None]
    for term in (x1, residual):
        total = total if term is None else total + term
    outputs = [_normalize(total, weight, bias, eps, is_rms_norm).to(x.dtype)]
    if weight1 is not None:
        outputs.append(_normalize(total, weight1, bias1, eps, is_rms_norm).to(x.dtype))
    if prenorm:
        residual_dtype = torch.float32 if residual_in_fp32 else x.dtype
        outputs.append(total.to(residual_dtype if residual is None else residual.dtype))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **{**kwargs, "is_rms_norm": True})


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, **factory: Any) -> None:
        super().__init__()
        self.eps, self.dropout_p = eps, dropout_p
        self.weight = nn.Parameter(torch.ones(hidden_size, **factory))
        self.bias = None

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        options = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "eps": self.eps}
        return rms_norm_fn(
            x, self.weight, None, residual, dropout_p=self.dropout_p * self.training, **options
        )


def gated_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """norm(x) silu(z), or norm(x silu(z)), over groups of channels."""
    y = x * F.silu(z) if z is not None and not norm_before_gate else x
    if group_size in (None, x.shape[-1]):
        y = _normalize(y, None, None, eps, is_rms_norm) * weight
    else:
        y = _normalize(y.unflatten(-1, (-1, group_size)), None, None, eps, is_rms_norm).flatten(-2) * weight
    y = y if bias is None else y + bias
    return (y * F.silu(z) if z is not None and norm_before_gate else y).to(x.dtype)


def gated_rms_norm_fn(*args: Any, **kwargs: Any) -> Tensor:
    return gated_norm_fn(*args, **kwargs, is_rms_norm=True)


class GatedLayerNorm(nn.Module):
    is_rms_norm = False

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, **factory))
        self.bias = None if self.is_rms_norm else nn.Parameter(torch.zeros(hidden_size, **factory))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = self.eps, self.group_size, self.norm_before_gate, self.is_rms_norm
        return gated_norm_fn(x, self.weight, self.bias, z, *options)


class GatedRMSNorm(GatedLayerNorm):
    is_rms_norm = True
