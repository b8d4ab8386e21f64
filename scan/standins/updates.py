"""The single-step kernels behind `step`. Like the kernels, these update the state in place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import causal_conv1d_ref
from .unsupported import raise_unsupported

INDEXED_STATE_HINT = "Pass one state for each row of the batch"


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    cache_seqlens: Any = None, conv_state_indices: Any = None,
) -> Tensor:  # fmt: skip
    """x: (b, d) or (b, d, l); conv_state: past inputs, (b, d, width - 1 or more); weight: (d, width)."""
    if cache_seqlens is not None or conv_state_indices is not None:
        raise_unsupported("causal_conv1d_update with cache_seqlens or conv_state_indices", INDEXED_STATE_HINT)
    steps = x.unsqueeze(2) if x.dim() == 2 else x
    history = conv_state[..., conv_state.shape[2] - weight.shape[1] + 1 :]
    y = causal_conv1d_ref(steps, weight, bias, history, activation=activation)
    conv_state.copy_(torch.cat([conv_state, steps], 2)[..., steps.shape[2] :])
    return y.squeeze(2) if x.dim() == 2 else y


def selective_state_update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
    state_batch_indices: Any = None,
) -> Tensor:  # fmt: skip
    """state: (b, d, n) or (b, h, p, n); x, dt, z: without n; A: without b; B, C: (b, n) or (b, g, n)."""
    if state_batch_indices is not None:
        raise_unsupported("selective_state_update with state_batch_indices", INDEXED_STATE_HINT)
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    batch, state_size = state.shape[0], state.shape[-1]
    groups = 1 if B.dim() == 2 else B.shape[1]
    B, C = B.reshape(batch, groups, 1, state_size), C.reshape(batch, groups, 1, state_size)
    decayed_state = (state * torch.exp(dt.unsqueeze(-1) * A)).reshape(batch, groups, -1, state_size)
    new_state = decayed_state + (dt * x).reshape(batch, groups, -1, 1) * B
    state.copy_(new_state.reshape(state.shape))
    y = (new_state * C).sum(3).reshape(x.shape)
    y = y if D is None else y + x * D
    return (y if z is None else y * F.silu(z)).to(x.dtype)
