"""Images with no tongue, synthesized for data sets that have none."""

import cv2
import numpy as np
from numpy.random import Generator

from .cache import LabeledImage
from .photometric import alpha_blend, generate_smooth_noise


def generate_scene(rng: Generator, size: int) -> np.ndarray:
    """Draw overlapping shapes of all scales (a dead-leaves image), uint8 (size, size, 3)."""
    cell_count = rng.integers(2, 12)
    colors = rng.integers(0, 256, (cell_count, cell_count, 3), np.uint8)
    rgb = cv2.resize(colors, (size, size), interpolation=int(rng.integers(3)))
    # Colors of natural scenes vary more in brightness than in hue.
    palette = (rng.uniform(20, 230, (8, 1)) + rng.normal(0, rng.uniform(10, 60), (8, 3))).clip(0, 255)
    for diameter in np.sort(size * np.exp(rng.uniform(-3.5, 0, rng.integers(60))))[::-1]:
        color = (palette[rng.integers(len(palette))] * rng.uniform(0.7, 1.1)).tolist()
        axes = (diameter * rng.uniform(0.2, 1.2, 2)).tolist()
        box = (rng.uniform(0, size, 2).tolist(), axes, rng.uniform(0, 180))
        if rng.random() < 0.5:
            cv2.ellipse(rgb, box, color, -1, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(rgb, cv2.boxPoints(box).astype(np.int32), color, cv2.LINE_AA)
    texture = 1 + generate_smooth_noise(rng, size, rng.integers(4, size // 2)) * rng.uniform(0, 0.15)
    return cv2.multiply(rgb, cv2.merge([texture] * 3), dtype=cv2.CV_8U)


def synthesize_negative(image: LabeledImage, rng: Generator, size: int) -> LabeledImage:
    """Return `image` with its tongue removed, or a synthetic scene of `size` pixels."""
    rgb = generate_scene(rng, size) if rng.random() < 0.4 else _remove_tongue(image, rng)
    return LabeledImage(rgb, np.zeros((*rgb.shape[:2], 2), np.uint8))


def _remove_tongue(image: LabeledImage, rng: Generator) -> np.ndarray:
    """Close the mouth by cutting out the tongue's rows or columns, or else inpaint the tongue."""
    labeled = image.labels.any(2).view(np.uint8)
    left, top, width, height = cv2.boundingRect(labeled)
    axis = int(rng.integers(2))
    start, length = ((top, height), (left, width))[axis]
    if rng.random() < 0.5 and length < 0.8 * labeled.shape[axis]:
        return np.delete(image.rgb, np.s_[start : start + length], axis)
    margin = max(width, height) // 6 | 1
    hole = cv2.dilate(labeled, np.ones((2 * margin + 1,) * 2, np.uint8))
    small_rgb, small_hole = (
        cv2.resize(x, (32, 32), interpolation=cv2.INTER_NEAREST) for x in (image.rgb, hole)
    )
    filled = cv2.resize(cv2.inpaint(small_rgb, small_hole, 3, cv2.INPAINT_TELEA), labeled.shape[::-1])
    return alpha_blend(image.rgb, filled, cv2.blur(hole.astype(np.float32), (margin, margin)))
