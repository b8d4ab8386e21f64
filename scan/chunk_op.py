"""`chunk_scan`, and the opaque op that represents its recurrence in a captured graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels.schema import MIN_LOG_DECAY
from .lowerings.matmul import scan_with_matmuls


@torch.library.custom_op("tumamba::chunk_scan", mutates_args=())
def chunk_scan_op(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The bare recurrence of Mamba-2, forward only. `scan_with_matmuls` documents the arguments."""
    y, final_states = scan_with_matmuls(x, dt, log_decay, B, C, initial_states)
    return y.contiguous(), final_states.contiguous()


@chunk_scan_op.register_fake
def _(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], *x.shape[2:], B.shape[3])


def run_recurrence(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute `chunk_scan_op` for any `log_decay`: as that op under torch.export, and else with gradients."""
    inputs = (
        x,
        dt,
        log_decay.clamp(min=MIN_LOG_DECAY),
        B,
        C,
        *([] if initial_states is None else [initial_states]),
    )
    if torch.compiler.is_exporting():
        return chunk_scan_op(*inputs)
    with torch.autocast(x.device.type, enabled=False):
        return scan_with_matmuls(*inputs)


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 256,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute mamba-ssm's `mamba_chunk_scan_combined` on any device, with gradients.

    state[t] = exp(dt[t] A) state[t-1] + dt[t] x[t] B[t], and y[t] = (state[t] C[t] + D x[t]) silu(z[t]).

    Args:
        x: The input, (b, l, h, p).
        dt: The step sizes, (b, l, h).
        A: The decay rates, (h,).
        B: The input projection, (b, l, g, n), where g divides h.
        C: The output projection, with the shape of `B`.
        chunk_size: Ignored. It tunes the Triton kernel and does not affect the result.
        D: The skip weights, (h,) or (h, p).
        z: The gate, with the shape of `x`.
        dt_bias: Added to `dt` first, (h,).
        initial_states: The state before the first step, (b, h, p, n). The default is zero.
        seq_idx: Sequence numbers that start at 0, (b, l). The state is reset where they change.
        cu_seqlens: Ignored, as it is upstream without `return_varlen_states`.
        dt_softplus: Whether to apply softplus to `dt` after the bias.
        dt_limit: The range that `dt` is clamped to last.
        return_final_states: Whether to return the state after the last step too.
        return_varlen_states: Not supported.

    Returns:
        y with the shape and dtype of `x`; with `return_final_states`, also the float32 state (b, h, p, n).

    Raises:
        ValueError: If the shapes do not match, or `return_varlen_states` is set.
    """
    if return_varlen_states:
        raise ValueError(
            "chunk_scan does not support return_varlen_states=True. Pass each sequence as a row of the batch"
        )
    _check_shapes(
        x, B, dt=dt, A=A, C=C, D=D, z=z, dt_bias=dt_bias, initial_states=initial_states, seq_idx=seq_idx
    )
    input_dtype, compute_dtype = x.dtype, torch.promote_types(x.dtype, torch.float32)
    x, dt, A, B, C, *states = (
        tensor if tensor.dtype == compute_dtype else tensor.to(compute_dtype)
        for tensor in (x, dt, A, B, C, initial_states)
        if tensor is not None
    )
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    if not dt_softplus or dt_limit[0] > 0 or dt_limit[1] < math.inf:
        dt = dt.clamp(dt_limit[0], None if dt_limit[1] == math.inf else dt_limit[1])
    log_decay = dt * A
    if seq_idx is not None:
        is_boundary = seq_idx != F.pad(seq_idx[:, :-1], (1, 0))
        log_decay = log_decay + is_boundary[..., None].to(compute_dtype) * MIN_LOG_DECAY
    y, final_states = run_recurrence(x, dt, log_decay, B, C, *states)
    if D is not None:
        y = y + x * (D[:, None] if D.dim() == 1 else D)
    if z is not None:
        y = y * F.silu(z)
    y = (y if y.dtype == input_dtype else y.to(input_dtype)).contiguous()
    return (y, final_states) if return_final_states else y


def _check_shapes(x: Tensor, B: Tensor, **other_tensors: Tensor | None) -> None:
    if x.dim() != 4 or B.dim() != 4 or not x.numel() or B.shape[:2] != x.shape[:2] or x.shape[2] % B.shape[2]:
        raise ValueError(
            "chunk_scan expects a non-empty x of shape (b, l, h, p) and B of shape (b, l, g, n) with g "
            f"dividing h; received {tuple(x.shape)} and {tuple(B.shape)}"
        )
    batch, length, heads, head_size = x.shape
    allowed_shapes = {
        "dt": [(batch, length, heads)],
        "A": [(heads,)],
        "C": [tuple(B.shape)],
        "D": [(heads,), (heads, head_size)],
        "z": [tuple(x.shape)],
        "dt_bias": [(heads,)],
        "initial_states": [(batch, heads, head_size, B.shape[3])],
        "seq_idx": [(batch, length)],
    }
    for name, tensor in other_tensors.items():
        if tensor is not None and tuple(tensor.shape) not in allowed_shapes[name]:
            expected = " or ".join(map(str, allowed_shapes[name]))
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")
