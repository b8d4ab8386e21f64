"""The dimensions of a scan, which determine its lowering."""

from typing import NamedTuple

import torch
from torch import Tensor


class ScanShape(NamedTuple):
    batch: int
    groups: int
    channels: int
    length: int
    state: int

    @classmethod
    def from_tensors(cls, u: Tensor, B: Tensor) -> "ScanShape":
        """Return the shape of a `scan_op` call, or of a `chunk_scan_op` call if `u` is its rank-4 x."""
        if u.dim() == 4:
            return cls(u.shape[0], B.shape[2], u.shape[2] * u.shape[3], u.shape[1], B.shape[3])
        return cls(u.shape[0], B.shape[1], u.shape[1], u.shape[2], B.shape[2])

    @property
    def rows(self) -> int:
        """The number of sequences that have their own B and C."""
        return self.batch * self.groups

    @property
    def width(self) -> int:
        """The number of channels in each row."""
        return self.channels // self.groups

    @property
    def step_elements(self) -> int:
        """The number of state values at one step."""
        return self.batch * self.channels * self.state


def reshape_rates_by_row(A: Tensor, shape: ScanShape) -> Tensor:
    """Return A (d, n) as (rows, n, width), or (1, n, width) where all rows share it."""
    rates = A.reshape(shape.groups, shape.width, shape.state).transpose(1, 2)
    return torch.cat([rates] * shape.batch) if shape.batch > 1 and shape.groups > 1 else rates
