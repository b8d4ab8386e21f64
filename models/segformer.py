"""SegFormer-B0, and PAPU_TonSeg: the same with three switches on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import build_conv_bn_relu, resize_bilinear
from .mix_transformer import MixTransformer
from .net import ModelConfig


@dataclass(frozen=True, kw_only=True)
class SegFormerConfig(ModelConfig):
    parallel: bool = False
    """A residual convolutional branch beside each transformer stage."""
    eca: bool = False
    """Channel attention in the Mix-FFN."""
    progressive: bool = False
    """The decoder upsamples each level by repeated doubling with convolutions, not in one step."""
    widths: tuple[int, ...] = (32, 64, 160, 256)
    heads: tuple[int, ...] = (1, 2, 5, 8)
    decoder_width: int = 256

    @property
    def output_size(self) -> int:
        return self.size // 4

    def build_network(self, pretrained: bool) -> nn.Module:
        # There are no pretrained weights: NVIDIA's are for non-commercial use.
        return SegFormer(self)


class Upsample2x(nn.Module):
    """No batch norm, as every level that passes through this scale shares the module."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 1)
        self.sharpen = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        nn.init.dirac_(self.sharpen.weight, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return self.sharpen(resize_bilinear(x + F.relu(self.mix(x)), 2 * x.shape[-1]))


class SegFormer(nn.Module):
    def __init__(self, config: SegFormerConfig) -> None:
        super().__init__()
        width, levels = config.decoder_width, len(config.widths)
        self.encoder = MixTransformer(config.widths, config.heads, config.parallel, config.eca)
        self.projections = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in config.widths)
        self.doublings = nn.ModuleList(Upsample2x(width) for _ in range(levels - 1) if config.progressive)
        self.fuse = build_conv_bn_relu(levels * width, width, 1)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.encoder(image)
        upsampled = []
        for level, (project, feature) in enumerate(zip(self.projections, features, strict=True)):
            x = project(feature)
            for upsample in reversed(list(self.doublings)[:level]):
                x = upsample(x)
            upsampled.append(resize_bilinear(x, features[0].shape[-1]))
        return [self.head(self.fuse(torch.cat(upsampled, 1)))]
