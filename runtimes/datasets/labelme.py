"""LabelMe's JSON: one file for each photo."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import TumambaError
from ..images.decoding import read_upright
from .shapes import Polygon, Shape, ShapeAnnotation, UnsupportedShape, parse_size, validate_coordinates
from .text_files import translate_format_errors


@dataclass(frozen=True)
class MaskPatch:
    """A shape of type "mask", which LabelMe's AI tools write: a PNG and its offset."""

    left: int
    top: int
    png: bytes

    def paint(self, mask: np.ndarray, value: int) -> None:
        try:
            patch = np.asarray(read_upright(self.png).convert("L")) > 0
        except TumambaError as error:
            raise ValueError("a shape's mask is not a valid PNG") from error
        patch = patch[max(0, -self.top) :, max(0, -self.left) :]
        window = mask[max(0, self.top) :, max(0, self.left) :][: patch.shape[0], : patch.shape[1]]
        window[patch[: window.shape[0], : window.shape[1]]] = value


def read_labelme(file: Path, document: dict[str, Any]) -> ShapeAnnotation:
    """Parse a LabelMe document.

    Args:
        file: The document's file.
        document: The parsed JSON.

    Returns:
        The photo's annotation.
    """
    with translate_format_errors(file, "LabelMe JSON"):
        shapes = tuple((str(shape["label"]), _parse_shape(shape)) for shape in document["shapes"])
        return ShapeAnnotation(
            file, parse_size(document.get("imageWidth"), document.get("imageHeight")), shapes
        )


def _parse_shape(shape: dict[str, Any]) -> Shape:
    shape_type, points = shape.get("shape_type") or "polygon", np.array(shape["points"], np.float64)
    validate_coordinates(points)
    if shape_type in ("polygon", "linestrip"):
        return Polygon.from_points(points)
    if shape_type == "circle":
        angles = np.linspace(0, 2 * np.pi, 180)
        radius = np.linalg.norm(points[1] - points[0])
        return Polygon.from_points(points[0] + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1))
    if shape_type == "mask":
        return MaskPatch(int(points[0][0]), int(points[0][1]), base64.b64decode(shape["mask"]))
    return UnsupportedShape(shape_type)
