import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from drawn_photos import STORED_ORIENTATIONS, draw_photo, save_with_orientation
from PIL import Image

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.images.color import create_display_p3_profile
from tumamba.runtimes.images.decoding import find_photos, load_photo, read_photo, read_upright

PHOTO, _ = draw_photo()
RGB = np.asarray(PHOTO)


def compute_mean_difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).mean()


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "heic", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
def test_exif_orientations(tmp_path, suffix, orientation):
    path = save_with_orientation(PHOTO, tmp_path / f"photo.{suffix}", orientation)
    assert compute_mean_difference(load_photo(path), RGB) < 2
    assert read_photo(path, min_side=50).size == PHOTO.size
    assert compute_mean_difference(load_photo(path, min_side=60), np.asarray(PHOTO.reduce(4))) < 2
    np.testing.assert_array_equal(
        read_photo(path).get_stored_pixels((20, 90, 70, 200)), load_photo(path)[90:200, 20:70]
    )


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_read_upright_keeps_mode(tmp_path, suffix):
    mask = PHOTO.convert("L")
    np.testing.assert_array_equal(
        read_upright(save_with_orientation(mask, tmp_path / f"mask.{suffix}", 6)), mask
    )


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("BMP", "RGB"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("PNG", "RGBA"), ("WEBP", "RGBA"), ("HEIF", "RGBA")],
)
def test_color_modes(image_format, mode):
    assert compute_mean_difference(load_photo(encode_image(PHOTO.convert(mode), image_format)), RGB) < 2


def test_palette_gray_and_mpo():
    np.testing.assert_array_equal(load_photo(encode_image(PHOTO.quantize(), "PNG")), RGB)
    for mode in ("L", "LA"):
        np.testing.assert_array_equal(
            load_photo(encode_image(PHOTO.convert(mode), "PNG"))[..., 2], PHOTO.convert("L")
        )
    with_depth_map = encode_image(PHOTO, "MPO", save_all=True, append_images=[Image.new("RGB", (32, 24))])
    assert compute_mean_difference(load_photo(with_depth_map), RGB) < 2


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_16_bit_scaling(suffix):
    pixels_16_bit = RGB.astype(np.uint16) * 257
    np.testing.assert_array_equal(
        load_photo(cv2.imencode(suffix, pixels_16_bit[..., ::-1])[1].tobytes()), RGB
    )
    np.testing.assert_array_equal(
        load_photo(cv2.imencode(suffix, pixels_16_bit[..., 0])[1].tobytes())[..., 1], RGB[..., 0]
    )


def test_transparent_pixels_are_black():
    pixels = np.array([[[200, 80, 90, 0], [200, 80, 90, 128], [200, 80, 90, 255]]], np.uint8)
    assert load_photo(encode_image(Image.fromarray(pixels), "PNG")).tolist() == [
        [[0, 0, 0], [200, 80, 90], [200, 80, 90]]
    ]


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("PNG", {"icc_profile": create_display_p3_profile()}),
        ("JPEG", {"icc_profile": create_display_p3_profile(), "quality": 100}),
        ("HEIF", {"icc_profile": create_display_p3_profile(), "quality": 100}),
        ("HEIF", {"color_primaries": 12, "quality": 100}),
    ],
)
def test_display_p3_to_srgb(image_format, options):
    p3_to_srgb = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    linear = p3_to_srgb @ ((np.array([186, 90, 94]) / 255 + 0.055) / 1.055) ** 2.4
    expected = (1.055 * linear ** (1 / 2.4) - 0.055) * 255
    rgb = load_photo(encode_image(Image.new("RGB", (64, 64), (186, 90, 94)), image_format, **options))
    np.testing.assert_allclose(rgb[32, 32], expected, atol=3)


def test_cmyk_profile():
    # A press that prints mid gray unless all four inks are used: a CMYK to Lab table with two grid points.
    ramp = bytes(range(256))
    identity = np.eye(3) * 65536
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity.astype(">i4").tobytes()
    table += ramp * 4 + bytes([128, 128, 128] * 15 + [0, 128, 128]) + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    photo = read_photo(encode_image(PHOTO.convert("CMYK"), "JPEG", icc_profile=profile))
    assert photo.profile is None
    np.testing.assert_allclose(photo.get_srgb_pixels(), 119, atol=2)


@pytest.mark.parametrize("options", [{"icc_profile": b"not a profile"}, {"exif": b"Exif\0\0not a directory"}])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_metadata_is_ignored(image_format, options):
    assert compute_mean_difference(load_photo(encode_image(PHOTO, image_format, **options)), RGB) < 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_downscaled_photo_keeps_extent(image_format):
    pixels = np.zeros((801, 801), np.uint8)  # one more than eight divides
    pixels[:, 720:] = 255
    small = load_photo(encode_image(Image.fromarray(pixels), image_format), min_side=100)
    assert small.shape == (101, 101, 3)
    assert small.mean() / 255 == pytest.approx(81 / 801, abs=0.002)


def test_caller_image_is_not_modified():
    image = Image.open(io.BytesIO(encode_image(PHOTO, "JPEG")))
    load_photo(image, min_side=30)
    assert np.asarray(image).shape == RGB.shape


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF", "PNG", "WEBP", "BMP", "TIFF"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.7])
def test_truncated_file_error(tmp_path, image_format, fraction):
    content = encode_image(PHOTO, image_format)
    path = tmp_path / "cut off.jpg"
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(TumambaError, match=r"\A.*cut off\.jpg.*again\.\Z"):
        load_photo(path, min_side=30)


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_pixel_limit(side):
    png = bytearray(encode_image(PHOTO, "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(TumambaError, match="250 megapixels"):
        load_photo(bytes(png))


@pytest.mark.parametrize(
    "source",
    [RGB / 255, RGB.transpose(2, 0, 1), RGB[None], RGB[..., 0], RGB[:0], RGB.astype(np.uint16), None, 3],
)
def test_invalid_array_error(source):
    with pytest.raises(TumambaError, match="RGB"):
        load_photo(source)


def test_find_photos_skips_metadata(tmp_path):
    photos = ["IMG_1.JPG", "no extension", "sub/舌 象.HEIC", "wrong.dat"]
    others = [".DS_Store", "._IMG_1.JPG", "Thumbs.db", ".thumbnails/1.jpg", "@eaDir/IMG_1.JPG/small.jpg"]
    for name in photos + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        PHOTO.save(tmp_path / name, "JPEG")
    (tmp_path / "IMG_1.MOV").write_bytes(b"\0\0\0\x14ftypqt  ")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    found = find_photos([tmp_path, tmp_path / "IMG_1.JPG", tmp_path / "Thumbs.db"])
    assert found == [tmp_path / name for name in photos]
