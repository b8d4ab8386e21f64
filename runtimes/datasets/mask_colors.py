"""Decoding of one mask image, and the colors in it. `masks` decides what they mean for a whole set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image

from ..errors import TumambaError
from ..images.decoding import read_upright
from ..images.geometry import Size

Color = tuple[int, ...]
"""Red, green and blue. A gray level or a class index is repeated three times."""
Tone = Literal["dark", "light"]

BLACK, WHITE, VOC_VOID = (0, 0, 0), (255, 255, 255), (224, 224, 192)
MAX_CLASS_LEVEL = 31
"""Gray levels up to this are too dark to paint with, so they are class indices."""
COLOR_TOLERANCE = 24
_MAX_FLAT_COLORS = 4
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")


@dataclass(frozen=True)
class MaskColors:
    """What one mask file contains."""

    file: Path
    size: Size
    colors: tuple[Color, ...]
    """Darkest first, without `void`."""
    void: Color | None = None
    """VOC's void color, or 255 beside class indices."""
    is_soft: bool = False
    """Other shades line the edges between the two `colors`, from JPEG or antialiasing."""
    corner_tone: Tone | None = None
    """Which of two colors fills all four corners."""
    is_enclosed: bool = False
    """The corners' color covers the whole border, around a region of the other color."""


