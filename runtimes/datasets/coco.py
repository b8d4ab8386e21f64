"""COCO's JSON: one file for a set, with polygons or run-length encodings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .shapes import Polygon, Shape, ShapeAnnotation, UnsupportedShape, parse_size
from .text_files import translate_format_errors


@dataclass(frozen=True)
class RunLengths:
    counts: str | tuple[int, ...]
    """Alternating runs of background and foreground, in column-major order."""
    shape: tuple[int, ...] | None
    """The encoded mask's height and width, if the file records them."""

    def paint(self, mask: np.ndarray, value: int) -> None:
        counts = _decode_counts(self.counts) if isinstance(self.counts, str) else self.counts
        if sum(counts) != mask.size or min(counts) < 0 or self.shape not in (None, mask.shape):
            raise ValueError("run lengths do not match the image's size")
        mask.T[np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(mask.T.shape)] = value


def read_coco(file: Path, document: dict[str, Any]) -> list[tuple[str, ShapeAnnotation]]:
    """Parse a COCO document.

    Args:
        file: The document's file.
        document: The parsed JSON.

    Returns:
        Each image's `file_name` and annotation.
    """
    with translate_format_errors(file, "COCO JSON"):
        labels = {str(category["id"]): str(category["name"]) for category in document.get("categories", [])}
        shapes: dict[str, list[tuple[str, Shape]]] = {str(image["id"]): [] for image in document["images"]}
        if len(shapes) < len(document["images"]):
            raise ValueError("two images have the same id")
        for annotation in document["annotations"]:
            image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
            if image_id not in shapes:
                raise ValueError(f"no image has the id {image_id}")
            label = labels.get(category_id, category_id)
            shapes[image_id] += [(label, shape) for shape in _parse_shapes(annotation.get("segmentation"))]
        annotations = []
        for image in document["images"]:
            size = parse_size(image.get("width"), image.get("height"))
            annotation = ShapeAnnotation(file, size, tuple(shapes[str(image["id"])]))
            annotations.append((str(image["file_name"]), annotation))
        return annotations


def _parse_shapes(segmentation: Any) -> list[Shape]:
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        shape = tuple(map(int, segmentation.get("size", ()))) or None
        return [RunLengths(counts if isinstance(counts, str) else tuple(map(int, counts)), shape)]
    # Contours that were traced from masks include degenerate ones of one or two points.
    polygons: list[Shape] = [Polygon.from_points(points) for points in segmentation or [] if len(points) > 4]
    return polygons or [UnsupportedShape()]


def _decode_counts(text: str) -> list[int]:
    """Each character holds five bits and a continuation flag. From the fourth run on, values are deltas."""
    counts: list[int] = []
    number = bit_count = 0
    for character in text:
        has_more, digit = divmod(ord(character) - 48, 32)
        number, bit_count = number | digit << bit_count, bit_count + 5
        if not has_more:
            signed = number - (1 << bit_count) if digit >= 16 else number
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            number = bit_count = 0
    return counts
