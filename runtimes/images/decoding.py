"""Photo discovery and decoding, for the formats that phones and cameras write."""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import TumambaError
from .color import convert_to_rgb, convert_to_srgb

MAX_PIXELS = 250_000_000
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".heic", ".heif", ".hif", ".avif"),
    *(".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
}
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|....ftyp(hei[cx]|mif1)", re.DOTALL)
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = str | Path | bytes | Image.Image

pillow_heif.register_heif_opener()
# Pillow warns at this count and refuses twice as much. Its default refuses a 200 MP phone's photos.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Photo:
    """A decoded photo. Rotation and color conversion are deferred until after downscaling."""

    image: Image.Image
    """RGB as stored: not upright, in the photo's own color space, and perhaps at a reduced scale."""
    orientation: int
    profile: bytes | None
    size: tuple[int, int]
    """Width and height of the upright photo at full scale."""

    @property
    def is_reduced(self) -> bool:
        return max(self.image.size) < max(self.size)

    def downscale(self, factor: int) -> "Photo":
        """Return the photo with each side divided by `factor`; `size` is unchanged."""
        if factor < 2:
            return self
        return replace(self, image=_trim_partial_pixel(self.image.reduce(factor), self.image.size, factor))

    def get_srgb_pixels(self) -> np.ndarray:
        """Return the upright pixels in sRGB: uint8, (rows, columns, 3)."""
        return np.array(convert_to_srgb(apply_orientation(self.image, self.orientation), self.profile))

    def get_stored_pixels(self, box: tuple[int, int, int, int] | None = None) -> np.ndarray:
        """Return the upright pixels in the photo's color space, within `box` (left, top, right, bottom)."""
        image = self.image
        if box is not None:
            left, top, right, bottom = box
            width, height = _get_upright_size(image.size, self.orientation)
            if self.orientation in (2, 3, 6, 7):
                left, right = width - right, width - left
            if self.orientation in (3, 4, 7, 8):
                top, bottom = height - bottom, height - top
            image = image.crop(
                (top, left, bottom, right) if self.orientation > 4 else (left, top, right, bottom)
            )
        return np.array(apply_orientation(image, self.orientation))


PhotoSource = ImageSource | Photo | np.ndarray


def load_photo(source: PhotoSource, min_side: int | None = None) -> np.ndarray:
    """Decode a photo to upright sRGB.

    Args:
        source: A path, a file's bytes, a PIL image, a `Photo`, or a uint8 RGB array, which is only validated.
        min_side: If given, the photo is downscaled by the largest integer factor that keeps both sides
            at least this long.

    Returns:
        uint8, (height, width, 3).
    """
    return load_photo_with_size(source, min_side)[0]


