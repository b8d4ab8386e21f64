"""mamba-ssm's single-input Mamba-3 kernel and its `Mamba3` layer, with upstream's names.

Upstream rounds the kernel's operands to bfloat16. These shims keep float32.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..chunk_op import run_recurrence
from .layers import sample_step_bias
from .norms import GatedRMSNorm
from .unsupported import raise_unsupported

ANGLE_CHUNK_STEPS = 32


def mamba3_siso_combined(
    Q: Tensor, K: Tensor, V: Tensor, ADT: Tensor, DT: Tensor, Trap: Tensor, Q_bias: Tensor, K_bias: Tensor,
    Angles: Tensor, D: Tensor | None = None, Z: Tensor | None = None,
    Input_States: tuple[Tensor, Tensor, Tensor, Tensor] | None = None, chunk_size: int = 64,
    return_final_states: bool = False, cu_seqlens: Tensor | None = None,
) -> Any:  # fmt: skip
    """Compute Mamba-3 as one Mamba-2 scan of rotated Q and K.

    The trapezoidal rule adds a token's K V to the state in two parts: one at its own step, and one at the
    next. The scan takes both at the next step, so the output adds the first part of its own token.

    Q, K: (b, l, g, n); V, Z: (b, l, h, p); ADT, DT, Trap: (b, h, l); biases: (h, n); Angles: (b, l, h, a).
    The states are the angles (b, h, a), the scan's (b, h, p, n), and the last K (b, h, n) and V (b, h, p).
    """
    if cu_seqlens is not None:
        raise_unsupported("mamba3_siso_combined with cu_seqlens", "Pass each sequence as a row of the batch")
    initial_angles, initial_states, last_key, last_value = Input_States or [None] * 4
    dt, log_decay, mix = DT.mT.float(), ADT.mT.float(), Trap.mT.float().sigmoid()
    turns = _accumulate_turns((Angles.float().tanh() * (dt * 0.5)[..., None]).flatten(2)).reshape(
        Angles.shape
    )
    if initial_angles is not None:
        turns = turns + initial_angles[:, None] * (1 / math.tau)
    angles = (turns - turns.floor()) * math.tau

    # Q and K have their pairs' first elements first, which changes no dot product and needs no strided op.
    pair_count, state_size = Angles.shape[3], Q.shape[3]
    order = [*range(0, 2 * pair_count, 2), *range(1, 2 * pair_count, 2), *range(2 * pair_count, state_size)]
    indices, inverse = (
        torch.tensor(x, device=Q.device) for x in (order, [order.index(i) for i in range(state_size)])
    )
    cos, sin, values = angles.cos(), angles.sin(), V.float()
    queries, keys = (
        _rotate_pairs(x.float(), bias, indices, cos, sin) for x, bias in ((Q, Q_bias), (K, K_bias))
    )
    if initial_states is not None and last_key is not None:
        initial_states, last_key = initial_states.index_select(3, indices), last_key.index_select(2, indices)

    own_weight = dt * mix
    weight = (_delay_by_one_step(own_weight, None) + dt - own_weight) * log_decay.exp()
    earlier_values, earlier_keys = _delay_by_one_step(values, last_value), _delay_by_one_step(keys, last_key)
    y, states = run_recurrence(earlier_values, weight, log_decay, earlier_keys, queries, initial_states)
    gain = (queries * keys).sum(3) * own_weight
    y = y + values * (gain if D is None else gain + D)[..., None]
    y = (y if Z is None else y * F.silu(Z)).to(V.dtype).contiguous()
    if not return_final_states:
        return y
    states = states + (values[:, -1] * own_weight[:, -1, :, None])[..., None] * keys[:, -1, :, None]
    return y, angles[:, -1], states.index_select(3, inverse), keys[:, -1].index_select(2, inverse), V[:, -1]


def _accumulate_turns(steps: Tensor) -> Tensor:
    """Sum (b, l, c) along l, less whole turns, which would cost float32's precision on a long sequence."""
    batch, length, channels = steps.shape
    chunk_count = length // ANGLE_CHUNK_STEPS + 2  # Never 1, which a dynamic size could not be.
    padded = F.pad(steps, (0, 0, 0, chunk_count * ANGLE_CHUNK_STEPS - length))
    sums = padded.reshape(batch, chunk_count, ANGLE_CHUNK_STEPS, channels).cumsum(2)
    totals = sums[:, :, -1:]
    totals = totals - (totals + 0.5).floor()
    return (sums + (totals.cumsum(1) - totals)).flatten(1, 2).narrow(1, 0, length)


