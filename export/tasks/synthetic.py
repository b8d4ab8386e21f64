"""Seeded inputs for verification. They contain nothing of the user's data, so a bundle may store them."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F

# (center y, half width, half height, color) of the lips, the open mouth, the tongue and its coating.
MOUTH_ELLIPSES: Sequence[tuple[float, float, float, tuple[int, int, int]]] = (
    (0.36, 0.33, 0.17, (165, 85, 90)),
    (0.36, 0.27, 0.10, (45, 15, 20)),
    (0.56, 0.21, 0.26, (200, 110, 120)),
    (0.50, 0.12, 0.15, (215, 165, 165)),
)
SKIN_COLOR = (205, 160, 135)


def generate_noise_like(example: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw new values in the range of an example, which may be the only range that the model accepts.

    Args:
        example: One example input.
        rng: The source of randomness.

    Returns:
        An array with the shape and dtype of `example`.
    """
    if example.dtype.kind == "i":
        return rng.integers(example.min(), example.max(), example.shape, example.dtype, endpoint=True)
    if 0 <= example.min() < example.max():
        return rng.uniform(example.min(), example.max(), example.shape).astype(np.float32)
    return rng.normal(example.mean(), example.std() or 1, example.shape).astype(np.float32)


def generate_image(
    shape: Sequence[int], pixel_range: tuple[float, float], rng: np.random.Generator, smooth: bool
) -> np.ndarray:
    """Draw a random image.

    Args:
        shape: The array's shape.
        pixel_range: The values of black and white.
        rng: The source of randomness.
        smooth: Whether low frequencies dominate, as in a photo. It applies to rank 4 only.

    Returns:
        A float32 array within `pixel_range`.
    """
    image = rng.random(shape)
    if smooth and len(shape) == 4:
        coarse = torch.from_numpy(rng.random((*shape[:2], *rng.integers(2, 9, 2))))
        image = 0.1 * image + 0.9 * F.interpolate(coarse, tuple(shape[2:]), mode="bilinear").numpy()
    black, white = pixel_range
    return np.asarray(black + image * (white - black), np.float32)


def generate_mouth_images(size: int) -> list[np.ndarray]:
    """Draw two mouths with the tongue out.

    Args:
        size: The side of each image.

    Returns:
        Two (size, size, 3) RGB images with integer values in 0..255.
    """
    rng, images = np.random.default_rng(0), []
    for center_x, scale in ((0.5, 1.0), (0.38, 0.7)):
        image = np.full((size, size, 3), SKIN_COLOR, np.uint8)
        for center_y, half_width, half_height, color in MOUTH_ELLIPSES:
            center = round(center_x * size), round(center_y * size * scale)
            axes = round(half_width * size * scale), round(half_height * size * scale)
            cv2.ellipse(image, center, axes, 0, 0, 360, color, -1)
        noisy = cv2.GaussianBlur(image, (0, 0), size / 200) + rng.normal(0, 5, image.shape)
        images.append(noisy.clip(0, 255).round())
    return images
