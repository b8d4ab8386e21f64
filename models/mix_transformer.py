"""SegFormer's encoder, written from its paper, with PAPU_TonSeg's two additions to it.

Shape letters: b batch, c channels, s side of a feature map. No tensor has more than four axes, which is
the most that phone GPUs take.
"""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import build_conv_bn_relu

STRIDES = (4, 2, 2, 2)
REDUCTIONS = (8, 4, 2, 1)
"""Each stage attends to keys at stride 32."""


def _flatten_to_tokens(x: Tensor) -> Tensor:
    """(b, c, s, s) to (b, s·s, c)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _unflatten_to_map(tokens: Tensor) -> Tensor:
    side = math.isqrt(tokens.shape[1])
    return tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2)


class EfficientAttention(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.reduce = nn.Conv2d(width, width, reduction, reduction) if reduction > 1 else None
        self.norm = nn.LayerNorm(width) if reduction > 1 else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        context = (
            tokens
            if self.reduce is None
            else self.norm(_flatten_to_tokens(self.reduce(_unflatten_to_map(tokens))))
        )
        query, key, value = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for x in (self.query(tokens), self.key(context), self.value(context))
        )
        # Scaling before the product keeps it inside fp16's range.
        weights = (query @ (key * key.shape[-1] ** -0.5).transpose(2, 3)).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class ECA(nn.Module):
    """Efficient channel attention: each channel's gate comes from its own mean and its neighbours'."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        kernel = int((math.log2(channels) + 1) / 2) | 1
        self.conv = nn.Conv2d(1, 1, (1, kernel), padding=(0, kernel // 2), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # One axis at a time: a sum over the whole map can overflow in fp16.
        means = x.mean(3, keepdim=True).mean(2, keepdim=True)
        return x * self.conv(means.reshape(x.shape[0], 1, 1, -1)).sigmoid().reshape(means.shape)


class MixFFN(nn.Module):
    def __init__(self, width: int, eca: bool) -> None:
        super().__init__()
        hidden = 4 * width
        self.expand = nn.Linear(width, hidden)
        self.mix = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.eca = ECA(hidden) if eca else nn.Identity()
        self.project = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.project(
            _flatten_to_tokens(self.eca(F.gelu(self.mix(_unflatten_to_map(self.expand(tokens))))))
        )


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int, eca: bool) -> None:
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = EfficientAttention(width, heads, reduction)
        self.ffn = MixFFN(width, eca)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.attention_norm(tokens))
        return tokens + self.ffn(self.ffn_norm(tokens))


def _build_patch_embedding(inputs: int, width: int, stride: int, bias: bool) -> nn.Conv2d:
    return nn.Conv2d(inputs, width, 2 * stride - 1, stride, stride - 1, bias=bias)


class ResidualBranch(nn.Module):
    """A ResNet-18 layer: two basic blocks, of which the first strides."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        first = _build_patch_embedding(inputs, width, stride, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        self.first = nn.Sequential(*first, build_conv_bn_relu(width, width)[:2])
        self.shortcut = nn.Sequential(nn.AvgPool2d(stride), build_conv_bn_relu(inputs, width, 1)[:2])
        self.second = nn.Sequential(build_conv_bn_relu(width, width), build_conv_bn_relu(width, width)[:2])

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.first(x) + self.shortcut(x))
        return F.relu(x + self.second(x))


class Stage(nn.Module):
    def __init__(self, level: int, inputs: int, width: int, heads: int, parallel: bool, eca: bool) -> None:
        super().__init__()
        self.embed = _build_patch_embedding(inputs, width, STRIDES[level], bias=True)
        self.embed_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.Sequential(
            *(TransformerBlock(width, heads, REDUCTIONS[level], eca) for _ in range(2))
        )
        self.branch = ResidualBranch(inputs, width, STRIDES[level]) if parallel else None

    def forward(self, x: Tensor) -> Tensor:
        attended = _unflatten_to_map(
            self.norm(self.blocks(self.embed_norm(_flatten_to_tokens(self.embed(x)))))
        )
        return attended if self.branch is None else attended + self.branch(x)


class MixTransformer(nn.Module):
    def __init__(self, widths: tuple[int, ...], heads: tuple[int, ...], parallel: bool, eca: bool) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            Stage(level, (3, *widths)[level], width, heads[level], parallel, eca)
            for level, width in enumerate(widths)
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features
