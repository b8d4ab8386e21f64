"""The interface of every architecture. A new one is a ModelConfig subclass and an entry in presets.py."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

import torch
from torch import Tensor, nn

from ..runtimes.errors import TumambaError

SIZE_STEP = 32
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """Fields are JSON values or flat tuples of them, since checkpoints store them.

    A new field needs a default that keeps the meaning of stored checkpoints.
    """

    arch: str
    size: int
    fit: Literal["letterbox", "stretch"] = "letterbox"

    def __post_init__(self) -> None:
        if self.size < 2 * SIZE_STEP or self.size % SIZE_STEP:
            raise TumambaError(
                f"size={self.size} is invalid: expected a multiple of {SIZE_STEP}, at least {2 * SIZE_STEP}."
            )
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise TumambaError(
                    f"Unknown {field.name}={value!r}. Choose from {', '.join(map(str, choices))}."
                )

    @property
    def has_pretrained_encoder(self) -> bool:
        """Whether `build_network(pretrained=True)` loads weights into the `encoder` submodule."""
        return False

    @property
    @abstractmethod
    def output_size(self) -> int:
        """The side of the logits."""

    @abstractmethod
    def build_network(self, pretrained: bool) -> nn.Module:
        """Build a module from a normalized image to a list of logits: the output, then supervised stages."""


class TongueNet(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, config: ModelConfig, body: nn.Module) -> None:
        super().__init__()
        self.config = config
        self.body = body
        self.training_digests: list[str] = []
        """Digests of every photo that the weights were trained or selected on. Empty if unknown."""
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / torch.tensor(IMAGENET_STD).view(1, 3, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        """image: (b, 3, size, size), RGB 0-255. Returns logits (b, 1, out, out); all maps while training."""
        size = self.config.size
        if image.shape[1:] != (3, size, size):
            raise TumambaError(
                f"{self.config.arch} received {tuple(image.shape)}, expected (batch, 3, {size}, {size}). "
                "Resize the input, or train a model of that size."
            )
        maps = self.body((image - self.mean) * self.scale)
        return maps if self.training else maps[0]


def build(config: ModelConfig, pretrained: bool = False) -> TongueNet:
    """Build a network.

    Args:
        config: The architecture, such as an entry of `presets.PRESETS`.
        pretrained: Whether to download ImageNet weights for the encoder, if the architecture has any.

    Returns:
        The network, in training mode.
    """
    return TongueNet(config, config.build_network(pretrained))
