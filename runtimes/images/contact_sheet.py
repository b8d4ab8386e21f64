"""A contact sheet of photos with the outlines of their masks."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from ..utils.files import open_atomic
from .geometry import compute_content_box
from .preprocessing import resize_to_input

TILE_SIZE, COLUMN_COUNT = 320, 4
OUTLINE_COLORS = ((0, 255, 0), (0, 110, 255))


def draw_outlines(path: Path, photos: Iterable[Sequence[np.ndarray]], captions: Sequence[str] = ()) -> None:
    """Write a contact sheet.

    Args:
        path: The PNG or JPEG file to write.
        photos: For each tile: an RGB photo, then optionally its true mask, outlined in green, and its
            predicted mask, outlined in blue. A mask is boolean or holds class indices.
        captions: The text on each tile.
    """
    tiles = [_draw_tile(*photo) for photo in photos]
    row_count = -(-len(tiles) // COLUMN_COUNT)
    sheet = Image.new("RGB", (min(len(tiles), COLUMN_COUNT) * TILE_SIZE, row_count * TILE_SIZE))
    for tile, caption in zip(tiles, captions, strict=False):
        ImageDraw.Draw(tile).text((4, 4), caption, font_size=15, stroke_width=2, stroke_fill="black")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % COLUMN_COUNT * TILE_SIZE, index // COLUMN_COUNT * TILE_SIZE))
    with open_atomic(path) as stream:
        sheet.save(stream, Image.registered_extensions()[path.suffix.lower()], compress_level=1)


def _draw_tile(rgb: np.ndarray, *masks: np.ndarray) -> Image.Image:
    tile = resize_to_input(np.ascontiguousarray(rgb), TILE_SIZE)
    left, top, *size = compute_content_box(rgb.shape[1], rgb.shape[0], TILE_SIZE)
    for mask, color in zip(masks, OUTLINE_COLORS, strict=False):
        classes = cv2.resize(mask.astype(np.uint16), size, interpolation=cv2.INTER_NEAREST_EXACT)
        for index in np.unique(classes[classes > 0]):
            region = (classes == index).view(np.uint8)
            outlines, _ = cv2.findContours(region, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
            cv2.drawContours(tile, outlines, -1, color, offset=(left, top))
    return Image.fromarray(tile)
