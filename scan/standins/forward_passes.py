"""mamba-ssm's private forward functions, from which derived work builds its own fused autograd functions.

Results that only a backward kernel reads are NaN, so that a model that uses them fails verification.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..chunk_op import chunk_scan
from .norms import gated_norm_fn
from .unsupported import raise_unsupported


def chunk_scan_fwd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None, cu_seqlens: Any = None, dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """`_mamba_chunk_scan_combined_fwd`: y, y before the gate, three workspaces, and the final state."""
    if cu_seqlens is not None:
        raise_unsupported("A Mamba-2 scan with cu_seqlens", "Pass each sequence as a row of the batch")
    y, final_states = chunk_scan(
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D,
        None,
        dt_bias,
        initial_states,
        seq_idx,
        None,
        dt_softplus,
        dt_limit,
        True,
    )
    outputs = (y, None) if z is None else (y * F.silu(z), y)
    return *outputs, *[x.new_full((), torch.nan)] * 3, final_states


def gated_norm_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, z: Tensor | None = None,
    out: Tensor | None = None, group_size: int | None = None, norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """`layernorm_gated._layer_norm_fwd`: the output, and two workspaces."""
    y = gated_norm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm)
    workspace = x.new_full((), torch.nan)
    return y if out is None else out.copy_(y), None if is_rms_norm else workspace, workspace


def swiglu_fwd(xy: Tensor, out: Tensor | None = None) -> Tensor:
    """`k_activations._swiglu_fwd` and `swiglu`: silu(x) y for the two halves of the last axis."""
    x, y = xy.chunk(2, -1)
    return F.silu(x) * y if out is None else out.copy_(F.silu(x) * y)
