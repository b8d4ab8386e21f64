"""The lowering to ONNX's `Scan` op: one pass, whose state stays in cache however long the sequence."""

import torch
from torch import Tensor

from ..shape import ScanShape, reshape_rates_by_row


@torch.library.custom_op("tumamba::steps", mutates_args=())
def steps_op(delta: Tensor, drive: Tensor, B: Tensor, C: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    """Represents the `Scan` node, so only ONNX can run it.

    With r rows of w channels, delta, drive: (l, r, 1, w); B: (l, r, n, 1); C: (l, r, 1, n); A: (r, n, w).
    """
    raise NotImplementedError("the scan lowering runs only in ONNX")


@steps_op.register_fake
def _(delta: Tensor, drive: Tensor, B: Tensor, C: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    return drive.new_empty(drive.shape), drive.new_empty(drive.shape[1], *A.shape[1:])


def scan_with_onnx_loop(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `scan_op`, with the same arguments and results."""
    shape = ScanShape.from_tensors(u, B)

    def to_time_major(x: Tensor, *step_shape: int) -> Tensor:
        # A transpose of two axes takes ONNX Runtime's fast path.
        return x.reshape(-1, shape.length).T.reshape(shape.length, shape.rows, *step_shape)

    step = to_time_major(delta, 1, -1)
    y, last_state = steps_op(
        step,
        step * to_time_major(u, 1, -1),
        to_time_major(B, -1, 1),
        to_time_major(C, 1, -1),
        reshape_rates_by_row(A, shape),
    )
    last_state = last_state.transpose(1, 2).reshape(shape.batch, -1, shape.state)
    return y.reshape(shape.length, -1).T.reshape(u.shape), last_state
