"""One photo and its ground truth."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..errors import TumambaError
from ..images.decoding import Photo, apply_orientation, load_photo, open_image, read_photo
from ..images.geometry import Size
from ..images.upsampling import get_class_dtype
from .names import normalize_label
from .split_names import Split

VOID = 255
"""The value of a uint8 mask's pixels that belong to no class."""


@dataclass(frozen=True)
class ClassSet:
    """The classes of a classification or segmentation model."""

    count: int
    names: tuple[str, ...] = ()
    """By index. Empty if the model has no labels."""

    @property
    def void_value(self) -> int:
        """The value of pixels that belong to no class: VOID, or 65535 for more than 255 classes."""
        return int(np.iinfo(get_class_dtype(self.count)).max)

    def build_index(self) -> dict[str, int]:
        """Return each class's index by its `normalize_label` name."""
        return {normalize_label(name): index for index, name in enumerate(self.names)}


class Annotation(Protocol):
    """A source of one photo's true mask."""

    @property
    def file(self) -> Path: ...

    @property
    def size(self) -> Size | None:
        """The size of the annotated image, if the file records it."""
        ...

    def rasterize(self, size: Size) -> tuple[np.ndarray, list[str]]:
        """Return the mask, at the annotation's own size or else at `size`, and remarks for the summary."""
        ...


@dataclass(frozen=True)
class Sample:
    """A photo, and the ground truth of one task."""

    photo: Path
    annotation: Annotation | None = field(default=None, compare=False)
    """For segmentation. None if the whole photo is background."""
    split: Split | None = None
    root: Path | None = None
    """The directory that was searched."""
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Summary lines from the search, shared by all samples of a root."""
    class_index: int | None = None
    """For classification."""
    target: Path | None = None
    """For restoration: the reference image."""

    @property
    def has_annotation(self) -> bool:
        return self.annotation is not None

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the photo and its mask.

        Returns:
            The upright uint8 RGB photo, and its mask of class indices and VOID. The tongue is class 1.
        """
        photo = read_photo(self.photo)
        return load_photo(photo), self.read_mask(photo)[0]

    def read_mask(self, photo: Photo) -> tuple[np.ndarray, list[str]]:
        """Read the true mask.

        Args:
            photo: The decoded photo, which supplies the size and EXIF orientation.

        Returns:
            The mask at the upright photo's size, and remarks for the summary.
        """
        size, orientation = photo.size, photo.orientation
        if self.annotation is None:
            return np.zeros(size[::-1], np.uint8), []
        mask, remarks = self.annotation.rasterize(size)
        mask_size = mask.shape[1], mask.shape[0]
        if not is_compatible_size(mask_size, size, orientation):
            raise TumambaError(
                f"{self.annotation.file} has size {mask_size}, but {self.photo} has size {size}. "
                "Save the annotation at the photo's size."
            )
        if not _has_same_aspect_ratio(mask_size, size):
            mask = np.array(apply_orientation(Image.fromarray(mask), orientation))
            remarks.append("Annotated before the photo's EXIF rotation, and rotated to match")
        elif orientation != 1 and (orientation < 5 or size[0] == size[1]):
            remarks.append("Assumed to be annotated after the photo's EXIF rotation; the size fits both")
        if mask.shape != size[::-1]:
            mask = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
            remarks.append("Size mismatch with the same aspect ratio, resized to the photo")
        return mask, remarks


def read_header(path: Path) -> tuple[Size, int]:
    """Return an image's upright size and its EXIF orientation, without decoding it."""
    with open_image(path) as image:
        orientation = 1
        with suppress(SyntaxError, ValueError):  # corrupt EXIF does not invalidate the pixels
            # The PNG plugin's own getexif decodes every pixel.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        # Pillow reports a TIFF's upright size.
        if image.format == "TIFF" or orientation not in range(2, 9):
            return image.size, 1
        return (image.height, image.width) if orientation >= 5 else image.size, orientation


def is_compatible_size(mask_size: Size, photo_size: Size, orientation: int) -> bool:
    """Return whether a mask has the photo's aspect ratio, after or before its EXIF `orientation`."""
    return _has_same_aspect_ratio(mask_size, photo_size) or (
        orientation >= 5 and _has_same_aspect_ratio((mask_size[1], mask_size[0]), photo_size)
    )


def _has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Allows for the rounding of one side."""
    return abs(first[0] * second[1] - first[1] * second[0]) < max(*first, *second)


def format_note(heading: str, items: Sequence[object], limit: int = 10) -> list[str]:
    """Return one summary line with `heading` and the first `limit` items, or no line if there are none."""
    remainder = f" and {len(items) - limit} more" if len(items) > limit else ""
    return [f"{heading} ({len(items)}): {', '.join(map(str, items[:limit]))}{remainder}"] if items else []
