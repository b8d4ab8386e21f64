"""Photometric augmentation. Functions take uint8 RGB and a random generator, and return a new image."""

import cv2
import numpy as np
from numpy.random import Generator

LUMA = np.array([0.299, 0.587, 0.114])
HUE_AXIS = np.ones(3) / np.sqrt(3)


def generate_smooth_noise(rng: Generator, size: int, cell_count: int | np.integer) -> np.ndarray:
    """Upsample a `cell_count` square of normal noise to (size, size) float32."""
    coarse = rng.standard_normal((int(cell_count), int(cell_count)), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


def alpha_blend(background: np.ndarray, foreground: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    alpha = np.clip(alpha, 0, 1, dtype=np.float32)
    return cv2.blendLinear(foreground, background, alpha, 1 - alpha)


def jitter_color(rgb: np.ndarray, rng: Generator, strength: float) -> np.ndarray:
    """Vary saturation, hue and white balance, in proportion to `strength`."""
    saturation = np.exp(rng.normal(0, 0.33 * strength))
    matrix = saturation * np.eye(3) + (1 - saturation) * LUMA
    matrix = cv2.Rodrigues(HUE_AXIS * rng.normal(0, 0.13 * strength))[0] @ matrix
    warmth, tint = rng.normal(0, (0.1 * strength, 0.035 * strength))
    return cv2.transform(rgb, np.exp([warmth, tint, -warmth])[:, None] * matrix)


def jitter_exposure(rgb: np.ndarray, rng: Generator, strength: float) -> np.ndarray:
    """Vary exposure and contrast. At `strength` 1 the result is independent of the original brightness."""
    mean = max(float(LUMA @ cv2.mean(rgb)[:3]), 20) / 255
    target_mean = mean * (np.clip(rng.normal(0.52, 0.14), 0.12, 0.82) / mean) ** strength
    curve = target_mean * (np.linspace(0, 1, 256) / mean) ** np.exp(rng.normal(0.05, 0.27) * strength)
    if rng.random() < 0.6 * strength:  # a phone's tone curve rolls highlights off
        curve = np.minimum(curve, 0.7) + 0.3 * np.tanh(np.maximum(curve - 0.7, 0) / 0.3)
    haze = rng.uniform(0, 0.2) * strength * (rng.random() < 0.25)
    return cv2.LUT(rgb, (np.clip(haze + (1 - haze) * curve, 0, 1) * 255 + 0.5).astype(np.uint8))


def add_shading(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Add uneven illumination, and sometimes a tinted cast shadow."""
    size = len(rgb)
    if rng.random() < 0.7:
        light = np.exp(
            generate_smooth_noise(rng, size, rng.integers(2, 5)) * np.float32(rng.uniform(0.05, 0.3))
        )
        rgb = cv2.multiply(rgb, cv2.merge([light] * 3), dtype=cv2.CV_8U)
    if rng.random() < 0.22:
        shadow = cv2.transform(rgb, np.diag(rng.uniform(0.45, 0.95) * np.exp(rng.normal(0, 0.07, 3))))
        rgb = alpha_blend(rgb, shadow, generate_smooth_noise(rng, size, 3) * np.exp(rng.uniform(0, 3)))
    return rgb


def add_camera_artifacts(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply defocus, motion blur or sharpening, then sensor noise and JPEG compression."""
    size, choice = len(rgb), rng.random()
    if choice < 0.25:
        rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.4, 1.7) * size / 192)
    elif choice < 0.32:
        dx, dy = rng.integers(-3, 4, 2).tolist()
        motion_kernel = cv2.line(np.zeros((7, 7), np.float32), (3 - dx, 3 - dy), (3 + dx, 3 + dy), (1,))
        rgb = cv2.filter2D(rgb, -1, motion_kernel / motion_kernel.sum())
    elif choice < 0.55:
        amount = rng.uniform(0.3, 1.5)
        rgb = cv2.addWeighted(rgb, 1 + amount, cv2.GaussianBlur(rgb, (0, 0), rng.uniform(1, 3)), -amount, 0)
    if rng.random() < 0.25:
        amount = rng.uniform(0.02, 0.1)
        rgb = cv2.addWeighted(rgb, 1, rng.integers(0, 256, rgb.shape, np.uint8), amount, -127.5 * amount)
    if rng.random() < 0.25:
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))]
        encoded = cv2.imencode(".jpg", rgb[..., ::-1], options)[1]
        rgb = np.ascontiguousarray(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1])
    return rgb
