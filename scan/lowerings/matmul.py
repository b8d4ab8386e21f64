"""The lowering of Mamba-2's scan to matrix products: rank 4 at most, and no control flow.

Within a chunk the output is a masked (t, t) matrix times the input. Each chunk also adds to the state, and a
(k, k) matrix of decays carries those additions to the later chunks of its segment. Segments run in sequence,
which keeps their states in cache.

Every decay is the exp of a direct sum of log decays, computed as a product with a constant 0/1 matrix. The
usual difference of two cumulative sums cancels: it loses 1e-4 in fp32 after large steps, and fails in fp16.

More shape letters: r rows (b times g), m heads in a group, k chunks in a segment, t steps in a chunk.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Longer chunks cost more for each step, and carry fewer states: they suit heads with large states.
SHORT_CHUNK_STEPS, LONG_CHUNK_STEPS = 16, 32
LARGE_HEAD_STATE_ELEMENTS = 1024
SEGMENT_STATE_ELEMENTS = 1 << 17
MIN_SEGMENT_CHUNKS, MAX_SEGMENT_CHUNKS = 4, 32
# Each segment is about 50 ops. Past this many, segments grow instead.
PREFERRED_MAX_SEGMENTS = 32


def scan_with_matmuls(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute state[t] = exp(log_decay[t]) state[t-1] + dt[t] x[t] B[t] and y[t] = state[t] C[t].

    Args:
        x: The input, (b, l, h, p).
        dt: The step sizes, (b, l, h).
        log_decay: (b, l, h), at least `MIN_LOG_DECAY`.
        B: The input projection, (b, l, g, n).
        C: The output projection, (b, l, g, n).
        initial_states: The state before the first step, (b, h, p, n). The default is zero.

    Returns:
        y (b, l, h, p) and the final state (b, h, p, n).
    """
    (batch, length, heads, head_size), (groups, state_size) = x.shape, B.shape[2:]
    rows, group_heads = batch * groups, heads // groups
    chunk_steps, segment_steps = _choose_step_counts(length, batch * heads, head_size * state_size)

    def split_segments(tensor: Tensor) -> Sequence[Tensor]:
        """(b, l, g m, w) to segments of (m, r k, t, w). Padded steps neither decay nor add to the state."""
        segments = []
        for segment in tensor.split(segment_steps, 1) if length > segment_steps else [tensor]:
            if missing_steps := -segment.shape[1] % chunk_steps:
                segment = F.pad(segment, (0, 0, 0, 0, 0, missing_steps))
            segment = _swap_leading_axes(segment.transpose(1, 2), rows, tensor.shape[2] // groups)
            segments.append(segment.reshape(segment.shape[0], -1, chunk_steps, tensor.shape[3]))
        return segments

    state, outputs = None, []
    if initial_states is not None:
        state = _swap_leading_axes(initial_states.transpose(2, 3), rows, group_heads).reshape(
            group_heads * rows, 1, -1
        )
    for inputs in zip(*map(split_segments, (x, dt.unsqueeze(3), log_decay.unsqueeze(3), B, C)), strict=True):
        y, state = _scan_segment(*inputs, state=state, rows=rows)
        y = _swap_leading_axes(y, group_heads, rows).reshape(batch, heads, -1, head_size)
        outputs.append(y.transpose(1, 2))
    assert state is not None
    y = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    state = _swap_leading_axes(state, group_heads, rows).reshape(batch, heads, state_size, head_size)
    return y[:, :length] if length % chunk_steps else y, state.transpose(2, 3)


def _choose_step_counts(length: int, head_count: int, head_state_elements: int) -> tuple[int, int]:
    """Return the number of steps in a chunk and in a segment."""
    is_large = head_state_elements >= LARGE_HEAD_STATE_ELEMENTS
    chunk_steps = min(length, LONG_CHUNK_STEPS if is_large else SHORT_CHUNK_STEPS)
    chunk_count = max(
        MIN_SEGMENT_CHUNKS,
        SEGMENT_STATE_ELEMENTS // (head_count * head_state_elements),
        -(-length // (chunk_steps * PREFERRED_MAX_SEGMENTS)),
    )
    return chunk_steps, chunk_steps * min(chunk_count, MAX_SEGMENT_CHUNKS)


def _swap_leading_axes(tensor: Tensor, outer: int, inner: int) -> Tensor:
    """View `tensor` as (outer, inner, rest) and return (inner, outer, rest), copying only if needed."""
    if outer == 1 or inner == 1:
        return tensor.reshape(inner, outer, -1)
    return tensor.reshape(outer, inner, -1).transpose(0, 1)


def _scan_segment(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, state: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    """Return y (m r k, t, p) and the state after the segment (m r, 1, n p).

    x: (m, r k, t, p); dt, log_decay: (m, r k, t, 1); B, C: (1, r k, t, n); state: (m r, 1, n p) or None.
    """
    (group_heads, row_chunks, steps, head_size), state_size = x.shape, B.shape[3]
    chunks = row_chunks // rows
    x, dt = x.flatten(0, 1), dt.reshape(group_heads, row_chunks, 1, steps)
    B = B.transpose(2, 3)

    def sum_log_decays(starts: range, ends: range) -> Tensor:
        return _sum_intervals(log_decay.reshape(1, -1, steps), starts, ends).reshape(
            group_heads, row_chunks, len(ends), len(starts)
        )

    # Boundary i lies before step i, so step i reads and writes the state at boundary i + 1.
    first, each, last = range(1), range(1, steps + 1), range(steps, steps + 1)
    scores = torch.bmm(C.flatten(0, 1), B.flatten(0, 1)) * _create_causal_mask(x, each, each)
    weights = sum_log_decays(each, each).exp() * scores.unsqueeze(0) * dt
    y = torch.bmm(weights.flatten(0, 1), x)
    additions = torch.bmm((B * (sum_log_decays(each, last).exp() * dt)).flatten(0, 1), x)
    additions = additions.reshape(group_heads * rows, chunks, -1)
    if state is None and chunks == 1:
        return y, additions

    chunk_log_decays = sum_log_decays(first, last).reshape(1, -1, chunks)
    sources = range(1 if state is None else 0, chunks + 1)
    additions = additions if state is None else torch.cat([state, additions], 1)

    def carry_states(boundaries: range) -> Tensor:
        decays = _sum_intervals(chunk_log_decays, sources, boundaries).exp()
        decays = decays.reshape(-1, len(boundaries), len(sources))
        return torch.bmm(decays * _create_causal_mask(x, sources, boundaries), additions)

    chunk_states = carry_states(range(chunks)).reshape(-1, state_size, head_size)
    y = y + torch.bmm((C * sum_log_decays(first, each).exp()).flatten(0, 1), chunk_states)
    return y, carry_states(range(chunks, chunks + 1))


def _sum_intervals(values: Tensor, starts: range, ends: range) -> Tensor:
    """Sum values (1, any, size) over [start, end) for every end and start: (1, any, ends times starts)."""
    return torch.bmm(values, _create_constant(_get_interval_matrix(values.shape[2], starts, ends), values))


@functools.cache
def _get_interval_matrix(size: int, starts: range, ends: range) -> np.ndarray:
    index, end, start = np.ix_(range(size), ends, starts)
    return ((start <= index) & (index < end)).reshape(1, size, -1).astype(np.float32)


def _create_causal_mask(like: Tensor, starts: range, ends: range) -> Tensor:
    """Return (1, ends, starts), with 1 where start <= end."""
    return _create_constant(np.greater_equal.outer(ends, starts)[None].astype(np.float32), like)


def _create_constant(values: np.ndarray, like: Tensor) -> Tensor:
    # To a recorder, meta tensors are the graph's values and CPU tensors are its constants.
    return torch.tensor(values, dtype=like.dtype, device="cpu" if like.is_meta else like.device)
