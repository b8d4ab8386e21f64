"""TUMamba's Mamba attention, which filters a skip connection.

Shape letters: b batch, c the skip's channels, e embedding width, d scanned channels, n state size,
k scan orders, l sequence length.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..scan import selective_scan

Order = Literal["spatial-channel", "channel-spatial", "parallel"]
STEP_RANGE = (1e-3, 1e-1)


class SelectiveSSM(nn.Module):
    """k state-space models with their own weights, run as the groups of one scan. No D, as in the paper."""

    def __init__(self, order_count: int, inner: int, state: int) -> None:
        super().__init__()
        self.order_count = order_count
        channels = order_count * inner
        # Mamba's step goes through a low-rank pair. One full matrix is one op fewer on a device.
        self.to_step = nn.Conv2d(channels, channels, 1, groups=order_count)
        self.to_B = nn.Conv2d(channels, order_count * state, 1, groups=order_count)
        self.to_C = nn.Conv2d(channels, order_count * state, 1, groups=order_count)
        self.A_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(channels, 1))
        steps = torch.empty(channels).uniform_(*map(math.log, STEP_RANGE)).exp()
        self.to_step.bias = nn.Parameter(steps.expm1().log())

    def forward(self, u: Tensor) -> Tensor:
        """(b, k d, l) to the same."""
        batch, _, length = u.shape
        row = u[:, :, None]
        B, C = (
            project(row).reshape(batch, self.order_count, -1, length) for project in (self.to_B, self.to_C)
        )
        step = self.to_step(row).flatten(2)
        y = selective_scan(u, step, -self.A_log.float().exp(), B, C, delta_softplus=True)
        assert isinstance(y, Tensor)
        return y


class GatedMamba(nn.Module):
    """Norm, a scanned branch times a linear one, and a projection back."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.to_scanned = nn.Linear(width, inner)
        self.to_gate = nn.Linear(width, inner)
        self.out = nn.Linear(inner, width)

    def mix_tokens(self, x: Tensor) -> Tensor:
        """(b, d, l) to the same."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        """(b, l, width) to the same."""
        tokens = self.norm(tokens)
        mixed = self.mix_tokens(self.to_scanned(tokens).mT).mT
        return self.out(mixed * F.silu(self.to_gate(tokens)))


class SpatialMamba(GatedMamba):
    """Scans the patches by rows and by columns, each in both directions."""

    def __init__(self, width: int, inner: int, state: int, side: int) -> None:
        super().__init__(width, inner)
        self.side = side
        self.conv = nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        self.ssm = SelectiveSSM(4, inner, state)

    def mix_tokens(self, x: Tensor) -> Tensor:
        grid = F.silu(self.conv(x.unflatten(2, (self.side, self.side))))
        forward_scans = torch.cat([grid.flatten(2), grid.mT.flatten(2)], 1)
        forward_scans, backward_scans = self.ssm(torch.cat([forward_scans, forward_scans.flip(2)], 1)).chunk(
            2, 1
        )
        rows, columns = (forward_scans + backward_scans.flip(2)).chunk(2, 1)
        return rows + columns.reshape(grid.shape).mT.flatten(2)


class ChannelMamba(GatedMamba):
    """Scans along the channels. Its features are the patches, which ties its weights to the input size."""

    def __init__(self, patches: int, inner: int, state: int) -> None:
        super().__init__(patches, inner)
        self.conv = nn.Conv2d(inner, inner, (1, 3), padding=(0, 1), groups=inner)
        self.ssm = SelectiveSSM(1, inner, state)

    def mix_tokens(self, x: Tensor) -> Tensor:
        return self.ssm(F.silu(self.conv(x[:, :, None])).flatten(2))


class MambaAttention(nn.Module):
    def __init__(
        self, channels: int, side: int, patch: int, *, width: int, inner: int, state: int, order: Order
    ) -> None:
        super().__init__()
        grid = side // patch
        self.order = order
        # The batch norm folds away on export, and keeps the layer norms' squares within fp16.
        self.embed = nn.Sequential(
            nn.Conv2d(channels, width, patch, patch, bias=False), nn.BatchNorm2d(width)
        )
        self.spatial = SpatialMamba(width, inner, state, grid)
        self.channel = ChannelMamba(grid * grid, inner, state)
        self.restore = (nn.ConvTranspose2d if patch > 1 else nn.Conv2d)(width, channels, patch, patch)

    def forward(self, skip: Tensor) -> Tensor:
        """(b, c, side, side) to the same."""
        patches = self.embed(skip)
        x = patches.flatten(2)  # (b, e, l)
        # The paper names only the outer residual. Without D or these, nothing would bypass an untrained scan.
        if self.order == "spatial-channel":
            x = x + self.spatial(x.mT).mT
            x = x + self.channel(x)
        elif self.order == "channel-spatial":
            x = x + self.channel(x)
            x = x + self.spatial(x.mT).mT
        else:
            x = x + self.spatial(x.mT).mT + self.channel(x)
        return skip + self.restore(x.reshape(patches.shape))