def _rotate_pairs(x: Tensor, bias: Tensor, indices: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Give each head its group of x (b, l, g, n) plus its bias, in the order `indices`, and rotate it."""
    heads, groups, pair_count = len(bias), x.shape[2], cos.shape[3]
    x = x.index_select(3, indices)
    if 1 < groups < heads:
        x = x.index_select(2, torch.arange(heads, device=x.device) // (heads // groups))
    sizes = [pair_count, pair_count, x.shape[3] - 2 * pair_count]
    first, second, *rest = (x + bias.index_select(1, indices)).split([size for size in sizes if size], 3)
    return torch.cat([first * cos - second * sin, first * sin + second * cos, *rest], 3)


def _delay_by_one_step(x: Tensor, previous: Tensor | None) -> Tensor:
    first = torch.zeros_like(x[:, :1]) if previous is None else previous[:, None].float()
    return torch.cat([first, x], 1)[:, :-1]


class Mamba3(nn.Module):
    """Maps (b, l, d_model) to the same shape. It is used where mamba-ssm's own source is not installed."""

    def __init__(
        self, d_model: int, d_state: int = 128, expand: int = 2, headdim: int = 64, ngroups: int = 1,
        rope_fraction: float = 0.5, dt_min: float = 0.001, dt_max: float = 0.1, dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4, is_outproj_norm: bool = False, is_mimo: bool = False, mimo_rank: int = 4,
        chunk_size: int = 64, dropout: float = 0.0, layer_idx: int | None = None, n_layer: int | None = None,
        device: Any = None, dtype: torch.dtype | None = None, **ignored_options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if is_mimo:
            raise_unsupported("Mamba3 with is_mimo=True", "Only the single-input form is supported")
        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.A_floor, self.is_outproj_norm, self.layer_idx = A_floor, is_outproj_norm, layer_idx
        self.d_inner, self.num_rope_angles = int(expand * d_model), int(d_state * rope_fraction) // 2
        heads, remainder = divmod(self.d_inner, headdim)
        if remainder:
            raise ValueError(f"Mamba3 needs headdim={headdim} to divide expand * d_model={self.d_inner}")
        self.nheads = heads
        self.split_sizes = [*[self.d_inner] * 2, *[ngroups * d_state] * 2, *[heads] * 3, self.num_rope_angles]

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, sum(self.split_sizes), bias=False, **factory)
        self.dt_bias = nn.Parameter(sample_step_bias(heads, dt_min, dt_max, dt_init_floor).to(device))
        self.B_bias, self.C_bias = (
            nn.Parameter(torch.ones(heads, 1, d_state, device=device)) for _ in range(2)
        )
        self.B_norm, self.C_norm = (GatedRMSNorm(d_state, **factory) for _ in range(2))
        self.D = nn.Parameter(torch.ones(heads, device=device))
        if is_outproj_norm:
            self.norm = GatedRMSNorm(self.d_inner, group_size=headdim, **factory)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias=False, **factory)

    def forward(
        self, u: Tensor, seq_idx: Any = None, cu_seqlens: Tensor | None = None, inference_params: Any = None
    ) -> Tensor:
        """`seq_idx` is ignored, as it is upstream."""
        if inference_params is not None:
            raise_unsupported("Mamba3 with inference_params", "Pass Input_States to mamba3_siso_combined")
        z, x, B, C, dt, rates, mix, angles = self.in_proj(u).split(self.split_sizes, 2)
        dt = F.softplus(dt + self.dt_bias)
        log_decay = -F.softplus(rates.float()).clamp(min=self.A_floor) * dt
        y = mamba3_siso_combined(
            self.C_norm(C.unflatten(2, (-1, self.d_state))), self.B_norm(B.unflatten(2, (-1, self.d_state))),
            x.unflatten(2, (self.nheads, -1)), log_decay.mT, dt.mT, mix.mT, self.C_bias[:, 0],
            self.B_bias[:, 0], angles[:, :, None].expand(-1, -1, self.nheads, -1), self.D,
            None if self.is_outproj_norm else z.unflatten(2, (self.nheads, -1)), cu_seqlens=cu_seqlens,
        ).flatten(2)  # fmt: skip
        return self.out_proj(self.norm(y, z) if self.is_outproj_norm else y)
