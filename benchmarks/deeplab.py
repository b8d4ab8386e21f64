"""DeepLabV3+ on MobileNetV2, with untrained weights, as a baseline for latency."""

import torch
from torch import Tensor, nn
from torchvision.models.segmentation.deeplabv3 import ASPPPooling

from tumamba.models.encoders import create_timm_features
from tumamba.models.layers import build_conv_bn_relu, resize_bilinear

WIDTH, LOW_WIDTH, RATES = 256, 48, (6, 12, 18)


def build_separable_conv(inputs: int, rate: int = 1) -> nn.Module:
    depthwise = nn.Conv2d(inputs, inputs, 3, padding=rate, dilation=rate, groups=inputs, bias=False)
    return nn.Sequential(depthwise, build_conv_bn_relu(inputs, WIDTH, 1))


class DeepLabV3Plus(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = create_timm_features("mobilenetv2_100", False, output_stride=16, out_indices=(1, 4))
        low, high = self.encoder.feature_info.channels()
        atrous = [build_separable_conv(high, rate) for rate in RATES]
        self.branches = nn.ModuleList([build_conv_bn_relu(high, WIDTH, 1), *atrous, ASPPPooling(high, WIDTH)])
        self.project = build_conv_bn_relu(len(self.branches) * WIDTH, WIDTH, 1)
        self.lateral = build_conv_bn_relu(low, LOW_WIDTH, 1)
        self.head = nn.Sequential(
            build_separable_conv(WIDTH + LOW_WIDTH), build_separable_conv(WIDTH), nn.Conv2d(WIDTH, 1, 1)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        low, high = self.encoder(image)
        context = self.project(torch.cat([branch(high) for branch in self.branches], 1))
        return [self.head(torch.cat([resize_bilinear(context, low.shape[-1]), self.lateral(low)], 1))]
