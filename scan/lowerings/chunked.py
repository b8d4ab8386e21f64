"""The chunked lowering: rank 4 at most, no control flow, and a size that grows with log(length).

All chunks take their steps at once from a zero state, which gives what each adds to the state. Those sums
are propagated by the same method, and the chunks then take their steps again from their true initial states.

A decay over many steps is the exp of summed exponents, never a long product or a quotient. So no exponent
is positive, and fp16, which rounds the decay of one small step to 1, still decays at the right rate.

More shape letters: r rows (b times g), w channels in a row, s segments, k chunks in one, t steps in a chunk.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..shape import ScanShape, reshape_rates_by_row

# Longer chunks fuse into a kernel that exceeds the texture limit of LiteRT's GPU and gives wrong results.
CHUNK_STEPS = 8


def scan_in_chunks(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    segments: int = 1,
    chunks_last: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `scan_op`, with the same arguments and results.

    The sequence is divided into `segments` runs of chunks, which are scanned one after another.
    `chunks_last` makes the chunks the innermost axis, and not the channels. By default the longer one is.
    """
    shape = ScanShape.from_tensors(u, B)
    rows, width, length, size = shape.rows, shape.width, shape.length, shape.state
    steps = min(CHUNK_STEPS, length)
    chunks = -(-length // (segments * steps))
    padded_length = -(-length // steps) * steps

    # Runtimes broadcast one innermost run at a time, so a step is (r, n, w, k) or (k, r, n, w).
    chunks_last = chunks > width if chunks_last is None else chunks_last
    rates = reshape_rates_by_row(A, shape).unsqueeze(3 if chunks_last else 0)

    def split_steps(x: Tensor, *step_shape: int) -> list[Sequence[Tensor]]:
        # Padded steps have a delta of zero, and so leave the state as it is.
        x = F.pad(x, (0, padded_length - length)) if padded_length > length else x
        if chunks_last:
            x = x.reshape(-1, steps).T.reshape(steps * rows, *step_shape, -1)
            return [_split_by_size(segment, rows) for segment in _split_by_size(x, chunks, 3)]
        x = x.reshape(-1, padded_length).T.reshape(-1, steps * rows, *step_shape)
        return [_split_by_size(segment, rows, 1) for segment in _split_by_size(x, chunks)]

    def flatten_chunks(x: Tensor) -> Tensor:
        return x.flatten(0, 2).T if chunks_last else x.flatten(1)

    inputs = [split_steps(x, 1, width) for x in (delta, delta * u)] + [
        split_steps(x, size, 1) for x in (B, C)
    ]
    results, carried_state = [], None
    for deltas, xs, Bs, Cs in zip(*inputs, strict=True):
        # Runtimes keep this order of ops, in which each reads what the last one left in the cache.
        decays, drives, state = [], [], None
        for step, x, b in zip(deltas, xs, Bs, strict=True):
            decays.append(torch.exp(step * rates))
            drives.append(b * x)
            state = drives[-1] if state is None else decays[-1] * state + drives[-1]
        assert state is not None
        starts, carried_state = _carry_states(
            flatten_chunks(sum(deltas[1:], deltas[0]) * rates), flatten_chunks(state), carried_state
        )
        state, ys = (starts.T if chunks_last else starts).reshape(state.shape), []
        for decay, drive, c in zip(decays, drives, Cs, strict=True):
            state = decay * state + drive
            ys.append((c * state).sum(1 if chunks_last else 2, keepdim=True))
        results.append(torch.cat(ys, 0 if chunks_last else 1))

    y = (
        torch.cat(results, 3).reshape(steps, -1).T
        if chunks_last
        else torch.cat(results).reshape(padded_length, -1).T
    )
    y = y.reshape(shape.batch, shape.channels, padded_length)
    assert carried_state is not None
    last_state = carried_state.reshape(rows, size, width).transpose(1, 2).reshape(shape.batch, -1, size)
    return y[..., :length] if padded_length > length else y, last_state


def _split_by_size(x: Tensor, size: int, axis: int = 0) -> Sequence[Tensor]:
    return x.split(size, axis) if x.shape[axis] > size else [x]


def _carry_states(exponents: Tensor, drives: Tensor, initial_state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run h = exp(exponent) h + drive along the first axis of (l, any), from a state (1, any) or zero.

    Returns the state before each step, and after the last.
    """
    length, size = drives.shape
    steps = min(CHUNK_STEPS, length)
    chunks = -(-length // steps)

    def split_steps(x: Tensor) -> Sequence[Tensor]:
        x = F.pad(x, (0, 0, 0, chunks * steps - length)) if length % steps else x
        return _split_by_size(x.reshape(chunks, steps * size), size, 1)

    step_exponents, step_drives = split_steps(exponents), split_steps(drives)
    decays = [torch.exp(exponent) for exponent in step_exponents]

    def compute_states(state: Tensor | None) -> list[Tensor]:
        states = []
        for decay, drive in zip(decays, step_drives, strict=True):
            state = drive if state is None else decay * state + drive
            states.append(state)
        return states

    if chunks == 1:
        *states, last = compute_states(initial_state)
        if initial_state is None:
            # Padding, since LiteRT's GPU cannot concatenate a constant.
            return F.pad(torch.cat(states), (0, 0, 1, 0)) if states else last * 0, last
        return torch.cat([initial_state, *states]), last
    initial_state, last = _carry_states(
        sum(step_exponents[1:], step_exponents[0]), compute_states(None)[-1], initial_state
    )
    starts = torch.cat([initial_state, *compute_states(initial_state)[:-1]], 1).reshape(-1, size)
    return starts[:length] if length % steps else starts, last
