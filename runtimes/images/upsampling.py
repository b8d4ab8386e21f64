"""Conversion of a model's logits to a mask at the photo's size."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from .geometry import Size, compute_content_box, get_width_and_height

_BLOCK_PIXELS = 1 << 16  # fits in the CPU cache


@dataclass(frozen=True)
class _Axis:
    """The mapping between photo pixels and logit cells along one axis."""

    pixel_count: int
    content_offset: int
    content_length: int
    input_length: int
    cell_count: int

    def compute_positions(self) -> np.ndarray:
        """Each pixel center's coordinate, where cell i's center is at i."""
        centers = np.arange(self.pixel_count) + 0.5
        in_input = self.content_offset + centers * self.content_length / self.pixel_count
        return in_input * self.cell_count / self.input_length - 0.5

    def find_content_cells(self) -> np.ndarray:
        """A boolean for each cell: whether its center is on the photo, and not on padding."""
        centers = (np.arange(self.cell_count) + 0.5) * self.input_length / self.cell_count
        return (centers >= self.content_offset) & (centers < self.content_offset + self.content_length)

    def compute_taps(self, cells: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        """For the pixels that depend on `cells`: the first index, each lower cell and the upper's weight."""
        positions = self.compute_positions()
        start, stop = np.searchsorted(positions, (cells.min() - 1, cells.max() + 1))
        weights, lower_cells = np.modf(positions[start:stop].clip(0, self.cell_count - 1))
        return int(start), lower_cells.astype(np.intp), weights.astype(np.float32)


def upsample_to_mask(
    logits: np.ndarray,
    width: int,
    height: int,
    input_size: int | Size,
    fit: str = "letterbox",
    threshold: float = 0.0,
    min_area: float = 0.0,
) -> np.ndarray:
    """Upsample one channel of logits bilinearly to the photo, and threshold it.

    Args:
        logits: (rows, columns), covering the model's input at any resolution.
        width: The photo's width.
        height: The photo's height.
        input_size: The input's side, or its width and height.
        fit: "letterbox" or "stretch".
        threshold: A pixel is foreground above this value.
        min_area: The mask is empty if a smaller fraction of the logits on the photo exceeds `threshold`.

    Returns:
        bool, (height, width).
    """
    logits = np.asarray(logits, np.float32)
    y_axis, x_axis = _create_axes(logits.shape, width, height, input_size, fit)
    is_foreground = logits > threshold
    mask = np.zeros((height, width), bool)
    on_photo = is_foreground[y_axis.find_content_cells()][:, x_axis.find_content_cells()]
    if np.count_nonzero(on_photo) >= min_area * on_photo.size:
        for region, values in _interpolate_blocks(logits, is_foreground, y_axis, x_axis):
            np.greater(values, threshold, out=mask[region])
    return mask


def upsample_to_classes(
    logits: np.ndarray, width: int, height: int, input_size: Size, fit: str
) -> np.ndarray:
    """Upsample every class's logits bilinearly to the photo, and take the argmax.

    Args:
        logits: (classes, rows, columns), covering the model's input at any resolution.
        width: The photo's width.
        height: The photo's height.
        input_size: The input's width and height.
        fit: "letterbox" or "stretch".

    Returns:
        Class indices, (height, width), with the dtype of `get_class_dtype`.
    """
    logits = np.ascontiguousarray(logits, np.float32)
    if len(logits) == 2:
        return upsample_to_mask(logits[1] - logits[0], width, height, input_size, fit).view(np.uint8)
    y_axis, x_axis = _create_axes(logits.shape[1:], width, height, input_size, fit)
    # This bounds the maximum over classes near each cell, so a class can win only where it reaches it.
    neighborhood = np.ones((3, 3), np.uint8)
    lower_bound = np.max([cv2.erode(plane, neighborhood) for plane in logits], axis=0)
    classes = np.zeros((height, width), get_class_dtype(len(logits)))
    maximum = np.full((height, width), -np.inf, np.float32)
    for index, plane in enumerate(logits):
        for region, values in _interpolate_blocks(plane, plane >= lower_bound, y_axis, x_axis):
            np.copyto(classes[region], index, where=values > maximum[region])
            np.maximum(maximum[region], values, out=maximum[region])
    return classes


def upsample_nearest(classes: np.ndarray, width: int, height: int, input_size: Size, fit: str) -> np.ndarray:
    """Upsample class indices to the photo. The arguments are those of `upsample_to_classes`.

    Returns:
        (height, width), with the dtype of `classes`.
    """
    rows, columns = (
        np.floor(axis.compute_positions() + 0.5).astype(np.intp).clip(0, axis.cell_count - 1)
        for axis in _create_axes(classes.shape, width, height, input_size, fit)
    )
    return classes.take(columns, axis=1).take(rows, axis=0)


def get_class_dtype(class_count: int) -> np.dtype:
    """Return the smallest unsigned dtype whose maximum, which marks void pixels, is not a class index."""
    return np.dtype(np.uint8 if class_count < 256 else np.uint16)


def _create_axes(
    shape: tuple[int, ...], width: int, height: int, input_size: int | Size, fit: str
) -> tuple[_Axis, _Axis]:
    left, top, box_width, box_height = compute_content_box(width, height, input_size, fit)
    input_width, input_height = get_width_and_height(input_size)
    return (
        _Axis(height, top, box_height, input_height, shape[0]),
        _Axis(width, left, box_width, input_width, shape[1]),
    )


def _interpolate_blocks(
    logits: np.ndarray, is_candidate: np.ndarray, y_axis: _Axis, x_axis: _Axis
) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """Yield photo regions and their values, over the bounding box of the pixels next to a candidate cell."""
    candidate_rows, candidate_columns = (np.flatnonzero(is_candidate.any(axis)) for axis in (1, 0))
    if not len(candidate_rows):
        return
    top, y_cells, y_weights = y_axis.compute_taps(candidate_rows)
    left, x_cells, x_weights = x_axis.compute_taps(candidate_columns)
    padded = np.pad(logits, (0, 1), "edge")
    rows = padded.take(x_cells, axis=1) + np.diff(padded).take(x_cells, axis=1) * x_weights
    slopes = np.diff(rows, axis=0)
    step = 1 + _BLOCK_PIXELS // max(1, len(x_cells))
    for start in range(0, len(y_cells), step):
        block = slice(start, start + step)
        values = slopes[y_cells[block]]
        values *= y_weights[block, None]
        values += rows[y_cells[block]]
        yield (slice(top + start, top + start + len(values)), slice(left, left + len(x_cells))), values
