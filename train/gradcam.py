"""Grad-CAM for segmentation: the regions of a photo that raise the tongue logits."""

import cv2
import numpy as np
import torch
from torch import Tensor

from ..models import TongueNet
from ..runtimes.errors import TumambaError
from ..runtimes.images.geometry import compute_content_box
from ..runtimes.images.preprocessing import resize_to_input


def compute_grad_cam(net: TongueNet, image: Tensor, stage: int | None = None) -> np.ndarray:
    """Attribute the sum of the positive logits to one of the encoder's feature maps.

    Args:
        net: The network, in eval mode.
        image: (1, 3, size, size), 0-255.
        stage: The encoder's stage, counted from 1, the finest. By default the deepest.

    Returns:
        A heat map from 0 to 1 at that stage's resolution. It is all zero if no logit is positive.
    """
    features: list[Tensor] = []

    def record_features(_module: object, _inputs: object, maps: list[Tensor]) -> None:
        features.extend(maps)

    with net.get_submodule("body.encoder").register_forward_hook(record_features), torch.enable_grad():
        logits = net(image.clone().requires_grad_())
        if stage is not None and not 1 <= stage <= len(features):
            raise TumambaError(f"{net.config.arch} has no stage {stage}. Choose from 1 to {len(features)}.")
        feature = features[-1 if stage is None else stage - 1]
        (gradient,) = torch.autograd.grad(logits[logits > 0].sum(), feature)
    heatmap = (gradient.mean((2, 3), keepdim=True) * feature.detach()).sum(1).relu()[0]
    return (heatmap / heatmap.max().clamp(min=torch.finfo(heatmap.dtype).tiny)).cpu().numpy()


def compute_photo_heatmap(net: TongueNet, rgb: np.ndarray, stage: int | None = None) -> np.ndarray:
    """Run `compute_grad_cam` on the photo `rgb`, and resize the result to its height × width."""
    size, fit = net.config.size, net.config.fit
    image = torch.from_numpy(resize_to_input(rgb, size, fit)).permute(2, 0, 1)[None].float()
    left, top, width, height = compute_content_box(rgb.shape[1], rgb.shape[0], size, fit)
    heatmap = cv2.resize(compute_grad_cam(net, image, stage), (size, size))
    return cv2.resize(heatmap[top : top + height, left : left + width], (rgb.shape[1], rgb.shape[0]))


def draw_heatmap_comparison(rgb: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Draw `rgb` beside a copy blended with `heatmap`, from blue to red."""
    colors = cv2.applyColorMap(np.rint(heatmap * 255).astype(np.uint8), cv2.COLORMAP_JET)[..., ::-1]
    return np.hstack([rgb, rgb // 2 + colors // 2])
