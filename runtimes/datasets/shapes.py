"""The shapes of LabelMe, COCO and YOLO annotations, and the mapping of their labels to classes."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from ..errors import TumambaError
from ..images.decoding import MAX_PIXELS
from ..images.geometry import Size
from ..images.upsampling import get_class_dtype
from .names import is_tongue_label, is_void_label, normalize_label, parse_name
from .sample import ClassSet, format_note
from .text_files import translate_format_errors

_MAX_COORDINATE = 1e6


class Shape(Protocol):
    def paint(self, mask: np.ndarray, value: int) -> None:
        """Set the shape's pixels in `mask` to `value`."""
        ...


@dataclass(frozen=True)
class Polygon:
    coordinates: "array[float]"
    """x, y, x, y..."""
    is_relative: bool = False
    """The coordinates are fractions of the image's size."""

    @classmethod
    def from_points(cls, points: Iterable, is_relative: bool = False) -> "Polygon":
        """Validate `points`, which are flat or in pairs. Raises ValueError."""
        xy = np.array(points, np.float64).reshape(-1, 2)
        if len(xy) < 3:
            raise ValueError("a polygon needs three points")
        validate_coordinates(xy)
        return cls(array("f", xy.ravel()), is_relative)

    def paint(self, mask: np.ndarray, value: int) -> None:
        xy = np.reshape(self.coordinates, (-1, 2)) * (mask.shape[::-1] if self.is_relative else 1)
        if not self.is_relative and xy.max() <= 1:
            raise ValueError("its points are fractions, not pixels")
        # A vertex belongs to the pixel that contains it. The offset absorbs the rounding of fractions.
        cv2.fillPoly(mask, [np.floor(xy + 0.1).astype(np.int32)], (value,))


@dataclass(frozen=True)
class UnsupportedShape:
    """A box, line or point. It is an error if its class has no other shape in the photo."""

    shape_type: str = "box"

    def paint(self, mask: np.ndarray, value: int) -> None:
        pass


@dataclass(frozen=True)
class ShapeAnnotation:
    """One photo's labelled shapes, in painting order."""

    file: Path
    size: Size | None
    shapes: tuple[tuple[str, Shape], ...]
    values: Mapping[str, int] = field(default_factory=dict)
    """The mask value of each label that is painted. `assign_classes` sets it."""
    class_count: int = 2
    background: int = 0

    def rasterize(self, size: Size) -> tuple[np.ndarray, list[str]]:
        with translate_format_errors(self.file, "annotation"):
            mask = np.full((self.size or size)[::-1], self.background, get_class_dtype(self.class_count))
            for label, shape in self.shapes:
                if label in self.values:
                    shape.paint(mask, self.values[label])
        return mask, []


def validate_coordinates(points: np.ndarray) -> None:
    """Raise ValueError for a NaN, infinite or implausibly large coordinate."""
    if not (np.abs(points) < _MAX_COORDINATE).all():
        raise ValueError(f"coordinates must be finite numbers below {_MAX_COORDINATE:.0f}")


def parse_size(width: Any, height: Any) -> Size | None:
    """Validate an annotation's image size, and return None if it has none. Raises ValueError."""
    if not (width and height):
        return None
    if not (min(float(width), float(height)) >= 1 and float(width) * float(height) <= MAX_PIXELS):
        raise ValueError(f"the image size {width}x{height} is out of range")
    return int(width), int(height)


def assign_classes(
    annotations: Mapping[Path, ShapeAnnotation], classes: ClassSet | None
) -> tuple[dict[Path, ShapeAnnotation], list[str]]:
    """Map the labels of one set's shapes to class indices.

    Args:
        annotations: Each photo's annotation.
        classes: The model's classes. None for a tongue model.

    Returns:
        The annotations with their `values`, and notes for the summary.
    """
    class_set = classes or ClassSet(2)
    indices = class_set.build_index()
    background = next((index for name, index in indices.items() if parse_name(name).is_negative), 0)
    all_labels = {label for annotation in annotations.values() for label, _ in annotation.shapes}
    values = {label: background for label in all_labels if parse_name(label).is_negative}
    values |= {label: class_set.void_value for label in all_labels if is_void_label(label)}
    values |= {
        label: indices[normalize_label(label)] for label in all_labels if normalize_label(label) in indices
    }
    unknown = all_labels - values.keys()
    names = set(map(normalize_label, unknown))
    if class_set.count == 2 and 1 - background not in values.values():
        foreground = names if len(names) == 1 else set() if classes else set(filter(is_tongue_label, names))
        values |= {label: 1 - background for label in unknown if normalize_label(label) in foreground}
    # A label that never occurs beside the foreground may be a misspelling of it, so it is not ignored.
    ignored = {
        normalize_label(label)
        for annotation in annotations.values()
        if class_set.count == 2 and any(values.get(label) == 1 - background for label, _ in annotation.shapes)
        for label, _ in annotation.shapes
        if label not in values
    }
    for photo, annotation in annotations.items():
        for label, _ in annotation.shapes:
            if label not in values and normalize_label(label) not in ignored:
                raise _create_label_error(annotation.file, label, all_labels, classes)
        _validate_shape_types(photo, annotation, values, (background, class_set.void_value))
    renamed = {normalize_label(label) for label in unknown if label in values} - {"tongue"}
    notes = format_note(
        f"Labels read as {'class 1' if classes else 'the tongue'}", sorted(map(repr, renamed))
    )
    return {
        photo: replace(annotation, values=values, class_count=class_set.count, background=background)
        for photo, annotation in annotations.items()
    }, notes + format_note("Labels read as background", sorted(map(repr, ignored)))


def _validate_shape_types(
    photo: Path, annotation: ShapeAnnotation, values: Mapping[str, int], optional_values: tuple[int, ...]
) -> None:
    painted = {
        values.get(label) for label, shape in annotation.shapes if not isinstance(shape, UnsupportedShape)
    }
    for label, shape in annotation.shapes:
        if isinstance(shape, UnsupportedShape) and values.get(label) not in {
            None,
            *optional_values,
            *painted,
        }:
            raise TumambaError(
                f"{annotation.file} has only a {shape.shape_type} for {label!r} in {photo.name}. "
                "Annotate it with a polygon or a mask, or remove the photo."
            )


def _create_label_error(
    file: Path, label: str, all_labels: set[str], classes: ClassSet | None
) -> TumambaError:
    if classes is None:
        hint = "Name the tongue's class 'tongue'"
    elif classes.names:
        hint = "Use the class names that the model was exported with"
    else:
        hint = "Export the model with its labels, and use those names"
    return TumambaError(
        f"{file} has the unknown label {label!r}; the set's labels are {sorted(all_labels)[:20]}. "
        f"{hint} (for YOLO, in data.yaml or classes.txt)."
    )
