"""The scans as plain float64 loops: the slow references that every other form is compared with."""

import torch
from torch import Tensor


def compute_reference_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `scan_op`, with the same arguments and results, in float64."""
    (batch, channels, length), groups = u.shape, B.shape[1]

    def to_time_major(x: Tensor) -> Tensor:
        return x.reshape(batch, groups, 1, -1, length).movedim(-1, 0).contiguous().double()

    A = A.double().reshape(groups, channels // groups, -1).mT.contiguous()
    state, y = A.new_zeros(batch, *A.shape), []  # (b, g, n, d/g)
    for u_t, delta_t, B_t, C_t in zip(
        to_time_major(u), to_time_major(delta), to_time_major(B), to_time_major(C), strict=True
    ):
        state = torch.exp(delta_t * A) * state + B_t.mT * (delta_t * u_t)
        y.append(C_t @ state)
    return torch.stack(y).reshape(length, batch, channels).movedim(0, -1), state.mT.flatten(1, 2)


def compute_reference_chunk_scan(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute `chunk_scan_op`, with the same arguments and results, in float64."""
    x, dt, decay = x.double(), dt.double()[..., None], log_decay.double().exp()[..., None, None]
    B, C = (tensor.double().repeat_interleave(x.shape[2] // B.shape[2], 2) for tensor in (B, C))
    state, y = 0.0 if initial_states is None else initial_states.double(), []  # (b, h, p, n)
    for t in range(x.shape[1]):
        state = decay[:, t] * state + (dt[:, t] * x[:, t])[..., None] * B[:, t, :, None]
        y.append((state @ C[:, t, ..., None])[..., 0])
    return torch.stack(y, 1), torch.as_tensor(state)
