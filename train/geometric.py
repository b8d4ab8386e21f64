"""Geometric augmentation: scale, position, rotation, perspective and elastic deformation."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from .cache import LabeledImage
from .photometric import generate_smooth_noise

LOG_SMALL_SPAN_RANGE = (math.log(0.055), math.log(0.22))
"""Side of a small tongue's box as a fraction of the frame's, which is 0.25% to 4% of its area."""


class WarpedImage(NamedTuple):
    rgb: np.ndarray
    labels: np.ndarray
    edge_distance: np.ndarray
    """Signed distance to the source photo's border in output pixels, positive inside."""


def warp_image(
    image: LabeledImage, rng: Generator, size: int, zoom: float, center: np.ndarray, strength: float
) -> WarpedImage:
    """Sample a randomly rotated, stretched and deformed square.

    Args:
        image: The source.
        rng: The source of randomness.
        size: The output's side in pixels.
        zoom: Output pixels per source pixel.
        center: The source position (x, y) of the output's center.
        strength: Scales every distortion; 1 is the maximum used.

    Returns:
        The square, with its labels.
    """
    height, width = image.rgb.shape[:2]
    angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.05 * strength else rng.normal(0, 0.2 * strength)
    stretch = np.exp(rng.normal(0, 0.11 * strength))
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = (matrix * [rng.choice([-1, 1]) * stretch, 1 / stretch] * size / zoom).tolist()

    x = np.linspace(-0.5, 0.5, size, dtype=np.float32)[None]
    y = x.T
    tilt_x, tilt_y = rng.normal(0, 0.15 * strength, 2).tolist()
    depth = 1 + tilt_x * x + tilt_y * y
    elasticity = rng.uniform(0, 0.022) * strength
    x, y = (
        axis / depth + elasticity * generate_smooth_noise(rng, size, rng.integers(3, 7)) for axis in (x, y)
    )
    x, y = (row[0] * x + row[1] * y + float(offset) for row, offset in zip(matrix, center, strict=True))
    edge_distance = np.minimum(np.minimum(x, width - 1 - x), np.minimum(y, height - 1 - y)) * float(zoom)

    # remap alone would alias. OpenCV has a fast path for one channel and none for two.
    rgb, *layers = image.rgb, *cv2.split(image.labels)
    while zoom < 0.4:
        rgb, *layers = map(cv2.pyrDown, (rgb, *layers))
        x, y, zoom = x / 2, y / 2, zoom * 2
    if zoom < 0.8 and rgb is image.rgb:
        rgb = cv2.GaussianBlur(rgb, (0, 0), 0.3 / zoom)
    return WarpedImage(
        cv2.remap(rgb, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE),
        cv2.merge([cv2.remap(layer, x, y, cv2.INTER_LINEAR) for layer in layers]),
        edge_distance,
    )


def jitter_framing(image: LabeledImage, rng: Generator, size: int) -> WarpedImage:
    """Sample a square of `size` pixels close to the photo's original framing."""
    extent = np.array(image.rgb.shape[1::-1])
    zoom = size / extent.max() * np.exp(rng.normal(0.05, 0.1))
    return warp_image(image, rng, size, zoom, extent * rng.normal(0.5, 0.03, 2), 0.4)


def randomize_framing(image: LabeledImage, rng: Generator, size: int, small: bool = False) -> WarpedImage:
    """Position the tongue anywhere in a square of `size` pixels, at 2% to 100% of it unless `small`."""
    extent = np.array(image.rgb.shape[1::-1])
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(image.labels[..., 0]))
    if not width and not small:
        zoom = size / extent.min() * np.exp(rng.uniform(-0.6, 0.9))
        return warp_image(image, rng, size, zoom, extent * rng.uniform(0.3, 0.7, 2), 1.0)
    if not width:  # framed like a small tongue's photo, so that a small inset does not imply a tongue
        (left, top), (width, height) = extent / 4, extent / 2
    span = np.exp(rng.uniform(*LOG_SMALL_SPAN_RANGE)) if small else rng.triangular(0.12, 0.5, 1.2)
    zoom = span * size / np.sqrt(width * height)
    shift = rng.uniform(-1, 1, 2) * max(0.4 * (1 - span), 0.08) * size / zoom
    return warp_image(image, rng, size, zoom, np.array([left + width / 2, top + height / 2]) + shift, 1.0)
