"""`selective_scan`, and the opaque op that represents its recurrence in a captured graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .cuda import find_kernel, is_kernel_compatible, run_kernel
from .recurrence import run_recurrence


@torch.library.custom_op("tumamba::scan", mutates_args=())
def scan_op(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """The bare recurrence, forward only.

    u, delta: (b, d, l); A: (d, n); B, C: (b, g, n, l). Returns y (b, d, l) and the last state (b, d, n).
    """
    y, last_state = run_recurrence(u, delta, A, B, C)
    return y.contiguous(), last_state.contiguous()


@scan_op.register_fake
def _(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), u.new_empty(u.shape[0], *A.shape)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute mamba-ssm's `selective_scan_fn` for real A on any device, with gradients.

    h[t] = exp(delta[t] A) h[t-1] + delta[t] B[t] u[t], and y[t] = (C[t] h[t] + D u[t]) silu(z[t]).

    Args:
        u: The input, (b, d, l).
        delta: The step sizes, (b, d, l).
        A: The decay rates, (d, n).
        B: The input projection: (d, n), (b, n, l), or (b, g, n, l) where g divides d.
        C: The output projection, in any of the shapes that `B` may have.
        D: The skip weights, (d,).
        z: The gate, (b, d, l).
        delta_bias: Added to `delta` first, (d,).
        delta_softplus: Whether to apply softplus to `delta` after the bias.
        return_last_state: Whether to return the state after the last step too.

    Returns:
        y (b, d, l) in the dtype of `u`; with `return_last_state`, also the last state (b, d, n).

    Raises:
        ValueError: If the shapes do not match, or `A` is complex.
    """
    _check_shapes(u, delta, A, B, C)
    exporting = torch.compiler.is_exporting()
    if u.is_cuda and not exporting and is_kernel_compatible(u, A, B, C) and (kernel := find_kernel()):
        result = run_kernel(kernel, u, delta, A, B, C, D, z, delta_bias, delta_softplus)
        return result if return_last_state else result[0]

    # As in the kernel, half-precision inputs are scanned in float32.
    input_dtype, compute_dtype = u.dtype, torch.promote_types(u.dtype, torch.float32)
    u, delta, A, B, C = (x if x.dtype == compute_dtype else x.to(compute_dtype) for x in (u, delta, A, B, C))
    if delta_bias is not None:
        delta = delta + delta_bias[:, None]
    if delta_softplus:
        delta = F.softplus(delta)
    y, last_state = (scan_op if exporting else run_recurrence)(u, delta, A, *_broadcast_groups(B, C, u))
    if D is not None:
        y = y + u * D[:, None]
    if z is not None:
        y = y * F.silu(z)
    y = y if y.dtype == input_dtype else y.to(input_dtype)
    return (y, last_state) if return_last_state else y


def _broadcast_groups(B: Tensor, C: Tensor, u: Tensor) -> list[Tensor]:
    """Return B and C as (b, g, n, l) with the same g. A constant one has a group for each channel."""

    def expand_to_rank_four(x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None, :, :, None].expand(u.shape[0], -1, -1, u.shape[2])
        return x[:, None] if x.dim() == 3 else x

    pair = [expand_to_rank_four(B), expand_to_rank_four(C)]
    groups = math.lcm(*(x.shape[1] for x in pair))
    return [x if x.shape[1] == groups else x.repeat_interleave(groups // x.shape[1], 1) for x in pair]


def _check_shapes(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> None:
    if A.is_complex():
        raise ValueError(f"selective_scan expects a real A; received dtype {A.dtype}")
    if u.dim() != 3 or delta.shape != u.shape or A.dim() != 2 or A.shape[0] != u.shape[1] or not u.numel():
        raise ValueError(
            "selective_scan expects non-empty u and delta of shape (b, d, l) and A of shape (d, n); "
            f"received {tuple(u.shape)}, {tuple(delta.shape)} and {tuple(A.shape)}"
        )
    (batch, channels, length), state = u.shape, A.shape[1]
    for name, x in (("B", B), ("C", C)):
        groups = x.shape[1] if x.dim() == 4 else 1
        shapes = (channels, state), (batch, state, length), (batch, groups, state, length)
        # Comparing shapes of different ranks would constrain symbolic sizes.
        if not any(len(shape) == x.dim() and x.shape == shape for shape in shapes) or channels % groups:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected {shapes[0]}, {shapes[1]}, "
                f"or ({batch}, g, {state}, {length}) with g dividing {channels}"
            )
