"""Knowledge distillation. In fine-tuning the teacher is the initial model; elsewhere it is a larger one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.layers import resize_bilinear
from .batches import Batch
from .losses import IMAGE_AXES, compute_segmentation_loss
from .recipes import Recipe

TEMPERATURE = 3.0


class Prediction(NamedTuple):
    maps: list[Tensor]
    """Logits (b, 1, out, out): the output, then any supervised stages."""
    features: list[Tensor]
    """The encoder's feature maps, finest first."""


def predict_with_features(
    net: nn.Module, images: Tensor, forward: Callable[[Tensor], Any] | None = None
) -> Prediction:
    """Run a network and record its encoder's output.

    Args:
        net: A `TongueNet`.
        images: (b, 3, size, size), 0-255.
        forward: Called in place of `net`, such as its distributed wrapper.

    Returns:
        The logits and the features.
    """
    features: list[Tensor] = []
    encoder: Any = net.get_submodule("body.encoder")
    with encoder.register_forward_hook(lambda _module, _inputs, outputs: features.extend(outputs)):
        maps = (forward or net)(images.float())
    return Prediction(maps if isinstance(maps, list) else [maps], features)


def compute_training_loss(
    student: Prediction, teacher: Prediction | None, batch: Batch, recipe: Recipe
) -> Tensor:
    """Combine the label loss with distillation on the heavily augmented images.

    Args:
        student: The prediction of the network in training.
        teacher: The target, whose features have the shapes of the student's. None for no teacher.
        batch: The labels, on the predictions' device.
        recipe: Gives the weight of each term.

    Returns:
        The mean loss of the batch.
    """
    loss = compute_segmentation_loss(student.maps, batch.labels, recipe)
    if teacher is None:
        return loss.mean()
    divergence = _compute_divergence(student.maps[0].float(), teacher.maps[0].float())
    loss = torch.lerp(loss, divergence, recipe.distillation_weight * batch.is_heavy)
    for actual, target in zip(student.features, teacher.features, strict=True):
        distance = 1 - F.cosine_similarity(actual.float(), target.float()).mean((1, 2))
        loss = loss + recipe.feature_weight / len(student.features) * distance * batch.is_heavy
    return loss.mean()


def _compute_divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Each image's KL divergence at `TEMPERATURE`, which keeps a gradient where both are confident."""
    target = resize_bilinear(teacher_logits, student_logits.shape[-1]) / TEMPERATURE
    cross_entropy, entropy = (
        F.binary_cross_entropy_with_logits(logits, target.sigmoid(), reduction="none")
        for logits in (student_logits / TEMPERATURE, target)
    )
    return TEMPERATURE**2 * (cross_entropy - entropy).mean(IMAGE_AXES)
