"""The scan and convolution entry points of mamba-ssm, causal-conv1d and their forks.

Parameter names and order are upstream's, since callers use both.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..op import selective_scan
from .norms import rms_norm_fn


def selective_scan_fn(*args: Any, **kwargs: Any) -> Any:
    """Return contiguous results, as the kernel does, since callers take views of it."""
    result = selective_scan(*args, **kwargs)
    return result.contiguous() if isinstance(result, Tensor) else tuple(x.contiguous() for x in result)


def create_workspace(last_state: Tensor) -> Tensor:
    """Callers read the last state as workspace[:, :, -1, 1::2]. Only the backward kernel reads the rest."""
    return torch.stack([torch.full_like(last_state, torch.nan), last_state], -1).flatten(2)[:, :, None]


def scan_fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None, z: Tensor | None, delta_bias: Tensor | None, delta_softplus: bool,
) -> list[Tensor]:  # fmt: skip
    """`selective_scan_cuda.fwd`: the ungated output, the kernel's workspace, and the gated output."""
    y, last_state = selective_scan_fn(u, delta, A, B, C, D, None, delta_bias, delta_softplus, True)
    workspace = create_workspace(last_state)
    return [y, workspace] if z is None else [y, workspace, y * F.silu(z)]


def vmamba_scan_fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    nrows: int = 1, out_float: bool = False,
) -> list[Tensor]:  # fmt: skip
    """`fwd` of `selective_scan_cuda_core` and `_oflex`, where adjacent channels may share a step size."""
    if (repeat_count := u.shape[1] // delta.shape[1]) > 1:
        delta = delta.repeat_interleave(repeat_count, 1)
        delta_bias = None if delta_bias is None else delta_bias.repeat_interleave(repeat_count)
    return scan_fwd(u.float() if out_float else u, delta, A, B, C, D, None, delta_bias, delta_softplus)


def vmamba_scan_fn(*args: Any, **kwargs: Any) -> Tensor:
    """`selective_scan_fn` of early VMamba's `selective_scan` package, which takes no z."""
    return vmamba_scan_fwd(*args, **kwargs)[0]


def causal_conv1d_ref(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, initial_states: Tensor | str | None = None,
    return_final_states: bool = False, final_states_out: Tensor | None = None, activation: str | None = None,
) -> Any:  # fmt: skip
    """x: (b, d, l); weight: (d, width); the states are the width - 1 inputs before and at the end."""
    if isinstance(initial_states, str):  # Version 1.0 had the activation in this position.
        initial_states, activation = None, initial_states
    if activation not in (None, "silu", "swish"):
        raise ValueError(
            f"causal_conv1d received activation={activation!r}; expected None, 'silu' or 'swish'"
        )
    length, history = x.shape[2], weight.shape[1] - 1
    padded = F.pad(x, (history, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    # As an image of one row, since ONNX Runtime's fast depthwise kernel is two-dimensional.
    row = padded.to(weight.dtype).unsqueeze(2)
    y = F.conv2d(row, weight[:, None, None], bias, groups=x.shape[1]).squeeze(2).to(x.dtype)
    y = F.silu(y) if activation else y
    if not return_final_states:
        return y
    final_states = padded[..., length:]
    return y, final_states if final_states_out is None else final_states_out.copy_(final_states)


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, seq_idx: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(seq_idx, str):
        return causal_conv1d_ref(x, weight, bias, activation=seq_idx)
    if seq_idx is not None:
        return _convolve_packed_sequences(x, weight, bias, seq_idx, *args, **kwargs)
    return causal_conv1d_ref(x, weight, bias, *args, **kwargs)


def _convolve_packed_sequences(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor,
    initial_states: Tensor | str | None = None, return_final_states: bool = False,
    final_states_out: Tensor | None = None, activation: str | None = None,
) -> Tensor:  # fmt: skip
    """Convolve so that each step sees only earlier steps with its own `seq_idx` (b, l)."""
    if isinstance(initial_states, str):  # Version 1.1 had the activation in this position.
        initial_states, activation = None, initial_states
    if initial_states is not None or return_final_states:
        raise ValueError("causal_conv1d_fn does not accept seq_idx together with initial or final states")
    length, width = x.shape[2], weight.shape[1]
    padded, padded_indices = F.pad(x, (width - 1, 0)), F.pad(seq_idx, (width - 1, 0))
    y = x * weight[:, -1:] if bias is None else x * weight[:, -1:] + bias[:, None]
    for tap in range(width - 1):
        is_same_sequence = padded_indices.narrow(1, tap, length) == seq_idx
        y = y + padded.narrow(2, tap, length) * weight[:, tap, None] * is_same_sequence[:, None].to(x.dtype)
    return F.silu(y) if activation else y


def causal_conv1d_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """`causal_conv1d_cuda.causal_conv1d_fwd`. Each version put more arguments before the last, `silu`."""
    *optional, silu = rest
    activation = "silu" if silu else None
    if len(optional) == 4:  # From 1.5 on the caller allocates the output.
        out = optional.pop(2)
        return out.copy_(causal_conv1d_fwd(x, weight, bias, *optional, silu))
    seq_idx, initial_states, final_states_out = optional + [None] * (3 - len(optional))
    has_final_states = final_states_out is not None
    y = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, has_final_states, final_states_out, activation
    )
    return y[0] if has_final_states else y


def _compute_scan_inputs(
    xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor,
    delta_proj_weight: Tensor, A: Tensor, B: Tensor | None = None, C: Tensor | None = None,
    D: Tensor | None = None, delta_bias: Tensor | None = None, B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None, delta_softplus: bool = True, checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None, c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None, b_c_dt_rms_eps: float = 1e-6,
) -> list[Any]:  # fmt: skip
    """Return the arguments of `selective_scan` for xz (b, 2d, l): the input and the gate, stacked."""

    def normalize(x: Tensor, bias: Tensor | None, rms_weight: Tensor | None) -> Tensor:
        x = x if bias is None else x + bias
        return (x if rms_weight is None else rms_norm_fn(x, rms_weight, None, eps=b_c_dt_rms_eps)).mT

    x, z = xz.chunk(2, 1)
    u = causal_conv1d_ref(x, conv1d_weight[:, 0], conv1d_bias, activation="silu")
    projected = F.linear(u.mT, x_proj_weight)
    rank, state = delta_proj_weight.shape[1], A.shape[1]
    delta = normalize(F.linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    if B is None:
        B = normalize(projected[..., rank : rank + state], B_proj_bias, b_rms_weight)
    if C is None:
        C = normalize(projected[..., -state:], C_proj_bias, c_rms_weight)
    return [u, delta, A, B, C, D, z, delta_bias, delta_softplus]


def mamba_inner_fn_no_out_proj(*args: Any, **kwargs: Any) -> Tensor:
    """From Vim's fork: (b, d, l), before the output projection."""
    return selective_scan_fn(*_compute_scan_inputs(*args, **kwargs))


def mamba_inner_fn(
    xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor,
    delta_proj_weight: Tensor, out_proj_weight: Tensor, out_proj_bias: Tensor | None,
    *args: Any, **kwargs: Any,
) -> Tensor:  # fmt: skip
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    y = mamba_inner_fn_no_out_proj(xz, *weights, *args, **kwargs)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


def bimamba_inner_fn(
    xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor,
    delta_proj_weight: Tensor, out_proj_weight: Tensor, out_proj_bias: Tensor | None,
    A: Tensor, A_b: Tensor, *args: Any, **kwargs: Any,
) -> Tensor:  # fmt: skip
    """From Vim's fork: the same inputs scanned forwards with A and backwards with A_b."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    inputs = _compute_scan_inputs(xz, *weights, A, *args, **kwargs)
    backwards = [x.flip(-1) if isinstance(x, Tensor) and x.dim() > 2 else x for x in inputs]
    backwards[2] = A_b
    y = selective_scan_fn(*inputs) + selective_scan_fn(*backwards).flip(-1)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)
