"""LR-ASPP on MobileNetV3, the usual baseline for segmentation on phones."""

from dataclasses import dataclass

from torch import Tensor, nn

from .encoders import create_timm_features
from .net import ModelConfig


@dataclass(frozen=True, kw_only=True)
class LRASPPConfig(ModelConfig):
    encoder: str = "mobilenetv3_large_100.ra_in1k"

    @property
    def has_pretrained_encoder(self) -> bool:
        return True

    @property
    def output_size(self) -> int:
        return self.size // 8

    def build_network(self, pretrained: bool) -> nn.Module:
        return LRASPP(self.encoder, pretrained)


class LRASPP(nn.Module):
    """torchvision's head, on timm's copy of the encoder, dilated to stride 16 as in torchvision."""

    def __init__(self, encoder: str, pretrained: bool) -> None:
        super().__init__()
        from torchvision.models.segmentation.lraspp import LRASPPHead

        self.encoder = create_timm_features(encoder, pretrained, output_stride=16, out_indices=(2, 4))
        low, high = self.encoder.feature_info.channels()
        self.head = LRASPPHead(low, high, num_classes=1, inter_channels=128)

    def forward(self, image: Tensor) -> list[Tensor]:
        low, high = self.encoder(image)
        return [self.head({"low": low, "high": high})]