def load_photo_with_size(source: PhotoSource, min_side: int | None) -> tuple[np.ndarray, tuple[int, int]]:
    """Decode a photo as `load_photo` does, with the same arguments.

    Returns:
        The pixels, and the upright photo's width and height at full scale.
    """
    if isinstance(source, np.ndarray):
        _validate_array(source)
        return source, (source.shape[1], source.shape[0])
    photo = source if isinstance(source, Photo) else read_photo(source, min_side)
    return photo.downscale(min(photo.image.size) // min_side if min_side else 1).get_srgb_pixels(), photo.size


def read_photo(source: ImageSource, min_side: int | None = None) -> Photo:
    """Decode a photo without rotating it or converting its color space.

    Args:
        source: A path, a file's bytes or a PIL image.
        min_side: If given, a JPEG file is decoded at the smallest scale that keeps both sides this long.

    Returns:
        The decoded photo.
    """
    with open_image(source) as image:
        stored_size = image.size
        # Other formats' drafts are embedded thumbnails, and a caller's image must not be modified.
        can_draft = image.format in ("JPEG", "MPO") and image is not source
        draft = image.draft(None, (min_side, min_side)) if can_draft and min_side else None
        orientation = _decode_image(image)
        rgb, profile = convert_to_rgb(image)
        if draft is None:
            stored_size = rgb.size
        else:
            rgb = _trim_partial_pixel(rgb, stored_size, round(stored_size[0] / draft[1][2]))
    return Photo(rgb, orientation, profile, _get_upright_size(stored_size, orientation))


def read_upright(source: ImageSource) -> Image.Image:
    """Decode an image, such as a mask, without converting its mode.

    Args:
        source: A path, a file's bytes or a PIL image.

    Returns:
        The image, with its EXIF orientation applied.
    """
    with open_image(source) as image:
        return apply_orientation(image, _decode_image(image))


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image lazily, and translate any exception in the block to a TumambaError that names it.

    Args:
        source: A path, a file's bytes or a PIL image.

    Yields:
        The image, with only its header read.
    """
    if not isinstance(source, ImageSource | os.PathLike):
        raise TumambaError(
            f"Unsupported photo type {type(source).__name__}. "
            "Pass a path, bytes, a PIL image or an RGB array."
        )
    name = "The photo" if isinstance(source, bytes | Image.Image) else source
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            else:
                stream = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
                image = Image.open(stack.enter_context(stream))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except TumambaError:
        raise
    except Image.DecompressionBombError:
        raise TumambaError(
            f"{name} exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Downscale it."
        ) from None
    except MemoryError:
        raise TumambaError(f"{name} does not fit in memory. Downscale it, or free memory.") from None
    except UnidentifiedImageError:
        raise TumambaError(f"{name} is empty, damaged or not an image. Copy or save it again.") from None
    except Exception as error:  # decoders' errors share no base class
        if isinstance(error, OSError) and error.strerror:
            raise TumambaError(f"{name}: {error.strerror}. Check the path and its permissions.") from error
        cause = " ".join(str(error).split())
        raise TumambaError(f"{name} cannot be decoded ({cause}). Copy or save it again.") from error


def find_photos(paths: Iterable[str | Path], skip: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """List photos, without duplicates.

    Args:
        paths: Files, which are kept whatever their type, and directories, which are searched recursively.
        skip: Returns True for a subdirectory that must not be searched.

    Returns:
        The photos in the order of `paths`, sorted within each directory.
    """
    found: dict[str, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise TumambaError(f"{path} does not exist. Pass a photo or a directory of photos.")
        for photo in _walk_photos(path, skip, set()) if path.is_dir() else [path]:
            # Shell globs match these metadata files.
            if not photo.name.startswith("._") and photo.name not in (".DS_Store", "Thumbs.db"):
                found.setdefault(os.path.abspath(photo), photo)
    return list(found.values())


def _walk_photos(directory: Path, skip: Callable[[Path], bool], ancestors: set[Path]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:  # a symlink cycle
        return
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name in _SYSTEM_DIRECTORIES:
            continue
        if path.is_dir():
            if not skip(path):
                yield from _walk_photos(path, skip, ancestors | {resolved})
        elif path.suffix.lower() in SUFFIXES or _has_photo_signature(path):
            yield path


def _has_photo_signature(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as stream:
        return _SIGNATURE.match(stream.read(12)) is not None


def _decode_image(image: Image.Image) -> int:
    """Decode, and return the orientation still to apply. The TIFF and HEIC decoders apply their own."""
    image.load()
    with suppress(SyntaxError, ValueError):  # corrupt EXIF does not invalidate the pixels
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSES:
            return orientation
    return 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` transposed by an EXIF `orientation`, 1 to 8."""
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def _get_upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation > 4 else size


def _trim_partial_pixel(reduced: Image.Image, full_size: tuple[int, int], factor: int) -> Image.Image:
    """Remove the partial pixel that downscaling adds when it rounds the size up."""
    box = (0, 0, full_size[0] / factor, full_size[1] / factor)
    return reduced if box[2:] == reduced.size else reduced.resize(reduced.size, Image.Resampling.BICUBIC, box)


def _validate_array(array: np.ndarray) -> None:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or array.size == 0:
        raise TumambaError(
            f"The array is {array.dtype} with shape {array.shape}. "
            "Expected uint8 RGB in 0..255, with shape (height, width, 3)."
        )
