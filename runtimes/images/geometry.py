"""Coordinate mapping between a photo and a model's input."""

import math

import cv2
import numpy as np

Size = tuple[int, int]
"""Width and height."""


def compute_content_box(
    width: int, height: int, size: int | Size, fit: str = "letterbox"
) -> tuple[int, int, int, int]:
    """Locate the resized photo inside the model's input.

    Args:
        width: The photo's width.
        height: The photo's height.
        size: The input's side, or its width and height.
        fit: "letterbox" or "stretch".

    Returns:
        Left, top, width and height, in input pixels.
    """
    input_width, input_height = get_width_and_height(size)
    if fit == "stretch":
        return 0, 0, input_width, input_height
    is_wider = width * input_height >= height * input_width
    numerator, denominator = (input_width, width) if is_wider else (input_height, height)
    box_width, box_height = (
        max(1, (2 * side * numerator + denominator) // (2 * denominator)) for side in (width, height)
    )
    return (input_width - box_width) // 2, (input_height - box_height) // 2, box_width, box_height


def compute_crop_box(
    photo_size: Size, input_size: Size, crop_fraction: float
) -> tuple[float, float, float, float]:
    """Locate the region that torchvision's `Resize` and `CenterCrop` keep.

    Args:
        photo_size: The photo's width and height.
        input_size: The input's width and height.
        crop_fraction: The ratio of the input size to the size that the resized photo covers.

    Returns:
        Left, top, right and bottom, as fractions of the photo's width and height.
    """
    (width, height), (input_width, input_height) = photo_size, input_size
    resized_width, resized_height = (math.floor(side / crop_fraction) for side in input_size)
    if width * resized_height >= height * resized_width:
        resized_width = width * resized_height // height
    else:
        resized_height = height * resized_width // width
    left, top = round((resized_width - input_width) / 2), round((resized_height - input_height) / 2)
    return (
        left / resized_width,
        top / resized_height,
        (left + input_width) / resized_width,
        (top + input_height) / resized_height,
    )


def scale_box(box: tuple[float, ...], size: Size) -> tuple[slice, slice]:
    """Convert a box in fractions to array slices.

    Args:
        box: Left, top, right and bottom, in 0..1.
        size: The array's width and height.

    Returns:
        The rows and the columns, each with at least one pixel.
    """
    slices = []
    for start, stop, length in ((box[1], box[3], size[1]), (box[0], box[2], size[0])):
        first = min(round(start * length), length - 1)
        slices.append(slice(first, max(first + 1, round(stop * length))))
    return slices[0], slices[1]


def get_width_and_height(size: int | Size) -> Size:
    """Expand a square's side to a (width, height) pair, and return a pair unchanged."""
    return size if isinstance(size, tuple) else (size, size)


def resize_area(rgb: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize with area averaging along an axis that shrinks, and bilinearly along one that grows.

    Args:
        rgb: uint8, (rows, columns, 3).
        width: The result's width.
        height: The result's height.

    Returns:
        uint8, (height, width, 3).
    """
    if rgb.strides[2] < 0:  # OpenCV would first copy a bgr[..., ::-1] view, which is slow.
        return resize_area(rgb[..., ::-1], width, height)[..., ::-1]
    # OpenCV has a fast path for a factor of 2. Below three times the target size, halving would blur.
    while all(
        side % 2 == 0 and side >= 3 * target
        for side, target in zip(rgb.shape[:2], (height, width), strict=True)
    ):
        rgb = cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    if rgb.shape[0] >= height and rgb.shape[1] >= width:
        return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
    # INTER_AREA averages only if neither axis grows, so an axis that shrinks is resized first.
    rgb = cv2.resize(rgb, (min(width, rgb.shape[1]), min(height, rgb.shape[0])), interpolation=cv2.INTER_AREA)
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_LINEAR)
