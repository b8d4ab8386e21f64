"""Encoders for the images that `predict` writes. None copies the photo's EXIF or XMP."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import cv2
import numpy as np
from isal import isal_zlib
from PIL import Image

from .color import create_class_palette
from .decoding import Photo

OVERLAY_SIDE = 2048
_OUTLINE_COLOR = (0, 255, 128)
_STRIP_ROWS = 64
_PNG_GRAY, _PNG_RGB, _PNG_PALETTE, _PNG_RGBA = 0, 2, 3, 6
_PNG_FILTER_UP = 2


def write_mask(stream: BinaryIO, mask: np.ndarray) -> None:
    """Write a mask as PNG.

    Args:
        stream: The destination.
        mask: bool, written as 0 and 255; uint8 class indices, written with VOC's palette; or uint16 class
            indices, written as 16-bit gray.
    """
    strips = (strip for _, strip in _iterate_strips(mask))
    if mask.dtype == bool:
        _write_png(stream, mask.shape, _PNG_GRAY, (strip * np.uint8(255) for strip in strips))
    elif mask.dtype == np.uint8:
        _write_png(stream, mask.shape, _PNG_PALETTE, strips)
    else:
        Image.fromarray(mask).save(stream, "PNG", compress_level=1)


def write_image(stream: BinaryIO, pixels: np.ndarray) -> None:
    """Write an image as PNG.

    Args:
        stream: The destination.
        pixels: uint8, (height, width) or (height, width, 3).
    """
    color_type = _PNG_GRAY if pixels.ndim == 2 else _PNG_RGB
    _write_png(stream, pixels.shape, color_type, (strip for _, strip in _iterate_strips(pixels)))


def draw_overlay(rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Draw a mask on its photo.

    Args:
        rgb: uint8, (height, width, 3).
        mask: (height, width). A boolean mask is outlined, and the background dimmed. Class indices above 0
            are tinted with their VOC colors.

    Returns:
        uint8, (height, width, 3).
    """
    if mask.dtype != bool:
        colors = create_class_palette(int(mask.max()) + 1).take(mask, axis=0)
        return cv2.copyTo(cv2.addWeighted(rgb, 0.5, colors, 0.9, 0), (mask > 0).view(np.uint8), rgb.copy())
    foreground = np.ascontiguousarray(mask, np.uint8)
    overlay = cv2.copyTo(rgb, foreground, cv2.convertScaleAbs(rgb, alpha=0.6))
    outlines, _ = cv2.findContours(foreground, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(overlay, outlines, -1, _OUTLINE_COLOR, thickness=1 + max(foreground.shape) // 600)


def write_overlay(stream: BinaryIO, mask: np.ndarray, photo: Photo) -> None:
    """Write `draw_overlay`'s image as JPEG, at most OVERLAY_SIDE pixels a side.

    Args:
        stream: The destination.
        mask: The mask at the upright photo's size.
        photo: The photo, decoded at full scale.
    """
    factor = math.ceil(max(photo.size) / OVERLAY_SIDE)
    overlay = draw_overlay(photo.downscale(factor).get_stored_pixels(), mask[::factor, ::factor])
    Image.fromarray(overlay).save(stream, "JPEG", quality=88, icc_profile=photo.profile)


def write_cutout(stream: BinaryIO, mask: np.ndarray, photo: Photo) -> None:
    """Write the foreground's stored values and ICC profile as RGBA PNG. Every other pixel is zero.

    Args:
        stream: The destination.
        mask: bool, at the upright photo's size.
        photo: The photo, decoded at full scale.
    """

    def cut_strip(top: int, strip: np.ndarray) -> np.ndarray:
        rgba = np.zeros((*strip.shape, 4), np.uint8)
        columns = np.flatnonzero(strip.any(axis=0))
        if len(columns):
            left, right = int(columns[0]), int(columns[-1]) + 1
            pixels = cv2.cvtColor(
                photo.get_stored_pixels((left, top, right, top + len(strip))), cv2.COLOR_RGB2RGBA
            )
            rgba.view(np.uint32)[:, left:right] = pixels.view(np.uint32) * strip[:, left:right, None]
        return rgba

    _write_png(
        stream, mask.shape, _PNG_RGBA, (cut_strip(*strip) for strip in _iterate_strips(mask)), photo.profile
    )


def _iterate_strips(mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((top, mask[top : top + _STRIP_ROWS]) for top in range(0, len(mask), _STRIP_ROWS))


def _write_png(
    stream: BinaryIO,
    shape: tuple[int, ...],
    color_type: int,
    strips: Iterable[np.ndarray],
    profile: bytes | None = None,
) -> None:
    """Several times faster than Pillow's and OpenCV's encoders, and never holds the whole image."""

    def write_chunk(chunk_type: bytes, body: bytes) -> None:
        checksum = isal_zlib.crc32(body, isal_zlib.crc32(chunk_type))
        stream.writelines([struct.pack(">I", len(body)), chunk_type, body, struct.pack(">I", checksum)])

    stream.write(b"\x89PNG\r\n\x1a\n")
    write_chunk(b"IHDR", struct.pack(">IIBB3x", shape[1], shape[0], 8, color_type))
    if color_type == _PNG_PALETTE:
        write_chunk(b"PLTE", create_class_palette().tobytes())
    if profile:
        write_chunk(b"iCCP", b"ICC profile\0\0" + isal_zlib.compress(profile))
    compressor = isal_zlib.compressobj(1)
    row_above = 0
    for strip in strips:
        rows = strip.reshape(len(strip), -1)
        lines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
        lines[:, 0] = _PNG_FILTER_UP
        lines[0, 1:] = rows[0] - row_above
        np.subtract(rows[1:], rows[:-1], out=lines[1:, 1:])
        row_above = rows[-1]
        if compressed := compressor.compress(lines.data):
            write_chunk(b"IDAT", compressed)
    write_chunk(b"IDAT", compressor.flush())
    write_chunk(b"IEND", b"")
