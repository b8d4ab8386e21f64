"""Conversion of a photo to a model's input. Inference, calibration and validation all use it."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from ..bundle.manifest import Preprocessing
from ..errors import TumambaError
from .decoding import PhotoSource, load_photo_with_size
from .geometry import (
    Size,
    compute_content_box,
    compute_crop_box,
    get_width_and_height,
    resize_area,
    scale_box,
)

_PILLOW_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def preprocess_photo(photo: PhotoSource, shape: Sequence[int], preprocessing: Preprocessing) -> np.ndarray:
    """Decode, resize and scale a photo.

    Args:
        photo: A path, a file's bytes, a PIL image, or a uint8 RGB array.
        shape: The input's (batch, 1 or 3, height, width).
        preprocessing: The model's preprocessing.

    Returns:
        A float32 array of `shape`, with the photo repeated along the batch axis.
    """
    validate_image_shape(shape)
    rgb, photo_size = load_photo_with_size(photo, compute_min_side(shape, preprocessing))
    return convert_to_tensor(fit_photo(rgb, photo_size, shape, preprocessing), shape, preprocessing)


def validate_image_shape(shape: Sequence[int]) -> None:
    """Raise TumambaError unless `shape` is (batch, 1 or 3, height, width)."""
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise TumambaError(
            f"A photo needs an input of shape (batch, 1 or 3, height, width), but the model takes {shape}."
        )


def compute_min_side(shape: Sequence[int], preprocessing: Preprocessing) -> int | None:
    """Compute how far a photo may be downscaled while it is decoded.

    Args:
        shape: The input's (batch, channels, height, width).
        preprocessing: The model's preprocessing.

    Returns:
        The `min_side` for `read_photo`. None for Pillow's filters, which are matched at full resolution.
    """
    if preprocessing.interpolation != "area":
        return None
    # The factor of 1.4 leaves the final resize some detail to average.
    return math.ceil(max(shape[2:]) / preprocessing.crop_fraction) * 7 // 5


def fit_photo(
    rgb: np.ndarray, photo_size: Size, shape: Sequence[int], preprocessing: Preprocessing
) -> np.ndarray:
    """Resize a decoded photo by `preprocessing.fit`.

    Args:
        rgb: uint8, (rows, columns, 3), possibly at a reduced scale.
        photo_size: The photo's width and height at full scale.
        shape: The input's (batch, channels, height, width).
        preprocessing: The model's preprocessing.

    Returns:
        uint8, (height, width, 3).
    """
    size, interpolation = (shape[3], shape[2]), preprocessing.interpolation
    if preprocessing.fit != "crop":
        return resize_to_input(
            rgb, size, preprocessing.fit, preprocessing.pad_value, photo_size, interpolation
        )
    box = compute_crop_box(photo_size, size, preprocessing.crop_fraction)
    return resize_region(rgb, box, size, interpolation)


def resize_to_input(
    rgb: np.ndarray,
    size: int | Size,
    fit: str = "letterbox",
    pad_value: int = 0,
    photo_size: Size | None = None,
    interpolation: str = "area",
) -> np.ndarray:
    """Resize a whole photo to a model's input size.

    Args:
        rgb: uint8, (rows, columns, 3).
        size: The input's side, or its width and height.
        fit: "letterbox" or "stretch".
        pad_value: The gray level of the letterbox padding.
        photo_size: The width and height at full scale, if `rgb` is at a reduced scale.
        interpolation: "area", "bilinear" or "bicubic".

    Returns:
        uint8, (height, width, 3).
    """
    left, top, width, height = compute_content_box(*(photo_size or (rgb.shape[1], rgb.shape[0])), size, fit)
    padded = np.full((*get_width_and_height(size)[::-1], 3), pad_value, np.uint8)
    content = resize_region(rgb, (0, 0, 1, 1), (width, height), interpolation)
    padded[top : top + height, left : left + width] = content
    return padded


def resize_region(rgb: np.ndarray, box: tuple[float, ...], size: Size, interpolation: str) -> np.ndarray:
    """Resize one region of a photo.

    Args:
        rgb: uint8, (rows, columns, 3).
        box: Left, top, right and bottom, as fractions of the photo's width and height.
        size: The result's width and height.
        interpolation: "area", "bilinear" or "bicubic".

    Returns:
        uint8, (height, width, 3).
    """
    height, width = rgb.shape[:2]
    if interpolation == "area":
        return resize_area(rgb[scale_box(box, (width, height))], *size)
    pixel_box = (box[0] * width, box[1] * height, box[2] * width, box[3] * height)
    return np.asarray(Image.fromarray(rgb).resize(size, _PILLOW_FILTERS[interpolation], pixel_box))


def convert_to_tensor(rgb: np.ndarray, shape: Sequence[int], preprocessing: Preprocessing) -> np.ndarray:
    """Convert pixels of the input's size to the input's channels, range and layout.

    Args:
        rgb: uint8, (height, width, 3).
        shape: The input's (batch, 1 or 3, height, width).
        preprocessing: The model's preprocessing.

    Returns:
        A contiguous float32 array of `shape`.
    """
    tensor = np.empty(shape, np.float32)
    tensor[:] = convert_channels(rgb, shape[1]).transpose(2, 0, 1)
    black, white = preprocessing.pixel_range
    if (black, white) != (0, 255):
        tensor *= (white - black) / 255
        tensor += black
    return tensor


def convert_channels(rgb: np.ndarray, channel_count: int) -> np.ndarray:
    """Return (height, width, `channel_count`): `rgb` itself for 3 channels, and its BT.601 luma for 1."""
    return rgb if channel_count == 3 else cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None]
