"""mamba-ssm's `Mamba` and `Block`, with its argument and parameter names so that its checkpoints load."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels import mamba_inner_fn_no_out_proj
from .unsupported import raise_unsupported
from .updates import causal_conv1d_update, selective_state_update

FORK_HINT = (
    "It belongs to a fork of mamba-ssm: put the directory that contains the fork's mamba_ssm on PYTHONPATH"
)


def sample_step_bias(size: int, dt_min: float, dt_max: float, dt_init_floor: float) -> Tensor:
    """Return a bias whose softplus is log-uniform over [dt_min, dt_max], and at least `dt_init_floor`."""
    steps = torch.empty(size).uniform_(math.log(dt_min), math.log(dt_max)).exp()
    return steps.clamp(min=dt_init_floor).expm1().log()


class Mamba(nn.Module):
    """Maps (b, l, d_model) to the same shape. `bimamba_type="v2"` adds Vim's backward branch."""

    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: float = 2, dt_rank: Any = "auto",
        dt_min: float = 0.001, dt_max: float = 0.1, dt_init: str = "random", dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4, conv_bias: bool = True, bias: bool = False, use_fast_path: bool = True,
        layer_idx: int | None = None, device: Any = None, dtype: torch.dtype | None = None,
        bimamba_type: str = "none", if_divide_out: bool = False, **fork_options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        unknown_options = {name: value for name, value in fork_options.items() if value is not None}
        if bimamba_type not in ("none", "v2"):
            unknown_options["bimamba_type"] = bimamba_type
        if unknown_options:
            raise_unsupported(f"Mamba with {unknown_options}", FORK_HINT)
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.use_fast_path, self.layer_idx = use_fast_path, layer_idx
        self.bimamba_type, self.if_divide_out = bimamba_type, if_divide_out
        self.d_inner = inner = int(expand * d_model)
        self.dt_rank = rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.activation, self.act = "silu", nn.SiLU()

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **factory)
        for branch in ("", "_b") if bimamba_type == "v2" else ("",):
            conv = nn.Conv1d(inner, inner, d_conv, 1, d_conv - 1, groups=inner, bias=conv_bias, **factory)
            x_proj = nn.Linear(inner, rank + 2 * d_state, False, **factory)
            dt_proj = nn.Linear(rank, inner, **factory)
            with torch.no_grad():
                bound = dt_scale / math.sqrt(rank)
                dt_proj.weight.uniform_(bound if dt_init == "constant" else -bound, bound)
                dt_proj.bias.copy_(sample_step_bias(inner, dt_min, dt_max, dt_init_floor))
            vars(dt_proj.bias)["_no_reinit"] = True  # Callers' initialisers look for this.
            rates = torch.arange(1.0, d_state + 1, device=device).repeat(inner, 1)
            self.add_module(f"conv1d{branch}", conv)
            self.add_module(f"x_proj{branch}", x_proj)
            self.add_module(f"dt_proj{branch}", dt_proj)
            self.register_parameter(f"A{branch}_log", nn.Parameter(rates.log()))
            self.register_parameter(f"D{branch}", nn.Parameter(torch.ones(inner, device=device)))
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        if inference_params is not None:
            raise_unsupported("Mamba with inference_params", "Call its step method with explicit states")
        xz = self.in_proj(hidden_states).mT
        y = self._scan_branch(xz, "")
        if self.bimamba_type == "v2":
            y = y + self._scan_branch(xz.flip(-1), "_b").flip(-1)
            y = y / 2 if self.if_divide_out else y
        return self.out_proj(y.mT)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, ...]:
        """Process one token (b, 1, d_model), and return its output and both states, updated in place."""
        if hidden_states.shape[1] != 1:
            raise ValueError(
                f"Mamba.step expects shape (b, 1, d_model); received {tuple(hidden_states.shape)}"
            )
        conv, x_proj, dt_proj, A_log, D = self._get_branch_members("")
        x, z = self.in_proj(hidden_states[:, 0]).chunk(2, 1)
        x = causal_conv1d_update(x, conv_state, conv.weight[:, 0], conv.bias, "silu")
        dt, B, C = x_proj(x).split([self.dt_rank, self.d_state, self.d_state], 1)
        dt, A = F.linear(dt, dt_proj.weight), -A_log.float().exp()
        y = selective_state_update(ssm_state, x, dt, A, B, C, D, z, dt_proj.bias, dt_softplus=True)
        return self.out_proj(y)[:, None], conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **options: Any
    ) -> tuple[Tensor, ...]:
        """Return the zero states with which `step` starts a sequence."""
        weight, sizes = self.in_proj.weight, (self.d_conv, self.d_state)
        return tuple(weight.new_zeros(batch_size, self.d_inner, size, dtype=dtype) for size in sizes)

    def _get_branch_members(self, branch: str) -> list[Any]:
        names = "conv1d{}", "x_proj{}", "dt_proj{}", "A{}_log", "D{}"
        return [getattr(self, name.format(branch)) for name in names]

    def _scan_branch(self, xz: Tensor, branch: str) -> Tensor:
        conv, x_proj, dt_proj, A_log, D = self._get_branch_members(branch)
        weights = conv.weight, conv.bias, x_proj.weight, dt_proj.weight
        return mamba_inner_fn_no_out_proj(xz, *weights, -A_log.float().exp(), D=D, delta_bias=dt_proj.bias)


class Block(nn.Module):
    """Add, norm, mix; then the same around an MLP. Returns the output and the residual not yet added."""

    def __init__(
        self, dim: int, mixer_cls: Callable[..., nn.Module], mlp_cls: Callable[..., nn.Module],
        norm_cls: Callable[..., nn.Module] = nn.LayerNorm, fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer, self.mlp = norm_cls(dim), mixer_cls(dim), None
        if mlp_cls is not nn.Identity:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: Any = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        total = hidden_states if residual is None else hidden_states + residual
        total = total.float() if self.residual_in_fp32 else total
        y = self.mixer(self.norm(total.to(hidden_states.dtype)), inference_params=inference_params, **options)
        if self.mlp is not None:
            total = y + total
            y = self.mlp(self.norm2(total.to(y.dtype)))
        return y, total


class BlockWithoutMlp(Block):
    """`Block` as version 1 had it, in `mamba_simple`."""

    def __init__(self, dim: int, mixer_cls: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, *args, **kwargs)
