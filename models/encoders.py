"""Encoders. Each returns one feature map per stage, finest first, and has `channels` and `strides`."""

from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..runtimes.errors import TumambaError
from .layers import build_conv_bn_relu
from .pruning import prune_mobilenet


class UNetEncoder(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.channels = list(widths)
        self.strides = [2**stage for stage in range(len(widths))]
        self.stages = nn.ModuleList(
            nn.Sequential(build_conv_bn_relu(inputs, width), build_conv_bn_relu(width, width))
            for inputs, width in pairwise((3, *widths))
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for stage in self.stages:
            features.append(stage(F.max_pool2d(features[-1], 2) if features else x))
        return features


class TimmEncoder(nn.Module):
    """The deepest `stage_count` feature maps of a convolutional timm model."""

    def __init__(self, name: str, stage_count: int, pretrained: bool, widths: tuple[int, ...] = ()) -> None:
        super().__init__()
        from timm.models.mobilenetv3 import MobileNetV3Features

        self.net = create_timm_features(name, pretrained, out_indices=tuple(range(-stage_count, 0)))
        self.channels: list[int] = self.net.feature_info.channels()
        self.strides: list[int] = self.net.feature_info.reduction()
        if isinstance(self.net, MobileNetV3Features):
            # A MobileNet's last block only widens the features for its classifier.
            blocks: Any = self.net.blocks
            self.channels[-1] = blocks[-1][0].conv.in_channels
            blocks[-1] = nn.Identity()
        if widths:
            prune_mobilenet(self.net, widths)
            self.channels = [*widths[0:5:2], *self.channels[-2:]][-stage_count:]

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.net(x)


def create_timm_features(name: str, pretrained: bool, **options: Any) -> Any:
    import logging

    import timm

    # timm warns that the classifier's weights are unused.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    # The name comes from a checkpoint, so it must not resolve to a URL or a directory.
    if not name.replace(".", "_").isidentifier() or not timm.is_model(name):
        raise TumambaError(f"Unknown timm model encoder={name!r}. Use a name from timm.list_models().")
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True, **options)
    except Exception as error:  # the hub's and its HTTP client's errors share no base class
        cause = str(error).partition("\n")[0]
        raise TumambaError(
            f"Cannot load the encoder {name} ({cause}). Its ImageNet weights come from huggingface.co; "
            "when offline, start from the bundled model or from random weights."
        ) from error
