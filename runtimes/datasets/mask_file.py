"""A mask image whose values have been assigned to classes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ..errors import TumambaError
from ..images.geometry import Size
from ..images.upsampling import get_class_dtype
from .mask_colors import (
    Color,
    MaskColors,
    decode_mask,
    select_lighter,
)
from .sample import ClassSet

HAS_VOID = "Masks with void pixels, which are neither trained on nor scored"


@dataclass(frozen=True)
class MaskFile:
    """A mask image with the class of each of its colors."""

    file: Path
    size: Size
    values: Mapping[Color, int]
    is_soft: bool = False
    """Every pixel takes the class of the nearer of the first two colors."""
    class_count: int = 2
    remarks: tuple[str, ...] = ()
    error: str | None = None
    """Why this file alone is ambiguous. It is raised on reading, so the set's other files stay usable."""

    def rasterize(self, size: Size) -> tuple[np.ndarray, list[str]]:
        if self.error:
            raise TumambaError(self.error)
        pixels, palette = decode_mask(self.file, use_indices=self.class_count > 2)
        dtype = get_class_dtype(self.class_count)
        if pixels.ndim == 3:
            return self._map_colors(pixels, dtype), list(self.remarks)
        if palette is None:
            palette = np.arange(256**pixels.itemsize, dtype=pixels.dtype).repeat(3).reshape(-1, 3)
        table = self._map_colors(palette[None], dtype)[0]
        return cv2.LUT(pixels, table) if len(table) == 256 else table[pixels], list(self.remarks)

    def _map_colors(self, rgb: np.ndarray, dtype: np.dtype) -> np.ndarray:
        mask, entries = np.zeros(rgb.shape[:2], dtype), list(self.values.items())
        if self.is_soft:
            (dark, dark_value), (light, light_value), *entries = entries
            mask[:] = np.where(select_lighter(rgb, dark, light), light_value, dark_value)
        for color, value in entries:
            if value:
                mask[cv2.inRange(rgb, np.array(color), np.array(color)) > 0] = value
        return mask


def apply_values(
    masks: Sequence[MaskColors], values: Mapping[Color, int], class_count: int, remarks: tuple[str, ...] = ()
) -> Iterator[MaskFile]:
    """Yield an annotation for each of `masks`, where `values` gives each color's class."""
    void_value = ClassSet(class_count).void_value
    for mask in masks:
        own = {color: values[color] for color in mask.colors} | ({mask.void: void_value} if mask.void else {})
        own_remarks = (*remarks, HAS_VOID) if void_value in own.values() else remarks
        yield MaskFile(mask.file, mask.size, own, mask.is_soft, class_count, own_remarks)


def format_color(color: Color) -> str:
    """Format a gray level as one number, and any other color as a triple."""
    return str(color[0]) if len(set(color)) == 1 else str(color)
