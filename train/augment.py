"""Augmentation pipelines. The heavy one makes lab photos resemble phone photos.

Each takes a `LabeledImage`, a random generator, and the model's input size and fit. It returns a square.
"""

import cv2
import numpy as np
from numpy.random import Generator

from ..runtimes.images.geometry import compute_content_box
from ..runtimes.images.preprocessing import resize_to_input
from .cache import LabeledImage, PhotoCache
from .geometric import WarpedImage, jitter_framing, randomize_framing
from .photometric import (
    add_camera_artifacts,
    add_shading,
    alpha_blend,
    generate_smooth_noise,
    jitter_color,
    jitter_exposure,
)
from .synthetic import generate_scene

COATING_COLORS = np.array([(235, 230, 225), (230, 225, 205), (220, 200, 145), (180, 150, 100), (85, 70, 60)])
PHONE_ASPECT_RATIOS = ((3, 4), (3, 4), (3, 4), (4, 3), (4, 3), (9, 16), (9, 16), (16, 9))


def fit_to_input(image: LabeledImage, size: int, fit: str) -> LabeledImage:
    """Resize as prediction does, with no augmentation."""
    labels = resize_to_input(image.labels[..., [0, 1, 1]], size, fit)[..., :2]
    return LabeledImage(resize_to_input(image.rgb, size, fit), labels)


def apply_flip_and_color(image: LabeledImage, rng: Generator, size: int, fit: str) -> LabeledImage:
    """Flip and jitter the color, each with probability 0.5, as PAPU_TonSeg does."""
    if rng.random() < 0.5:
        image = LabeledImage(cv2.flip(image.rgb, 1), cv2.flip(image.labels, 1))
    if rng.random() < 0.5:
        image = LabeledImage(jitter_exposure(jitter_color(image.rgb, rng, 0.6), rng, 0.4), image.labels)
    return fit_to_input(image, size, fit)


def apply_mild_augmentation(image: LabeledImage, rng: Generator, size: int, fit: str) -> LabeledImage:
    """Stay close to the photo's own framing and light."""
    if fit == "stretch":
        image = fit_to_input(image, size, fit)
    rgb, labels, _ = jitter_framing(image, rng, size)
    height, width = image.rgb.shape[:2]
    return _add_letterbox(jitter_exposure(jitter_color(rgb, rng, 0.25), rng, 0.15), labels, width, height)


def apply_heavy_augmentation(
    image: LabeledImage, rng: Generator, size: int, fit: str, photos: PhotoCache, small: bool = False
) -> LabeledImage:
    """Vary everything. Backgrounds come from the negatives of `photos`; `small` makes the tongue distant."""
    warped = randomize_framing(image, rng, size, small)
    tongue = warped.labels[..., 0] * np.float32(1 / 255)
    rgb = _vary_tongue(warped.rgb, tongue, rng) if tongue.any() else warped.rgb
    rgb = jitter_exposure(rgb, rng, rng.uniform(0.5, 1))
    rgb = _composite_background(warped._replace(rgb=rgb), rng, photos)
    color_strength = rng.uniform(1.1, 2) if rng.random() < 0.1 else rng.uniform(0.4, 1.1)
    rgb = add_camera_artifacts(jitter_color(add_shading(rgb, rng), rng, color_strength), rng)
    if fit == "letterbox" and rng.random() < 0.18:
        return _add_letterbox(
            rgb, warped.labels, *PHONE_ASPECT_RATIOS[rng.integers(len(PHONE_ASPECT_RATIOS))]
        )
    return LabeledImage(rgb, warped.labels)


def _add_letterbox(rgb: np.ndarray, labels: np.ndarray, width: int, height: int) -> LabeledImage:
    left, top, width, height = compute_content_box(width, height, len(rgb))
    content = np.s_[top : top + height, left : left + width]
    result = LabeledImage(np.zeros_like(rgb), np.zeros_like(labels))
    result.rgb[content], result.labels[content] = rgb[content], labels[content]
    return result


