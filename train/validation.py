"""Validation of a network during training."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from ..models import ModelConfig, TongueNet
from ..runtimes.datasets import VOID
from ..runtimes.evaluation.metrics import compute_confusion_matrix, compute_scores
from ..runtimes.images.preprocessing import resize_to_input
from ..runtimes.images.upsampling import upsample_to_mask
from .augment import apply_heavy_augmentation
from .batches import stack_images
from .cache import LabeledImage, PhotoCache

Overlay = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A photo, its true mask and the predicted one."""

OVERLAY_COUNT = 8
HARD_SEED = 1


def generate_hard_images(photos: PhotoCache, config: ModelConfig) -> Iterator[LabeledImage]:
    """Yield `photos` under heavy augmentation at `config`'s input size, identically at every call."""
    for index in range(len(photos)):
        rng = np.random.default_rng([HARD_SEED, index])
        yield apply_heavy_augmentation(photos[index], rng, config.size, config.fit, photos)


@torch.no_grad()
def validate_network(
    net: TongueNet, images: Iterable[LabeledImage], batch_size: int
) -> tuple[float, list[Overlay]]:
    """Score a network on labeled images.

    Args:
        net: The network, in eval mode.
        images: The images, of any size.
        batch_size: Images per forward pass.

    Returns:
        The mIoU in % over pooled pixels, and the images with the largest fraction of wrong pixels.
    """
    size, fit = net.config.size, net.config.fit
    total, images = np.zeros((2, 2), np.int64), iter(images)
    worst: list[tuple[float, Overlay]] = []
    while chunk := list(islice(images, batch_size)):
        inputs = (
            stack_images([resize_to_input(image.rgb, size, fit) for image in chunk])
            .to(net.mean.device)
            .float()
        )
        for (rgb, labels), logits in zip(chunk, net(inputs).cpu().numpy(), strict=True):
            truth = np.where(labels[..., 1] > 127, np.uint8(VOID), labels[..., 0] > 127)
            mask = upsample_to_mask(logits[0], rgb.shape[1], rgb.shape[0], size, fit)
            counts = compute_confusion_matrix(mask, truth)
            total += counts
            worst.append(((counts.sum() - counts.trace()) / mask.size, (rgb, truth == 1, mask)))
        worst = sorted(worst, key=lambda entry: -entry[0])[:OVERLAY_COUNT]
    return compute_scores(total)["miou"], [overlay for _, overlay in worst]
