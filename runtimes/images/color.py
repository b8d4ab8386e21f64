"""Color modes, ICC profiles and the class palette."""

import io
import struct
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_NCLX_DISPLAY_P3 = 12
# Adapted to D50, as ICC profiles store them.
_P3_PRIMARIES = {
    b"rXYZ": (0.51512, 0.24120, -0.00105),
    b"gXYZ": (0.29198, 0.69225, 0.04189),
    b"bXYZ": (0.15710, 0.06657, 0.78407),
}


def convert_to_rgb(image: Image.Image) -> tuple[Image.Image, bytes | None]:
    """Convert a decoded image to 8-bit RGB. RGB values are unchanged; gray and CMYK become sRGB.

    Args:
        image: An image in any mode with up to 16 bits for each channel.

    Returns:
        The RGB image, and the ICC profile of its values, if any.
    """
    profile = image.info.get("icc_profile") or None
    if profile is None and image.info.get("nclx_profile", {}).get("color_primaries") == _NCLX_DISPLAY_P3:
        profile = create_display_p3_profile()
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range")
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = _clear_transparent_pixels(image)
    if image.mode in ("L", "CMYK"):
        return convert_to_srgb(image, profile), None
    describes_rgb = profile is not None and profile[16:20] == b"RGB "
    return (image if image.mode == "RGB" else image.convert("RGB")), profile if describes_rgb else None


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an RGB, gray or CMYK image to sRGB.

    Args:
        image: The image.
        profile: The ICC profile of its values. None means sRGB.

    Returns:
        An RGB image.
    """
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def create_display_p3_profile() -> bytes:
    """Return a Display P3 profile, for HEIC files that name the color space without embedding one."""
    profile = bytearray(_SRGB.tobytes().replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be")))
    for tag, xyz in _P3_PRIMARIES.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def create_class_palette(class_count: int = 256) -> np.ndarray:
    """Create Pascal VOC's color map, which spreads a class index's bits over the channels' high bits.

    Args:
        class_count: The number of colors.

    Returns:
        uint8, (class_count, 3).
    """
    bits = np.arange(class_count)[:, None] >> np.arange(24) & 1
    return (bits.reshape(-1, 8, 3) << np.arange(7, -1, -1)[:, None]).sum(axis=1).astype(np.uint8)


def _clear_transparent_pixels(image: Image.Image) -> Image.Image:
    """Set fully transparent pixels to black, because editors keep erased colors in the file."""
    mode = "L" if image.mode in ("L", "LA") else "RGB"
    with_alpha = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
    opaque = with_alpha.convert(mode)
    opaque.paste(0, mask=with_alpha.getchannel("A").point([255] + [0] * 255))
    return opaque


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if `profile` is equivalent to sRGB, or is invalid, in which case viewers ignore it too."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")  # pyright: ignore
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colors = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).T
        converted = np.asarray(transform.apply(Image.fromarray(colors.astype(np.uint8))))
        if np.abs(converted - colors).max() <= 1:
            return None
    return transform