def decode_mask(file: Path, use_indices: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode a mask image.

    Args:
        file: The image.
        use_indices: Whether a color palette's indices and 16-bit values are class indices.

    Returns:
        Levels (height, width) or colors (height, width, 3), and the palette if the levels index one.
    """
    image = read_upright(file)
    if image.mode == "P" and (use_indices or not image.has_transparency_data):
        palette = np.zeros((256, 3), np.uint8)
        entries = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(entries)] = entries
        is_blank = len(entries) > 1 and (palette[0] == palette[1]).all() and not palette[2:].any()
        is_gray = (palette == palette[:, :1]).all()
        # Optimizers reorder a palette, so its colors count, unless class 1 is a darker color than class 0.
        use_indices = use_indices or bool(0 < palette[1].sum() < palette[0].sum())
        return np.asarray(image), None if is_blank or (use_indices and not is_gray) else palette
    if image.mode in ("1", "L"):
        return np.asarray(image if image.mode == "L" else image.convert("L")), None
    if image.mode.startswith(("I", "F")):
        levels = np.rint(np.nan_to_num(np.asarray(image, np.float32))).clip(0, 65535)
        if use_indices:
            return levels.astype(np.uint16), None
        return (np.ceil(levels / 257) if levels.max() > 255 else levels).astype(np.uint8), None
    if image.has_transparency_data:
        pixels = _flatten_transparency(np.asarray(image.convert("RGBA")))
    else:
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if pixels.ndim == 3:
        red, green, blue = cv2.split(pixels)
        if np.array_equal(red, green) and np.array_equal(red, blue):
            return red, None
    return pixels, None


def list_colors(pixels: np.ndarray, palette: np.ndarray | None) -> list[Color]:
    """Return the distinct colors of `decode_mask`'s result, darkest first. Empty if there are over 4,096."""
    if pixels.ndim == 3:
        counts: Any = Image.fromarray(pixels).getcolors(4096) or []
        colors = {color for _, color in counts}
    else:
        level_count = 256**pixels.itemsize
        if pixels.itemsize == 1 and _has_one_nonzero_level(pixels):
            levels = {int(pixels.min()), int(pixels.max())}
        else:
            levels = np.flatnonzero(
                cv2.calcHist([pixels], [0], None, [level_count], [0, level_count])
            ).tolist()
        colors = {(level,) * 3 if palette is None else tuple(palette[level].tolist()) for level in levels}
    return sorted(colors, key=lambda color: (sum(color), color))


def inspect_binary_mask(file: Path) -> MaskColors:
    """Find the colors of a mask that is meant to separate one class from the background.

    Args:
        file: The mask image.

    Returns:
        Its colors. There are more than two only if the file is lossless.
    """
    pixels, palette = decode_mask(file)
    size, colors = (pixels.shape[1], pixels.shape[0]), list_colors(pixels, palette)
    is_lossy = file.suffix.lower() in _LOSSY_SUFFIXES
    if is_lossy and colors and 0 < max(colors[-1]) <= MAX_CLASS_LEVEL:
        raise TumambaError(f"{file} is a JPEG of class indices, which compression corrupts. Save it as PNG.")
    void = None if is_lossy else _find_void_color(colors, pixels, palette)
    colors = [color for color in colors if color != void]
    is_flat = bool(colors or void) and (len(colors) <= 2 or (not is_lossy and _are_distinct_classes(colors)))
    if not is_flat:
        pixels = pixels if palette is None else palette[pixels]
        if pair := _find_soft_colors(pixels):
            return MaskColors(file, size, pair, void, True, *_inspect_border(pixels, None, pair))
        if is_lossy or not colors:
            raise create_class_count_error(file)
    border = _inspect_border(pixels, palette, tuple(colors)) if len(colors) == 2 else (None, False)
    return MaskColors(file, size, tuple(colors), void, False, *border)


def inspect_class_mask(file: Path) -> MaskColors:
    """Find the class indices or colors of a mask with any number of classes.

    Args:
        file: The mask image.

    Returns:
        Its colors, with the void color among them.
    """
    pixels, palette = decode_mask(file, use_indices=True)
    colors = list_colors(pixels, palette)
    if not colors or file.suffix.lower() in _LOSSY_SUFFIXES:
        raise TumambaError(f"{file} does not have exact class values. Save it as a PNG of class indices.")
    return MaskColors(file, (pixels.shape[1], pixels.shape[0]), tuple(colors))


def select_lighter(pixels: np.ndarray, dark: Color, light: Color) -> np.ndarray:
    """Return where levels or colors are nearer in brightness to `light` than to `dark`."""
    midpoint = (sum(dark) + sum(light)) // 2
    return pixels > midpoint // 3 if pixels.ndim == 2 else _compute_brightness(pixels) > midpoint


def is_class_index(color: Color) -> bool:
    """Return whether `color` is a gray level of at most MAX_CLASS_LEVEL."""
    return len(set(color)) == 1 and color[0] <= MAX_CLASS_LEVEL


def compute_color_distance(first: Color, second: Color) -> int:
    """Return the largest difference in any channel."""
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def create_class_count_error(file: Path) -> TumambaError:
    """Return the error for a binary mask with more than two classes."""
    return TumambaError(
        f"{file} has more than two classes or colors, or is not a mask. Save it with one foreground color on "
        "black, or name the classes in labelmap.txt or class_names.txt."
    )


def _has_one_nonzero_level(levels: np.ndarray) -> bool:
    """Several times faster than a histogram, which stalls on long runs of one value."""
    maximum = int(levels.max())
    return np.count_nonzero(levels == maximum) == np.count_nonzero(levels) or not maximum


def _flatten_transparency(rgba: np.ndarray) -> np.ndarray:
    """The colors, with transparent pixels black; or the alpha channel, if it alone carries the shape."""
    rgb, alpha = np.ascontiguousarray(rgba[..., :3]), rgba[..., 3]
    if alpha.min() > 0:
        return rgb
    is_opaque = alpha > alpha.max() // 2
    rgb = rgb * is_opaque[..., None]
    if not rgb.any():
        # A few transparent pixels in a black mask are an editing accident, not the background.
        return is_opaque * np.uint8(255 if is_opaque.mean() < 0.99 else 0)
    step = 1 + np.count_nonzero(is_opaque) // 10_000
    counts = np.sort(np.unique(rgb[is_opaque][::step], axis=0, return_counts=True)[1])
    is_cutout = counts[-_MAX_FLAT_COLORS:].sum() < counts.sum() / 2
    return is_opaque * np.uint8(255) if is_cutout else rgb


def _find_void_color(colors: list[Color], pixels: np.ndarray, palette: np.ndarray | None) -> Color | None:
    if VOC_VOID in colors:
        return VOC_VOID
    others = [color for color in colors if color not in (BLACK, WHITE)]
    if WHITE in colors and others and all(map(is_class_index, others)):
        return WHITE
    if palette is not None and len(colors) == 3 and {1, 255} <= set(np.unique(pixels).tolist()):
        return tuple(palette[255].tolist())
    return None


def _are_distinct_classes(colors: list[Color]) -> bool:
    """Antialiasing leaves many shades, so a few well-separated colors are classes, however thin."""
    return all(map(is_class_index, colors)) or (
        len(colors) <= _MAX_FLAT_COLORS
        and any(
            min(compute_color_distance(color, end) for end in (colors[0], colors[-1])) > COLOR_TOLERANCE
            for color in colors
        )
    )


def _find_soft_colors(pixels: np.ndarray) -> tuple[Color, Color] | None:
    """The two main colors, if other shades only line the edges and fill no area."""
    brightness = pixels if pixels.ndim == 2 else _compute_brightness(pixels)
    is_light = brightness > (int(brightness.min()) + int(brightness.max())) // 2
    if not is_light.any():
        return None
    channels = np.atleast_3d(pixels)
    dark, light = (
        np.median(channels[selection][:: 1 + np.count_nonzero(selection) // 5000], axis=0).round()
        for selection in (~is_light, is_light)
    )
    step = max(1, min(is_light.shape) // 96)
    distances = np.abs(channels[::step, ::step] - np.where(is_light[::step, ::step, None], light, dark))
    is_outlier = distances.max(axis=2) > np.abs(light - dark).max() / 5
    if cv2.erode(is_outlier.view(np.uint8), np.ones((5, 5), np.uint8)).any():
        return None
    dark_color, light_color = (tuple(np.resize(color, 3).astype(int).tolist()) for color in (dark, light))
    return dark_color, light_color


def _inspect_border(
    pixels: np.ndarray, palette: np.ndarray | None, colors: tuple[Color, ...]
) -> tuple[Tone | None, bool]:
    def select_light(region: np.ndarray) -> np.ndarray:
        return select_lighter(region if palette is None else palette[region], *colors)

    corners = select_light(pixels[[0, 0, -1, -1], [0, -1, 0, -1]][None])
    if corners.any() != corners.all():
        return None, False
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])[None]
    is_enclosed = (select_light(border) == corners.all()).mean() > 0.99
    step = max(1, min(pixels.shape[:2]) // 96)
    area = (select_light(pixels[::step, ::step]) != corners.all()).mean()
    # A frame that the foreground fills, but for a small gap, is neither inverted nor ambiguous.
    if area < (0.01 if is_enclosed else 0.02):
        return None, False
    return "light" if corners.all() else "dark", bool(is_enclosed)


def _compute_brightness(rgb: np.ndarray) -> np.ndarray:
    return np.sum(cv2.split(np.ascontiguousarray(rgb)), axis=0, dtype=np.uint16)
