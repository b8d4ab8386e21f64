"""Ops that Mamba vision models use, as functions of one (1, 8, 6, 10) tensor."""

import torch
import torch.nn.functional as F
from torch import nn


def create_op_cases():
    torch.manual_seed(0)
    order, table = torch.randperm(10), torch.randn(1, 8, 6, 10)
    return {
        "conv": nn.Conv2d(8, 4, 3, 2, 1),
        "conv same, grouped, dilated": nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=4),
        "conv reflected": nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"),
        "conv circular": nn.Conv2d(8, 4, 3, padding=(0, 2), padding_mode="circular"),
        "causal conv1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 8, 4, padding=3, groups=8)),
        "conv3d": nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv3d(2, 3, 3, 2, 1)),
        "deconv": nn.ConvTranspose2d(8, 4, 2, 2),
        "deconv padded": nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1, groups=2),
        "linear": nn.Linear(10, 3),
        "max pool": lambda x: F.max_pool2d(x, 2),
        "max pool padded": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "avg pool": lambda x: F.avg_pool2d(x, 2),
        "avg pool padded": nn.AvgPool2d(3, 2, 1),
        "avg pool, padding not counted": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        "global pools": lambda x: F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, 1),
        "uneven adaptive pool": nn.AdaptiveAvgPool2d(4),
        "batch norm": nn.BatchNorm2d(8),
        "layer norm": nn.LayerNorm(10),
        "layer norm over two axes": nn.LayerNorm((6, 10)),
        "group norm": nn.GroupNorm(4, 8),
        "group norm of a volume": nn.Sequential(nn.Unflatten(1, (4, 2)), nn.GroupNorm(2, 4)),
        "instance norm": nn.InstanceNorm2d(8),
        "rms norm": nn.RMSNorm(10, 1e-5),
        "normalize": F.normalize,
        "variance": lambda x: x.var(1) + x.std(1, unbiased=False),
        "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        "bilinear to a size": lambda x: F.interpolate(x, (7, 13), mode="bilinear"),
        "bilinear by corners": lambda x: F.interpolate(x, (12, 20), mode="bilinear", align_corners=True),
        "nearest": lambda x: F.interpolate(x, scale_factor=2),
        "grid sample": lambda x: F.grid_sample(x, x[:, :4, :, :2].tanh(), align_corners=False),
        "pixel shuffles": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2),
        "gelus": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh"),
        "hard activations": lambda x: F.hardswish(x) + F.hardsigmoid(x) + F.relu6(x),
        "leaky activations": lambda x: F.leaky_relu(x) + F.elu(x),
        "prelu": nn.PReLU(8),
        "smooth activations": lambda x: F.mish(x) + F.silu(x) + F.softplus(x) + x.erf(),
        "softmaxes": lambda x: x.softmax(1) + x.log_softmax(-1),
        "attention": lambda x: F.scaled_dot_product_attention(x, x.cos(), x.flip(2)),
        "einsum": lambda x: torch.einsum("bkdl,bkcl->bkcd", x, x.cos()),
        "patch merging": lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1),
        "crop to its own size": lambda x: x.exp()[:, :, :6, :10] + x,
        "select, stack": lambda x: torch.stack([x[:, 0], x[:, -1]], -1),
        "split": lambda x: x.split([3, 5], 1)[1] * x.chunk(8, 1)[2],
        "flip, roll": lambda x: x.flip(-1, -2).roll((1, -2), (2, 3)),
        "pads": lambda x: F.pad(x, (1, 2, 0, 1), value=3.0) + F.pad(x, (2, 1, 1, 0), "replicate"),
        "repeat, expand": lambda x: x[:, :2].repeat(1, 4, 1, 1) + x[..., :1].expand_as(x),
        "repeat interleave": lambda x: x.repeat_interleave(2, 1),
        "index": lambda x: x[..., order] + x.index_select(3, order.flip(0)),
        "gather": lambda x: x.gather(3, order.expand_as(x)),
        "slice scatter": lambda x: torch.slice_scatter(x, x[:, :2].exp(), 1, 3, 5),
        "where, clamp": lambda x: torch.where(table > 0, x, x.clamp(-0.5, 0.5)).masked_fill(table > 1, 2.0),
        "sums": lambda x: x.cumsum(2).sum(1) + x.mean(1) + x.amax(1) + x.max(1).values,
        "powers": lambda x: (x.abs() + 1).pow(1.5).log().sqrt() + (x * x + 1).rsqrt() + 1 / (x.abs() + 1),
        "scalar": lambda x: x.abs().mean(),
    }


class ParallelOps(nn.Module):
    """Applies each op to the same input."""

    def __init__(self, ops):
        super().__init__()
        self.ops = list(ops)
        self.layers = nn.ModuleList(op for op in self.ops if isinstance(op, nn.Module))

    def forward(self, x):
        return tuple(op(x) for op in self.ops)
