"""mamba-ssm's fused Mamba-2 kernel and its `Mamba2` layer, with upstream's argument and parameter names."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..chunk_op import chunk_scan
from .forward_passes import swiglu_fwd
from .kernels import causal_conv1d_fn
from .layers import FORK_HINT, sample_step_bias
from .norms import GatedRMSNorm, gated_rms_norm_fn
from .unsupported import raise_unsupported
from .updates import causal_conv1d_update


def mamba_chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
) -> Any:  # fmt: skip
    """The unfused entry point, which has fewer options and does not clamp `dt`."""
    options = {"dt_softplus": dt_softplus, "dt_limit": (-math.inf, math.inf)}
    return chunk_scan(x, dt, A, B, C, chunk_size, D, z, dt_bias, **options)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, dt_bias: Tensor, A: Tensor, D: Tensor,
    chunk_size: int, initial_states: Tensor | None = None, seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False,
    activation: str | None = "silu", rmsnorm_weight: Tensor | None = None, rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None, outproj_bias: Tensor | None = None, headdim: int | None = None,
    ngroups: int = 1, norm_before_gate: bool = True, *, conv_state: Tensor | None = None,
) -> Any:  # fmt: skip
    """Compute a Mamba-2 layer from its input projection on: convolution, scan, gated norm and projection.

    The last axis of `zxbcdt` (b, l, any) holds an optional gated MLP's two halves, then z, x, B, C and dt.
    `conv_state` is not upstream's: `Mamba2.step` passes the convolution's history, which is updated in place.
    """
    head_size = D.shape[1] if D.dim() == 2 else headdim
    if head_size is None:
        raise ValueError("mamba_split_conv1d_scan_combined needs headdim when D has shape (h,)")
    heads, conv_channels = A.shape[0], conv1d_weight.shape[0]
    channels = heads * head_size
    mlp_channels = zxbcdt.shape[2] - channels - conv_channels - heads
    *mlp_inputs, z, xBC, dt = zxbcdt.split(
        [mlp_channels] * bool(mlp_channels) + [channels, conv_channels, heads], 2
    )
    if conv_state is None:
        xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    else:
        xBC = causal_conv1d_update(xBC.mT, conv_state, conv1d_weight, conv1d_bias, activation).mT
    x, B, C = xBC.split([channels, *[(conv_channels - channels) // 2] * 2], 2)
    y, final_states = chunk_scan(
        x.unflatten(2, (heads, -1)), dt, A, B.unflatten(2, (ngroups, -1)), C.unflatten(2, (ngroups, -1)),
        D=D, dt_bias=dt_bias, initial_states=initial_states, seq_idx=seq_idx, dt_softplus=True,
        dt_limit=dt_limit, return_final_states=True,
    )  # fmt: skip
    y = y.flatten(2)
    if rmsnorm_weight is None:
        y = y * F.silu(z)
    else:
        y = gated_rms_norm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, channels // ngroups, norm_before_gate)
    if mlp_inputs:
        y = torch.cat([swiglu_fwd(mlp_inputs[0]), y], 2)
    y = y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)
    return (y, final_states) if return_final_states else y


class Mamba2(nn.Module):
    """Maps (b, l, d_model) to the same shape. It is used where mamba-ssm's own source is not installed."""

    def __init__(
        self, d_model: int, d_state: int = 128, d_conv: int = 4, conv_init: float | None = None,
        expand: int = 2, headdim: int = 64, d_ssm: int | None = None, ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16), D_has_hdim: bool = False, rmsnorm: bool = True,
        norm_before_gate: bool = False, dt_min: float = 0.001, dt_max: float = 0.1,
        dt_init_floor: float = 1e-4, dt_limit: tuple[float, float] = (0.0, math.inf), bias: bool = False,
        conv_bias: bool = True, chunk_size: int = 256, use_mem_eff_path: bool = True,
        layer_idx: int | None = None, process_group: Any = None, sequence_parallel: bool = True,
        device: Any = None, dtype: torch.dtype | None = None, **fork_options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if fork_options:
            raise_unsupported(f"Mamba2 with {fork_options}", FORK_HINT)
        if process_group is not None:
            raise_unsupported("Mamba2 with process_group", "Build the model without tensor parallelism")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.headdim, self.ngroups, self.dt_limit, self.chunk_size = headdim, ngroups, dt_limit, chunk_size
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.use_mem_eff_path, self.layer_idx = use_mem_eff_path, layer_idx
        self.activation, self.act = "silu", nn.SiLU()
        self.d_inner = expand * d_model
        self.d_ssm = self.d_inner if d_ssm is None else d_ssm
        self.nheads, remainder = divmod(self.d_ssm, headdim)
        if remainder:
            raise ValueError(f"Mamba2 needs headdim={headdim} to divide d_ssm={self.d_ssm}")

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        projection_channels = 2 * ngroups * d_state
        channels = self.d_ssm + projection_channels
        self.in_proj = nn.Linear(
            d_model, 2 * self.d_inner + projection_channels + self.nheads, bias, **factory
        )
        self.conv1d = nn.Conv1d(channels, channels, d_conv, 1, d_conv - 1, 1, channels, conv_bias, **factory)
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.dt_bias = nn.Parameter(
            sample_step_bias(self.nheads, dt_min, dt_max, dt_init_floor).to(**factory)
        )
        self.A_log = nn.Parameter(torch.empty(self.nheads).uniform_(*A_init_range).log().to(**factory))
        self.D = nn.Parameter(torch.ones(self.d_ssm if D_has_hdim else self.nheads, device=device))
        if rmsnorm:
            self.norm = GatedRMSNorm(self.d_ssm, 1e-5, self.d_ssm // ngroups, norm_before_gate, **factory)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, **factory)

    def forward(
        self, u: Tensor, seqlen: int | None = None, seq_idx: Tensor | None = None, cu_seqlens: Any = None,
        inference_params: Any = None,
    ) -> Tensor:  # fmt: skip
        if inference_params is not None:
            raise_unsupported("Mamba2 with inference_params", "Call its step method with explicit states")
        if seqlen is not None:
            return self.forward(u.unflatten(0, (-1, seqlen)), seq_idx=seq_idx).flatten(0, 1)
        return self._mix_tokens(u, seq_idx=seq_idx, dt_limit=self.dt_limit)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, ...]:
        """Process one token (b, 1, d_model), and return its output and both states, updated in place."""
        # Upstream's step ignores dt_limit too.
        y, final_states = self._mix_tokens(
            hidden_states, conv_state=conv_state, initial_states=ssm_state, return_final_states=True
        )
        return y, conv_state, ssm_state.copy_(final_states)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the zero states with which `step` starts a sequence."""
        shapes = (self.conv1d.in_channels, self.d_conv), (self.nheads, self.headdim, self.d_state)
        conv_state, ssm_state = (self.conv1d.weight.new_zeros(batch_size, *x, dtype=dtype) for x in shapes)
        return conv_state, ssm_state

    def _mix_tokens(self, u: Tensor, **options: Any) -> Any:
        if self.rmsnorm:
            options |= {"rmsnorm_weight": self.norm.weight, "rmsnorm_eps": self.norm.eps}
        A = -self.A_log.float().exp()
        return mamba_split_conv1d_scan_combined(
            self.in_proj(u), self.conv1d.weight[:, 0], self.conv1d.bias, self.dt_bias, A,
            self.D.reshape(self.nheads, -1) if self.D_has_hdim else self.D, self.chunk_size,
            outproj_weight=self.out_proj.weight, outproj_bias=self.out_proj.bias, headdim=self.headdim,
            ngroups=self.ngroups, norm_before_gate=self.norm_before_gate, **options,
        )  # fmt: skip


class Mamba2Simple(Mamba2):
    """`Mamba2` with other defaults, and optionally a learned initial state."""

    def __init__(
        self, d_model: int, d_state: int = 64, d_conv: int = 4, conv_init: float | None = None,
        expand: int = 2, headdim: int = 128, *, learnable_init_states: bool = False,
        activation: str = "swish", **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(d_model, d_state, d_conv, conv_init, expand, headdim, **options)
        self.learnable_init_states, self.activation = learnable_init_states, activation
        if learnable_init_states:
            self.init_states = nn.Parameter(self.A_log.new_zeros(self.nheads, headdim, d_state))

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        states = self.init_states.expand(u.shape[0], -1, -1, -1) if self.learnable_init_states else None
        options = {"seq_idx": seq_idx, "dt_limit": self.dt_limit, "activation": self.activation}
        return self._mix_tokens(u, initial_states=states, **options)
