import numpy as np
import pytest

from tumamba.runtimes.images.geometry import compute_content_box
from tumamba.runtimes.images.preprocessing import resize_to_input
from tumamba.runtimes.images.upsampling import upsample_to_mask

SEEDS = range(60)


def create_random_case(seed):
    rng = np.random.default_rng(seed)
    width, height = (int(side) for side in np.exp(rng.uniform(0, 6.8, 2)))
    return rng, width, height, int(rng.choice([32, 96, 256])), "stretch" if seed % 4 == 0 else "letterbox"


def compute_bilinear_weights(pixels, offset, length, size, cells):
    centres = (np.arange(cells) + 0.5) * size / cells
    positions = offset + (np.arange(pixels) + 0.5) * length / pixels
    return np.stack([np.interp(positions, centres, one_hot) for one_hot in np.eye(cells)], axis=1)


@pytest.mark.parametrize(
    ("width", "height", "box"),
    [
        (640, 480, (0, 32, 256, 192)),
        (3, 512, (127, 0, 2, 256)),  # a half rounds up
        (5, 512, (126, 0, 3, 256)),
        (9000, 1, (0, 127, 256, 1)),
        (1, 1, (0, 0, 256, 256)),
    ],
)
def test_content_box(width, height, box):
    assert compute_content_box(width, height, 256) == box


@pytest.mark.parametrize("seed", SEEDS)
def test_mask_matches_bilinear_reference(seed):
    rng, width, height, size, fit = create_random_case(seed)
    cells = size // rng.choice([1, 2, 4, 8])
    threshold = float(rng.normal())
    logits = rng.normal(threshold, 3, (cells, cells)).astype(np.float32)
    if seed % 2:  # one region, so that only a part is upsampled
        region = np.zeros_like(logits, bool)
        region[
            slice(*sorted(rng.integers(cells + 1, size=2))), slice(*sorted(rng.integers(cells + 1, size=2)))
        ] = 1
        logits[~region] = threshold - 0.01
    left, top, box_width, box_height = compute_content_box(width, height, size, fit)
    scores = compute_bilinear_weights(height, top, box_height, size, cells) @ logits
    scores = scores @ compute_bilinear_weights(width, left, box_width, size, cells).T

    mask = upsample_to_mask(logits, width, height, size, fit, threshold)

    assert (mask.shape, mask.dtype) == ((height, width), bool)
    is_unambiguous = np.abs(scores - threshold) > 1e-5
    np.testing.assert_array_equal(mask[is_unambiguous], (scores > threshold)[is_unambiguous])


@pytest.mark.parametrize("seed", SEEDS)
def test_letterbox_padding(seed):
    _, width, height, size, fit = create_random_case(seed)
    left, top, box_width, box_height = compute_content_box(width, height, size, fit)
    expected = np.full((size, size, 3), 7, np.uint8)
    expected[top : top + box_height, left : left + box_width] = (200, 100, 50)
    photo = np.full((height, width, 3), (200, 100, 50), np.uint8)
    np.testing.assert_array_equal(resize_to_input(photo, size, fit, pad_value=7), expected)


@pytest.mark.parametrize("seed", range(20))
def test_rectangle_round_trip(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(150, 1200, 2)
    (left, top), (right, bottom) = rng.integers(20, 50, 2), (width, height) - rng.integers(20, 50, 2)
    photo = np.zeros((height, width, 3), np.uint8)
    photo[top:bottom, left:right] = 255
    fit = ("letterbox", "stretch")[seed % 2]
    mask = upsample_to_mask(resize_to_input(photo, 256, fit)[..., 0] - 127.5, width, height, 256, fit)
    xs, ys = np.flatnonzero(mask[height // 2]), np.flatnonzero(mask[:, width // 2])
    np.testing.assert_allclose([xs[0], xs[-1] + 1, ys[0], ys[-1] + 1], [left, right, top, bottom], atol=1)


@pytest.mark.parametrize(("width", "height"), [(640, 480), (1001, 777), (2016, 1512), (1001, 40)])
def test_downscaling_averages_stripes(width, height):
    photo = np.zeros((height, width, 3), np.uint8)
    photo[:, ::2] = 255
    assert np.abs(resize_to_input(photo, 128, "stretch") - 127.5).max() < 20


def test_min_area_ignores_padding():
    logits = np.full((16, 16), -1, np.float32)
    logits[:3] = 1  # in the padding; rows 4 to 11 are the photo's 128 logits
    logits[8, 4:8] = 1
    assert upsample_to_mask(logits, 200, 100, 64, min_area=4 / 128).any()
    assert not upsample_to_mask(logits, 200, 100, 64, min_area=4.5 / 128).any()
