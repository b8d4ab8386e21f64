"""Model-label photos that have a YOLO box each, with SAM ViT-B. Needs `pip install transformers`."""

from pathlib import Path

import cv2
import numpy as np
import torch

from tumamba.models.net import IMAGENET_MEAN, IMAGENET_STD
from tumamba.runtimes.images.decoding import load_photo

# SAM's cost is per 1024 px input, so nine crops share one.
MOSAIC_SIZE, TILE_SIZE, TILES_PER_SIDE = 1024, 340, 3
MARGIN = 1.35


@torch.no_grad()
def label_boxes(photos: list[Path], boxes: Path) -> list[np.ndarray]:
    """Predict a boolean mask for each of `photos`, from the YOLO file of its name in `boxes`."""
    from transformers import SamModel

    sam = SamModel.from_pretrained("facebook/sam-vit-base", dtype=torch.float32).eval()
    masks = []
    for start in range(0, len(photos), TILES_PER_SIDE**2):
        mosaic, prompts, placements = np.zeros((MOSAIC_SIZE, MOSAIC_SIZE, 3), np.uint8), [], []
        for index, photo in enumerate(photos[start : start + TILES_PER_SIDE**2]):
            rgb = load_photo(photo)
            extent = rgb.shape[1::-1]
            center, box = np.loadtxt(boxes / f"{photo.stem}.txt", ndmin=2)[0, 1:].reshape(2, 2) * extent
            zoom = TILE_SIZE / (box.max() * MARGIN)
            matrix = np.column_stack([np.eye(2) * zoom, TILE_SIZE / 2 - zoom * center])
            top, left = (TILE_SIZE * position for position in divmod(index, TILES_PER_SIDE))
            tile = np.s_[top : top + TILE_SIZE, left : left + TILE_SIZE]
            mosaic[tile] = cv2.warpAffine(
                rgb, matrix, (TILE_SIZE, TILE_SIZE), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
            )
            tile_center = np.array([left, top]) + TILE_SIZE / 2
            prompts.append([*(tile_center - zoom * box / 2), *(tile_center + zoom * box / 2)])
            placements.append((tile, matrix, extent))
        corners = torch.tensor([prompts]).float()
        pixels = torch.tensor((mosaic - IMAGENET_MEAN) / IMAGENET_STD).float()
        outputs = sam(
            pixel_values=pixels.permute(2, 0, 1)[None],
            input_boxes=corners,
            input_points=((corners[..., :2] + corners[..., 2:]) / 2)[:, :, None],
            input_labels=torch.ones(1, len(prompts), 1, dtype=torch.long),
            multimask_output=False,
        )
        for logits, (tile, matrix, extent) in zip(
            outputs.pred_masks[0, :, 0].numpy(), placements, strict=True
        ):
            crop, flags = (
                cv2.resize(logits, (MOSAIC_SIZE, MOSAIC_SIZE))[tile],
                cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            )
            masks.append(cv2.warpAffine(crop, matrix, extent, flags=flags, borderValue=-10) > 0)
    return masks


def clean_mask(mask: np.ndarray) -> np.ndarray:
    """Keep the largest region, fill its holes and smooth its boundary."""
    smooth = (cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.5) > 0.5).astype(np.uint8)
    contours = cv2.findContours(smooth, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    return cv2.drawContours(np.zeros_like(smooth), sorted(contours, key=cv2.contourArea)[-1:], -1, 1, -1) > 0