def _vary_tongue(rgb: np.ndarray, tongue: np.ndarray, rng: Generator) -> np.ndarray:
    """Add a color shift, coating, fissures and highlights. They fade, so as not to mark the outline."""
    size, kernel_size = len(rgb), max(3, int(np.sqrt(tongue.sum()) / 4)) | 1
    if rng.random() < 0.4:
        recolored = cv2.convertScaleAbs(jitter_color(rgb, rng, 0.65), alpha=np.exp(rng.normal(0.03, 0.15)))
        rgb = alpha_blend(rgb, recolored, cv2.blur(tongue, (kernel_size // 2 | 1,) * 2))
    interior = np.maximum(2 * cv2.blur(tongue, (2 * kernel_size + 1,) * 2) - 1, 0) * tongue
    if rng.random() < 0.3:
        gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        color = COATING_COLORS[rng.integers(len(COATING_COLORS))] / 190 * rng.uniform(0.85, 1.15)
        coated = cv2.merge([cv2.convertScaleAbs(gray, alpha=gain) for gain in color])
        patches = generate_smooth_noise(rng, size, rng.integers(4, 20)) * rng.uniform(0.1, 0.5)
        grain = generate_smooth_noise(rng, size, size // 2) * rng.uniform(0, 0.2)
        rgb = alpha_blend(rgb, coated, interior * (rng.uniform(0.35, 1.15) + patches + grain))
    if rng.random() < 0.12:
        fissures = 1 - np.abs(generate_smooth_noise(rng, size, rng.integers(5, 16))) * rng.uniform(4, 10)
        rgb = alpha_blend(rgb, cv2.transform(rgb, np.diag([0.7, 0.45, 0.5])), fissures * interior)
    if rng.random() < 0.12:
        noise = generate_smooth_noise(rng, size, size // 3) + generate_smooth_noise(rng, size, 8)
        rgb = alpha_blend(rgb, np.full_like(rgb, 245), 0.6 * (noise - rng.uniform(1.9, 2.8)) * interior)
    return rgb


def _composite_background(warped: WarpedImage, rng: Generator, photos: PhotoCache) -> np.ndarray:
    """Paste a scene behind the face, and a distractor of the tongue's color beside it."""
    rgb, size = warped.rgb, len(warped.rgb)
    labeled = cv2.bitwise_or(warped.labels[..., 0], warped.labels[..., 1])
    distance = np.minimum(cv2.distanceTransform((labeled == 0).view(np.uint8), cv2.DIST_L2, 3), size)
    radius = np.sqrt(np.count_nonzero(labeled) / np.pi)
    edge, softness = warped.edge_distance, rng.uniform(1, 10)
    if radius and rng.random() < 0.3:
        outline = radius * (rng.uniform(0.25, 1.3) + 0.25 * generate_smooth_noise(rng, size, 4))
        edge = np.minimum(edge, outline - distance)
    if edge.min() < 0 and rng.random() < 0.85:
        alpha = np.maximum(edge / softness, 2 - distance / 2)
        rgb = alpha_blend(_sample_background(rng, size, photos), rgb, alpha)
    if rng.random() < 0.3:
        distractor = _sample_background(rng, size, photos)
        if rng.random() < 0.7:
            color = np.array(cv2.mean(rgb, labeled if radius else None)[:3]) * np.exp(rng.normal(0, 0.12, 3))
            gray, contrast = cv2.cvtColor(distractor, cv2.COLOR_RGB2GRAY), rng.uniform(0.2, 0.8)
            gray = cv2.addWeighted(gray, contrast, gray, 0, 128 - contrast * gray.mean())
            distractor = cv2.merge([cv2.convertScaleAbs(gray, alpha=gain / 128) for gain in color])
        axes = (rng.uniform(0.1, 0.7, 2) * size).tolist()
        box = (rng.uniform(0, size, 2).tolist(), axes, rng.uniform(0, 180))
        ellipse = cv2.blur(cv2.ellipse(np.zeros((size, size), np.float32), box, (1,), -1), (3, 3))
        alpha = np.minimum(ellipse, (distance - radius * rng.uniform(0.1, 0.5)) / 3)
        rgb = alpha_blend(rgb, distractor, alpha)
    return rgb


def _sample_background(rng: Generator, size: int, photos: PhotoCache) -> np.ndarray:
    if not photos.negative_indices:
        return generate_scene(rng, size)
    scene = photos[photos.negative_indices[rng.integers(len(photos.negative_indices))]].rgb
    height, width = scene.shape[:2]
    side = max(1, int(min(height, width) * rng.uniform(0.3, 1)))
    top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
    crop = cv2.resize(scene[top : top + side, left : left + side], (size, size))
    return jitter_exposure(jitter_color(cv2.flip(crop, int(rng.integers(-1, 2))), rng, 1.0), rng, 0.7)
