"""The body of Mamba-1's fused op: what any runtime without the kernel library runs."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ....scan.kernels.schema import SELECTIVE_SCAN
from ....scan.lowerings import LOWERINGS
from ....scan.lowerings.chunked import CHUNK_STEPS
from ....scan.shape import ScanShape
from .fused_ops import FusedOp, compute_softplus

MIN_INNERMOST_WIDTH = 64


class FusedScan(FusedOp):
    signature = SELECTIVE_SCAN

    def __init__(
        self,
        lowering: str,
        delta_softplus: bool,
        channels_first: bool,
        sum_groups: bool,
        returns_state: bool,
        order: np.ndarray | None,
    ) -> None:
        super().__init__()
        self.lowering, self.returns_state, self.order = lowering, returns_state, order
        self.delta_softplus, self.channels_first, self.sum_groups = delta_softplus, channels_first, sum_groups

    def compute_output_shapes(self, shape: ScanShape) -> list[tuple[int, ...]]:
        groups = 1 if self.sum_groups else shape.groups
        y = (
            (shape.batch, groups * shape.width, shape.length)
            if self.channels_first
            else (shape.batch, shape.length, groups, shape.width)
        )
        return [y, (shape.batch, shape.groups, shape.state, shape.width)][: 1 + self.returns_state]

    def forward(
        self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
        delta_weight: Tensor | None, delta_bias: Tensor | None, D: Tensor | None, z: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        (groups, state, width), batch = A.shape, len(u)
        length = u.shape[3 if self.channels_first else 1]
        # Runtimes broadcast one innermost run at a time, so narrow operands go channels first.
        is_narrow = self.lowering == "chunked" and width < min(MIN_INNERMOST_WIDTH, length // CHUNK_STEPS)
        steps_first = not self.channels_first and not is_narrow
        sequences = [self._gather_steps(x, groups) for x in (u, delta, B, C)]
        if is_narrow and not self.channels_first:
            sequences = [_move_steps_last(x) for x in sequences]
        u, delta, B, C = sequences
        channel_shape = (groups, width) if steps_first else (groups, width, 1)
        if delta_weight is not None and steps_first:
            by_group = delta.reshape(-1, groups, delta.shape[3]).transpose(0, 1)
            delta = torch.bmm(by_group, delta_weight).transpose(0, 1).reshape(u.shape)
        elif delta_weight is not None:
            delta = torch.bmm(torch.cat([delta_weight.mT] * batch), delta.flatten(0, 1)).reshape(u.shape)
        if delta_bias is not None:
            delta = delta + delta_bias.reshape(channel_shape)
        if self.delta_softplus:
            delta = compute_softplus(delta)

        # A lowering that takes steps first transposes back, and the two transposes cancel in the graph.
        *signals, B, C = (_move_steps_last(x) if steps_first else x for x in (u, delta, B, C))
        keeps_layout = steps_first and self.lowering == "chunked" and width >= MIN_INNERMOST_WIDTH
        options = {"chunks_last": False} if keeps_layout else {}
        y, last_state = LOWERINGS[self.lowering](
            *(x.flatten(1, 2) for x in signals), A.mT.reshape(-1, state), B, C, **options
        )

        y = y.reshape(batch, groups, width, length)
        y = _move_steps_first(y) if steps_first else y
        if D is not None:
            y = y + u * D.reshape(channel_shape)
        if not self.channels_first:
            y = self._scatter_steps(y if steps_first else _move_steps_first(y), self.sum_groups and z is None)
        if z is not None:
            y = y * F.silu(z)
        if self.sum_groups and y.shape[group_axis := 1 if self.channels_first else 2] > 1:
            y = y.sum(group_axis, keepdim=True)
        y = y.flatten(1, 2) if self.channels_first else y
        return (y, last_state.reshape(batch, groups, width, state).mT) if self.returns_state else (y,)

    def _gather_steps(self, x: Tensor, groups: int) -> Tensor:
        """A channels-last (b, l, g or 1, k) as (l, b, g, k), with each group's tokens in its own order."""
        if self.channels_first:
            return x
        batch, length, own_groups, size = x.shape
        return _take_rows(x, self._compute_rows(batch, length, groups, own_groups)).reshape(
            length, batch, groups, size
        )

    def _scatter_steps(self, y: Tensor, sum_groups: bool) -> Tensor:
        """The inverse of `_gather_steps`. Groups are summed along the outermost axis, which is fastest."""
        length, batch, groups, width = y.shape
        rows = np.argsort(self._compute_rows(batch, length, groups, groups))
        if sum_groups:
            y = _take_rows(y, rows.reshape(-1, groups).T.ravel()).reshape(groups, -1).sum(0)
            return y.reshape(batch, length, 1, width)
        return _take_rows(y, rows).reshape(batch, length, groups, width)

    def _compute_rows(self, batch: int, length: int, groups: int, own_groups: int) -> np.ndarray:
        """For each (step, batch index, group), its row in a tensor of (b, l, own_groups)."""
        tokens = np.tile(np.arange(length), (groups, 1)) if self.order is None else self.order
        positions = np.arange(batch)[:, None] * length + tokens.T[:, None]
        return (positions * own_groups + np.arange(groups) % own_groups).ravel()


def _move_steps_last(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1).T.reshape(*x.shape[1:], len(x))


def _move_steps_first(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[3]).T.reshape(x.shape[3], *x.shape[:3])


def _take_rows(x: Tensor, rows: np.ndarray) -> Tensor:
    matrix = x.reshape(-1, x.shape[-1])
    return (
        matrix if np.array_equal(rows, np.arange(len(matrix))) else matrix.index_select(0, torch.tensor(rows))
    )
