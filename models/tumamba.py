"""TUMamba: a U-Net with Mamba attention on its skips and a fusion of every stage's logits."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ..runtimes.errors import TumambaError
from .attention import MambaAttention, Order
from .encoders import TimmEncoder, UNetEncoder
from .layers import build_conv_bn_relu, resize_bilinear
from .net import ModelConfig
from .pruning import PRUNABLE_ENCODER


@dataclass(frozen=True, kw_only=True)
class TUMambaConfig(ModelConfig):
    """The defaults are the paper-size model. Tuples run from the finest stage to the deepest."""

    encoder: str = "unet"
    """`unet`, or a convolutional timm model that goes down to stride 32."""
    encoder_widths: tuple[int, ...] = ()
    """Prunes a MobileNetV4-Conv-Small encoder: see `prune_mobilenet`. Empty leaves the encoder whole."""
    widths: tuple[int, ...] = (32, 64, 128, 256, 512)
    """Of the decoder's stages, and of the `unet` encoder's."""
    decoder: Literal["unet", "light", "separable"] = "unet"
    mamba: bool = True
    fusion: bool = True
    order: Order = "spatial-channel"
    patches: tuple[int, ...] = (32, 16, 8, 4)
    """Patch side on each skip, and optionally on the deepest stage; 0 omits that Mamba block."""
    embedding: int = 224
    inner: int = 256
    state: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = (*self.widths, self.embedding, self.inner, self.state)
        if not 2 <= len(self.widths) <= 5 or not all(isinstance(x, int) and x > 0 for x in sizes):
            raise TumambaError(
                f"Expected 2 to 5 widths and positive integers, received widths={list(self.widths)}, "
                f"embedding={self.embedding}, inner={self.inner} and state={self.state}."
            )
        if self.encoder_widths and self.encoder.partition(".")[0] != PRUNABLE_ENCODER:
            raise TumambaError(
                f"encoder_widths applies only to {PRUNABLE_ENCODER}, received encoder={self.encoder!r}. "
                "Set encoder_widths to an empty list."
            )
        sides = [self.output_size >> level for level in range(len(self.widths))]
        if len(self.patches) not in (len(sides) - 1, len(sides)) or not all(
            isinstance(patch, int) and patch >= 0 and side % (patch or 1) == 0
            for side, patch in zip(sides, self.patches, strict=False)
        ):
            raise TumambaError(
                f"patches={list(self.patches)} does not match the stages, which are {sides} px wide. "
                "Each patch must divide its stage or be 0; the last stage's is optional."
            )

    @property
    def has_pretrained_encoder(self) -> bool:
        return self.encoder != "unet"

    @property
    def output_size(self) -> int:
        return self.size if self.encoder == "unet" else self.size * 2 ** (len(self.widths) - 1) // 32

    def build_network(self, pretrained: bool) -> nn.Module:
        return TUMamba(self, pretrained)


class UNetUp(nn.Module):
    """Joins the skip by concatenation, then two 3×3 convolutions."""

    def __init__(self, deep: int, skip: int, width: int) -> None:
        super().__init__()
        self.reduce = build_conv_bn_relu(deep, width, 1)
        self.convs = nn.Sequential(build_conv_bn_relu(width + skip, width), build_conv_bn_relu(width, width))

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        return self.convs(torch.cat([resize_bilinear(self.reduce(deep), skip.shape[-1]), skip], 1))


class LightUp(nn.Module):
    """Joins the skip by addition, then one 3×3 convolution, dense or depthwise separable."""

    def __init__(self, deep: int, skip: int, width: int, separable: bool = False) -> None:
        super().__init__()
        self.reduce = build_conv_bn_relu(deep, width, 1)
        self.lateral = build_conv_bn_relu(skip, width, 1)
        if separable:
            self.conv = nn.Sequential(
                build_conv_bn_relu(width, width, groups=width), build_conv_bn_relu(width, width, 1)
            )
        else:
            self.conv = build_conv_bn_relu(width, width)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        return self.conv(resize_bilinear(self.reduce(deep), skip.shape[-1]) + self.lateral(skip))


class TUMamba(nn.Module):
    def __init__(self, config: TUMambaConfig, pretrained: bool) -> None:
        super().__init__()
        if config.encoder == "unet":
            self.encoder = UNetEncoder(config.widths)
        else:
            self.encoder = TimmEncoder(config.encoder, len(config.widths), pretrained, config.encoder_widths)
        *skips, deepest = self.encoder.channels
        sizes = {"width": config.embedding, "inner": config.inner, "state": config.state}
        self.attention = nn.ModuleList(
            MambaAttention(channels, config.size // stride, patch, order=config.order, **sizes)
            if config.mamba and patch
            else nn.Identity()
            for channels, stride, patch in zip(
                self.encoder.channels, self.encoder.strides, (*config.patches, 0), strict=False
            )
        )
        widths = [*config.widths[:-1], deepest]
        up = {"unet": UNetUp, "light": LightUp, "separable": partial(LightUp, separable=True)}[config.decoder]
        self.ups = nn.ModuleList(
            up(deep, skip, width) for (width, deep), skip in zip(pairwise(widths), skips, strict=True)
        )
        self.heads = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in widths[: None if config.fusion else 1])
        self.fuse = nn.Conv2d(len(widths), 1, 1) if config.fusion else None
        if self.fuse is not None:
            # Start from the finest stage: random weights would invert some stages' logits.
            nn.init.dirac_(self.fuse.weight)

    def forward(self, image: Tensor) -> list[Tensor]:
        *skips, deepest = self.encoder(image)
        stages = [self.attention[len(skips)](deepest)]
        for level in reversed(range(len(skips))):
            stages.insert(0, self.ups[level](stages[0], self.attention[level](skips[level])))
        # The paper upsamples by deconvolution and then projects. Projecting first upsamples one channel.
        side = stages[0].shape[-1]
        maps = [resize_bilinear(head(stage), side) for head, stage in zip(self.heads, stages, strict=False)]
        return maps if self.fuse is None else [self.fuse(torch.cat(maps, 1)), *maps]
