"""The scan in plain tensor ops with a custom backward pass, for training without the kernel.

Autograd through the loop would keep several tensors and graph nodes for every step. Here a block of steps
is expanded at once, small enough to stay in cache, and the backward pass expands it again.
"""

from typing import Any, cast

import torch
from torch import Tensor

CPU_BLOCK_ELEMENTS = 1 << 18
GPU_BLOCK_ELEMENTS = 1 << 25
MIN_BLOCK_STEPS = 8


def run_recurrence(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `scan_op`, with the same arguments and results, differentiably."""
    (batch, channels, length), groups, state = u.shape, B.shape[1], A.shape[1]

    def to_time_major(x: Tensor) -> Tensor:
        return x.reshape(batch, groups, 1, -1, length).permute(4, 0, 1, 2, 3).contiguous()

    with torch.autocast(u.device.type, enabled=False):
        rates = A.reshape(groups, -1, state).mT.contiguous()
        result = _Recurrence.apply(
            to_time_major(delta * u), to_time_major(delta), rates, to_time_major(B), to_time_major(C)
        )
    y, last_state = cast(tuple[Tensor, Tensor], result)
    return y.reshape(length, batch, channels).permute(1, 2, 0), last_state.mT.reshape(batch, channels, state)


def _expand_block(drive: Tensor, delta: Tensor, A: Tensor, B: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decay and the state at every step of a block, each (steps, b, g, n, d/g)."""
    # exp is many times slower where its result is denormal, and a decay of 1e-26 is negligible.
    decays = (delta * A).clamp_(min=-60).exp_()
    states = B.mT * drive
    for decay, state in zip(decays, states, strict=True):
        start = state.addcmul_(decay, start)
    return decays, states


class _Recurrence(torch.autograd.Function):
    """drive, delta: (l, b, g, 1, d/g); A: (g, n, d/g); B, C: (l, b, g, 1, n)."""

    @staticmethod
    def forward(ctx: Any, drive: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Any:
        state = drive.new_zeros(drive.shape[1], *A.shape)
        block_elements = CPU_BLOCK_ELEMENTS if drive.is_cpu else GPU_BLOCK_ELEMENTS
        steps = max(MIN_BLOCK_STEPS, block_elements // state.numel())
        ctx.blocks = [slice(first, first + steps) for first in range(0, len(drive), steps)]
        y, starts = torch.empty_like(drive), []
        for block in ctx.blocks:
            starts.append(state)
            _, states = _expand_block(drive[block], delta[block], A, B[block], state)
            y[block] = (C[block].mT * states).sum(-2, keepdim=True)
            state = states[-1].clone()
        ctx.save_for_backward(drive, delta, A, B, C, *starts)
        return y, state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        y_grad, carried_grad = grads[0].contiguous(), grads[1]
        drive, delta, A, B, C, *starts = ctx.saved_tensors
        drive_grad, delta_grad, A_grad, B_grad, C_grad = map(torch.zeros_like, (drive, delta, A, B, C))
        for block, start in zip(reversed(ctx.blocks), reversed(starts), strict=True):
            decays, states = _expand_block(drive[block], delta[block], A, B[block], start)
            state_grads = C[block].mT * y_grad[block]
            step_grads, step_decays = state_grads.unbind(), decays.unbind()
            step_grads[-1].add_(carried_grad)
            for step in range(len(step_grads) - 1, 0, -1):
                step_grads[step - 1].addcmul_(step_decays[step], step_grads[step])
            C_grad[block] = (states * y_grad[block]).sum(-1).unsqueeze(-2)
            B_grad[block] = (state_grads * drive[block]).sum(-1).unsqueeze(-2)
            drive_grad[block] = (state_grads * B[block].mT).sum(-2, keepdim=True)
            exponent_grads = decays.mul_(state_grads)
            carried_grad = exponent_grads[0].clone()
            exponent_grads[0].mul_(start)
            exponent_grads[1:].mul_(states[:-1])
            delta_grad[block] = (exponent_grads * A).sum(-2, keepdim=True)
            A_grad += exponent_grads.mul_(delta[block]).sum((0, 1))
        return drive_grad, delta_grad, A_grad, B_grad, C_grad
