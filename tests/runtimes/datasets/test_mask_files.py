import cv2
import numpy as np
import pytest
from drawn_sets import create_mask, create_palette_image, create_photo, create_voc_mask, save_file
from PIL import Image

from tumamba.runtimes.datasets import audit, find_samples
from tumamba.runtimes.errors import TumambaError

MASK = create_mask("1")
SOFT = cv2.GaussianBlur(MASK * 255, (3, 3), 0.5)
BORDER = cv2.dilate(MASK, np.ones((5, 5))) > MASK
WITH_VOID = np.where(BORDER, np.uint8(255), MASK)


def create_colored_mask(tongue, rest):
    return np.where(MASK[..., None], tongue, rest).astype(np.uint8)


def read_mask(root, mask, suffix="png"):
    save_file(root / "images/1.jpg", create_photo("1"))
    save_file(root / f"masks/1.{suffix}", mask)
    samples = find_samples([root])
    return samples[0].load()[1], "\n".join(audit(samples, []))


ENCODINGS = {
    "0/1": MASK,
    "0/255": MASK * 255,
    "0/38": MASK * 38,
    "1/2": MASK + 1,
    "1-bit": MASK > 0,
    "16-bit 0/1": MASK.astype(np.uint16),
    "16-bit": MASK.astype(np.uint16) * 65535,
    "VOC palette": create_voc_mask(MASK),
    "VOC class 2": create_voc_mask(MASK * 2),
    "black palette": create_palette_image(MASK, {}),
    "gray palette": Image.fromarray(MASK * 255).convert("P"),
    "palette from white": create_palette_image(1 - MASK, {0: (255, 255, 255)}),
    "RGB 0/1": create_colored_mask((1, 1, 1), (0, 0, 0)),
    "RGB white": create_colored_mask((255, 255, 255), (0, 0, 0)),
    "RGB dark blue": create_colored_mask((0, 0, 128), (0, 0, 0)),
    "viridis": create_colored_mask((253, 231, 36, 255), (68, 1, 84, 255)),
    "black on clear": create_colored_mask((0, 0, 0, 255), (255, 255, 255, 0)),
    "antialiased": SOFT,
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(tmp_path, encoding):
    mask, summary = read_mask(tmp_path, ENCODINGS[encoding])
    np.testing.assert_array_equal(mask, MASK)
    assert mask.dtype == np.uint8
    assert "Inverted" not in summary


@pytest.mark.parametrize(
    ("pixels", "tolerance"), [(MASK * 255, 0), (create_colored_mask((128, 0, 0), (0, 0, 0)), 40)]
)
def test_jpeg_masks(tmp_path, pixels, tolerance):
    assert (read_mask(tmp_path, pixels, "jpg")[0] != MASK).sum() <= tolerance


@pytest.mark.parametrize(
    "saved", [WITH_VOID, create_voc_mask(WITH_VOID), create_voc_mask(WITH_VOID).convert("RGB")]
)
def test_void_pixels(tmp_path, saved):
    np.testing.assert_array_equal(read_mask(tmp_path, saved)[0], WITH_VOID)


def test_void_only_mask(tmp_path):
    only_void = BORDER * np.uint8(255)
    np.testing.assert_array_equal(read_mask(tmp_path / "palette", create_voc_mask(only_void))[0], only_void)
    for name, mask in (("1", WITH_VOID), ("2", only_void)):
        save_file(tmp_path / f"gray/JPEGImages/{name}.jpg", create_photo(name))
        save_file(tmp_path / f"gray/SegmentationClass/{name}.png", mask)
    np.testing.assert_array_equal(find_samples([tmp_path / "gray"])[1].load()[1], only_void)

    (tmp_path / "gray/SegmentationClass").rename(tmp_path / "gray/masks")
    with pytest.raises(TumambaError, match=r"2\.png it may be void or foreground"):
        audit(find_samples([tmp_path / "gray"]), [])


@pytest.mark.parametrize(
    "saved", [255 - MASK * 255, MASK == 0, 1 - MASK, create_colored_mask((255, 0, 0), (255,) * 3)]
)
def test_inverted_masks(tmp_path, saved):
    mask, summary = read_mask(tmp_path, saved)
    np.testing.assert_array_equal(mask, MASK)
    assert "Inverted" in summary


@pytest.mark.parametrize("axes", [(68, 52), (72, 54), (64, 200)])
def test_close_up_is_not_inverted(tmp_path, axes):
    close_up = cv2.ellipse(np.zeros_like(MASK), (60, 45), axes, 0, 0, 360, 1, -1)
    close_up[:, :2] = 0
    assert close_up.mean() > 0.88
    np.testing.assert_array_equal(read_mask(tmp_path, close_up * 255)[0], close_up)


THREE_CLASSES = MASK + np.roll(MASK, 20, axis=1)


@pytest.mark.parametrize(
    ("saved", "suffix"),
    [
        (THREE_CLASSES, "png"),
        (THREE_CLASSES * 127, "png"),
        (create_voc_mask(THREE_CLASSES), "png"),
        (MASK, "jpg"),
        (255 - np.roll(MASK, -35, axis=0) * 255, "png"),
        (np.full_like(MASK, 255), "png"),
        (np.tile(np.arange(120, dtype=np.uint8) * 2, (90, 1)), "png"),
    ],
    ids=["3 classes", "3 grays", "3 colors", "JPEG of 0/1", "inverted at an edge", "white", "no mask"],
)
def test_ambiguous_mask_error_names_file(tmp_path, saved, suffix):
    with pytest.raises(TumambaError, match=rf"1\.{suffix}"):
        read_mask(tmp_path, saved, suffix)
