"""Blocks that arrange a scan's operands in the ways that published models do.

Steps are large and A is near zero, so that a wrong token order changes the output by tens of percent.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tumamba.scan import selective_scan


def create_weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


def cross_scan(x):
    """(b, d, h, w) as (b, 4, d, h w): by rows and by columns, then both backward."""
    forward = torch.stack([x.flatten(2), x.transpose(2, 3).flatten(2)], 1)
    return torch.cat([forward, forward.flip(-1)], 1)


def restore_directions(y, height, width):
    backward = y[:, 2:].flip(-1)

    def transpose_map(sequence):
        return sequence.unflatten(2, (width, height)).transpose(2, 3).flatten(2)

    return [y[:, 0], transpose_map(y[:, 1]), backward[:, 0], transpose_map(backward[:, 1])]


class FourDirectionBlock(nn.Module):
    """VMamba's SS2D on (b, h, w, channels). `projection` and `merge` select how it is spelled."""

    def __init__(self, channels=6, width=10, state=3, rank=2, projection="einsum", merge="add"):
        super().__init__()
        self.projection, self.merge, self.sizes = projection, merge, [rank, state, state]
        self.in_proj, self.out_proj = nn.Linear(channels, 2 * width), nn.Linear(width, channels)
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1, groups=width), nn.LayerNorm(width)
        self.x_proj, self.dt_proj = create_weight(4, rank + 2 * state, width), create_weight(4, width, rank)
        self.A_log, self.D = create_weight(4 * width, state), create_weight(4 * width)
        self.dt_bias = nn.Parameter(torch.randn(4 * width) - 2)

    def project(self, x, weight):
        if self.projection == "einsum":
            return torch.einsum("bkdl,kcd->bkcl", x, weight)
        if self.projection == "matmul":
            return weight[None] @ x
        return F.conv1d(x.flatten(1, 2), weight.flatten(0, 1)[..., None], groups=4).unflatten(1, (4, -1))

    def forward(self, x):
        height, width = x.shape[1:3]
        x, z = self.in_proj(x).chunk(2, -1)
        u = cross_scan(F.silu(self.conv(x.permute(0, 3, 1, 2))))
        low_rank, B, C = self.project(u, self.x_proj).split(self.sizes, 2)
        delta = self.project(low_rank, self.dt_proj).flatten(1, 2)
        y = selective_scan(u.flatten(1, 2), delta, -self.A_log.exp(), B, C, self.D, None, self.dt_bias, True)
        parts = restore_directions(y.unflatten(1, (4, -1)), height, width)
        if self.merge == "add":
            y = parts[0] + parts[1] + parts[2] + parts[3]
        elif self.merge == "sum":
            y = torch.stack(parts, 1).sum(1)
        else:
            y = torch.stack(parts, 1).amax(1)
        return self.out_proj(self.norm(y.transpose(1, 2).unflatten(1, (height, width))) * F.silu(z))


class SequenceMixer(nn.Module):
    """Mamba's convolution, projections and scan on (b, 2 width, length)."""

    def __init__(self, width, state, rank, padding):
        super().__init__()
        self.padding, self.sizes = padding, [rank, state, state]
        self.conv = nn.Conv1d(
            width, width, 4, groups=width, padding={"explicit": 0, "cropped": 3}.get(padding, padding)
        )
        self.x_proj, self.dt_proj = nn.Linear(width, rank + 2 * state), nn.Linear(rank, width)
        self.A_log, self.D = create_weight(width, state), create_weight(width)

    def forward(self, xz, return_last_state=False):
        x, z = xz.chunk(2, 1)
        u = F.silu(self.conv(F.pad(x, (3, 0)) if self.padding == "explicit" else x)[..., : x.shape[2]])
        low_rank, B, C = self.x_proj(u.transpose(1, 2)).split(self.sizes, -1)
        delta = (self.dt_proj.weight @ low_rank.flatten(0, 1).T).unflatten(1, (len(u), -1)).transpose(0, 1)
        A = -self.A_log.exp()
        return selective_scan(u, delta, A, B.mT, C.mT, self.D, z, self.dt_proj.bias, True, return_last_state)


class SequenceBlock(nn.Module):
    """Mamba on (b, length, channels), with Vim's backward branch, or in a fixed order of tokens."""

    def __init__(self, channels=6, width=10, state=3, rank=2, padding="explicit", order="forward"):
        super().__init__()
        self.order = order
        self.in_proj, self.out_proj = nn.Linear(channels, 2 * width), nn.Linear(width, channels)
        self.mixers = nn.ModuleList(SequenceMixer(width, state, rank, padding) for _ in range(2))
        self.register_buffer("permutation", torch.randperm(35))

    def forward(self, x):
        xz = self.in_proj(x).transpose(1, 2)
        if self.order == "last_state":
            y, last_state = self.mixers[0](xz, True)
            return self.out_proj(y.transpose(1, 2)), last_state
        if self.order == "permuted":
            y = self.mixers[0](xz[:, :, self.permutation])[:, :, self.permutation.argsort()]
        elif self.order == "both":
            y = (self.mixers[0](xz) + self.mixers[1](xz.flip(-1)).flip(-1)) / 2
        elif self.order == "chained":
            y = self.mixers[1](torch.cat([self.mixers[0](xz).flip(-1), xz[:, : xz.shape[1] // 2]], 1))
        else:
            y = self.mixers[0](xz)
        return self.out_proj(y.transpose(1, 2))
