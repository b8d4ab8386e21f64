"""Cross-entropy on the output and each stage, and a soft IoU that weighs small tongues like large ones."""

import torch.nn.functional as F
from torch import Tensor

from ..models.layers import resize_bilinear
from .recipes import Recipe

IOU_SMOOTHING = 0.005
"""As a fraction of the frame. It gives a photo with no tongue a gradient."""
IMAGE_AXES = (1, 2, 3)


def compute_segmentation_loss(maps: list[Tensor], labels: Tensor, recipe: Recipe) -> Tensor:
    """Compare logits with labels.

    Args:
        maps: Logits (b, 1, out, out): the output, then each supervised stage.
        labels: (b, 2, size, size): tongue and void, 0-255.
        recipe: Gives the weight of each term.

    Returns:
        The loss of each image, (b,).
    """
    tongue, valid = labels[:, :1] / 255, 1 - labels[:, 1:] / 255
    # The output is upsampled as in prediction, which lets coarse logits locate an edge within a pixel.
    output = resize_bilinear(maps[0].float(), labels.shape[-1])
    loss = _compute_cross_entropy(output, tongue, valid)
    if recipe.iou_weight:
        predicted = output.sigmoid() * valid
        intersection = (predicted * tongue).mean(IMAGE_AXES)
        union = (predicted + tongue).mean(IMAGE_AXES) - intersection
        loss = loss + recipe.iou_weight * (1 - (intersection + IOU_SMOOTHING) / (union + IOU_SMOOTHING))
    for stage in maps[1:]:
        if stage.shape != tongue.shape:
            tongue, valid = (F.adaptive_avg_pool2d(x, stage.shape[-1]) for x in (tongue, valid))
        loss = loss + recipe.stage_weight * _compute_cross_entropy(stage.float(), tongue, valid)
    return loss


def _compute_cross_entropy(logits: Tensor, tongue: Tensor, valid: Tensor) -> Tensor:
    target = (tongue / valid.clamp(min=1e-3)).clamp(max=1)
    return F.binary_cross_entropy_with_logits(logits, target, valid, reduction="none").mean(IMAGE_AXES)
