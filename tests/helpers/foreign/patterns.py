"""Small models that call the kernels as published ones do. Import inside `mamba_standins`."""

from functools import partial

import torch
import triton
import triton.language as tl
from fvcore.nn import flop_count
from mamba_ssm import Mamba, Mamba2, MambaLMHeadModel  # noqa: F401
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from mamba_ssm.ops.triton.layernorm import RMSNorm, rms_norm_fn
from mamba_ssm.ops.triton.ssd_bmm import _bmm_chunk_fwd
from timm.models.layers.helpers import to_2tuple
from torch import nn

try:
    import selective_scan_cuda_oflex
except ImportError:
    selective_scan_cuda_oflex = None


@triton.autotune(configs=[triton.Config({}, num_warps=4)], key=["DH"])
@triton.jit
def shuffle(x, y, merge, snake, directions, x_layout, y_layout, BC: tl.constexpr, BH, BW, DC, DH, DW, NH, NW):
    tile, batch = tl.program_id(0), tl.program_id(2)
    row = (tile // NW * BH + tl.arange(0, BH))[:, None]
    column = (tile % NW * BW + tl.arange(0, BW))[None, :]
    inside, size = (row < DH) & (column < DW), DH * DW
    cell, down = row * DW + column, column * DH + row
    across = cell + snake * (row % 2) * (DW - 1 - 2 * column)
    for channel in range(tl.program_id(1) * BC, min(tl.program_id(1) * BC + BC, DC)):
        source = x + batch * DC * size + (cell * DC + channel if x_layout else channel * size + cell)
        total = 0
        for direction, step in enumerate(
            (across, down, size - 1 - across, size - 1 - down)[:: 4 // directions]
        ):
            plane = direction * DC + channel
            within = step * directions * DC + plane if y_layout else plane * size + step
            target = y + batch * directions * DC * size + within
            if merge:
                total += tl.load(target, mask=inside)
            else:
                tl.store(target, tl.load(source, mask=inside), mask=inside)
        if merge:
            tl.store(source, total, mask=inside)


def launch(x, y, shape, merge=0, snake=0, directions=4, x_layout=0, y_layout=0):
    batch, channels, height, width = shape
    tiles = triton.cdiv(height, 8), triton.cdiv(width, 8)
    grid = (tiles[0] * tiles[1], channels, batch)
    with torch.cuda.device(x.device):
        shuffle[grid](
            x, y, merge, snake, directions, x_layout, y_layout, 1, 8, 8, channels, height, width, *tiles
        )
    return x if merge else y


class Scan(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, u, delta, A, B, C):
        assert u.is_cuda
        y, workspace, *_ = selective_scan_cuda_oflex.fwd(u, delta, A, B, C, None, None, True, 1, True)
        ctx.save_for_backward(workspace)
        return y


class FourDirections(nn.Module):
    """A Triton cross-scan around an extension module."""

    def __init__(self, width=4, state=2):
        super().__init__()
        self.stem = nn.Conv2d(3, width, to_2tuple(2), 2).cuda()
        self.project = nn.Parameter(torch.randn(4, width + 2 * state, width, device="cuda"))
        self.A = nn.Parameter(-torch.rand(4 * width, state).to("cuda:0"))

    def forward(self, image):
        x = self.stem(image)
        (batch, channels, height, width), state = x.shape, self.A.shape[1]
        u = launch(x, x.new_empty(batch, 4, channels, height * width), x.shape)
        delta, B, C = torch.einsum("bkdl,kcd->bkcl", u, self.project).split([channels, state, state], 2)
        y = Scan.apply(u.flatten(1, 2), delta.flatten(1, 2), self.A, B, C)
        return launch(torch.empty(x.shape, device="cuda"), y, x.shape, merge=1)


class Tokens(nn.Module):
    """`Mamba` on patches with a fused norm, and a bare scan held in an attribute. Returns a dict."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 4, 4)
        self.norm, self.mixer = RMSNorm(width), Mamba(d_model=width, d_state=4)
        self.scan = partial(selective_scan_fn, delta_softplus=True)

    def forward(self, image):
        x = self.stem(image).flatten(2).mT
        x, residual = rms_norm_fn(x, self.norm.weight, self.norm.bias, prenorm=True, eps=self.norm.eps)
        x = (self.mixer(x) + residual).mT
        y = self.scan(x, x, -torch.ones(x.shape[1], 2).cuda(), x[:, :2], x[:, 2:4])
        return {"tokens": y, "pooled": y.mean(2)}


@triton.jit
def double(x, size):
    tl.store(x + tl.arange(0, size), 2 * tl.load(x + tl.arange(0, size)))


class UnsupportedCalls(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer = kind, MambaLMHeadModel(d_model=4, headdim=2)

    def forward(self, x):
        if self.kind == "layer":
            return self.layer(x)  # layer
        if self.kind == "function":
            return _bmm_chunk_fwd(x)  # function
        if self.kind == "profiler":
            return flop_count(self, x)  # profiler
        return double[(1,)](x, x.numel())  # triton


def create_unsupported_model(kind):
    return nn.Sequential(nn.Identity(), UnsupportedCalls(kind))
