"""Running a fixed-size image-to-image model on a photo of any size, in blended overlapping tiles."""

import math
from collections.abc import Callable

import numpy as np

from .geometry import Size

_MIN_OVERLAP = 32


def apply_tiled(
    function: Callable[[np.ndarray], np.ndarray], rgb: np.ndarray, tile_size: Size, scale: int
) -> np.ndarray:
    """Apply `function` to overlapping tiles and blend the results. One row of tiles is held in float.

    Args:
        function: Maps a uint8 (tile height, tile width, 3) array to float32 (rows, columns, channels) in
            0..255, `scale` times as large.
        rgb: The photo: uint8, (height, width, 3). A side shorter than the tile's is padded by reflection.
        tile_size: The tile's width and height.
        scale: The ratio of output size to input size.

    Returns:
        uint8, (height * scale, width * scale, channels).
    """
    (height, width), (tile_width, tile_height) = rgb.shape[:2], tile_size
    rgb = pad_to_tile(rgb, tile_size)
    tops, row_weights = _plan_tiles(rgb.shape[0], tile_height, scale)
    lefts, column_weights = _plan_tiles(rgb.shape[1], tile_width, scale)
    strips, overlap = [], None
    for top, bottom, row_weight in zip(tops, [*tops[1:], rgb.shape[0]], row_weights, strict=True):
        band = None
        for left, column_weight in zip(lefts, column_weights, strict=True):
            tile = function(rgb[top : top + tile_height, left : left + tile_width])
            if band is None:
                band = np.zeros((len(tile), rgb.shape[1] * scale, tile.shape[2]), np.float32)
            band[:, left * scale : (left + tile_width) * scale] += tile * column_weight[:, None]
        assert band is not None
        band *= row_weight[:, None, None]
        if overlap is not None:
            band[: len(overlap)] += overlap
        complete, overlap = np.split(band, [(bottom - top) * scale])
        strips.append(np.rint(complete).clip(0, 255).astype(np.uint8))
    return np.concatenate(strips)[: height * scale, : width * scale]


def pad_to_tile(rgb: np.ndarray, tile_size: Size) -> np.ndarray:
    """Return `rgb`, padded by reflection on the right and at the bottom if it is smaller than `tile_size`."""
    rows, columns = max(0, tile_size[1] - rgb.shape[0]), max(0, tile_size[0] - rgb.shape[1])
    return np.pad(rgb, ((0, rows), (0, columns), (0, 0)), "reflect") if rows or columns else rgb


def _plan_tiles(length: int, tile_length: int, scale: int) -> tuple[list[int], list[np.ndarray]]:
    """Each tile's start along one axis, and its output pixels' weights, which sum to 1 over the tiles."""
    overlap = min(tile_length // 2, max(_MIN_OVERLAP, tile_length // 4))
    tile_count = 1 + math.ceil((length - tile_length) / (tile_length - overlap))
    starts = np.linspace(0, length - tile_length, tile_count).round().astype(int).tolist()
    # The model's own padding distorts a tile's border, so the outer quarter of the overlap has no weight.
    distances = (np.arange(tile_length * scale, dtype=np.float32) + 0.5) / scale
    ramp = (2 * distances / max(overlap, 1) - 0.5).clip(0, 1)
    total, weights = np.zeros(length * scale, np.float32), []
    for start in starts:
        weight = np.ones_like(ramp)
        if start > 0:
            weight *= ramp
        if start < starts[-1]:
            weight *= ramp[::-1]
        total[start * scale :][: len(weight)] += weight
        weights.append(weight)
    return starts, [
        weight / total[start * scale :][: len(weight)] for start, weight in zip(starts, weights, strict=True)
    ]
