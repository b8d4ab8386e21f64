import io
import threading

import numpy as np
import pytest
from drawn_photos import (
    INFO,
    RednessRunner,
    compute_iou,
    draw_photo,
    save_redness_onnx,
    save_with_orientation,
)
from msgspec import structs
from PIL import Image, ImageCms

from tumamba.runtimes import Segmenter
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.images.color import create_display_p3_profile
from tumamba.runtimes.utils.workers import map_bounded

segment = Segmenter(RednessRunner())


def test_source_types_give_identical_masks(tmp_path):
    photo, truth = draw_photo()
    path = tmp_path / "photo.png"
    photo.save(path)
    expected = segment(path).mask
    assert expected.dtype == bool
    assert compute_iou(expected, truth) > 0.99
    from_bgr = np.ascontiguousarray(np.asarray(photo)[..., ::-1])[..., ::-1]
    for source in (str(path), path.read_bytes(), photo, np.asarray(photo), from_bgr):
        np.testing.assert_array_equal(segment(source).mask, expected)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_reduced_decode_matches_full_decode(tmp_path, orientation):
    photo, _ = draw_photo(2001, 1497)
    path = save_with_orientation(photo, tmp_path / "large.jpg", orientation, quality=95)
    assert compute_iou(segment(path).mask, segment(np.asarray(photo)).mask) > 0.997


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 500), (320, 240)])
def test_no_tongue_gives_empty_mask(size):
    result = segment(Image.new("RGB", size, "gray"))
    assert result.mask.shape == size[::-1]
    assert not result.has_tongue


def test_concurrent_calls(tmp_path):
    shared = Segmenter(save_redness_onnx(tmp_path / "model.onnx"))
    photos = [draw_photo(200 + 7 * i, 240, left=i / 100)[0] for i in range(40)]
    for photo, result in zip(photos, map_bounded(shared, photos, workers=8), strict=True):
        np.testing.assert_array_equal(result.mask, shared(photo).mask)


def test_map_bounded_limits_lookahead():
    barrier = threading.Barrier(2)
    items = iter(range(1000))
    results = map_bounded(lambda item: barrier.wait(timeout=10) if item < 2 else item, items, workers=2)
    next(results)
    assert next(items) < 20


def test_tensors_model_error():
    runner = RednessRunner()
    runner.info = structs.replace(INFO, task="tensors", tongue=None)
    with pytest.raises(TumambaError, match=r"`tensors` model.*load_runner"):
        Segmenter(runner)


def test_nan_output_error():
    class NanRunner(RednessRunner):
        def __call__(self, image):
            return [image[:, :1] * np.nan]

    with pytest.raises(TumambaError, match="NaN"):
        Segmenter(NanRunner())(draw_photo()[0])


def test_bundled_model_is_format_invariant(shared_data, tmp_path):
    bundled = Segmenter()
    photo = Image.open(shared_data / "biohit/images/1.jpg")
    expected = bundled(photo).mask
    in_p3 = ImageCms.profileToProfile(
        photo, ImageCms.createProfile("sRGB"), io.BytesIO(create_display_p3_profile())
    )
    for path in (
        save_with_orientation(
            in_p3, tmp_path / "p3.heic", 6, icc_profile=create_display_p3_profile(), quality=80
        ),
        save_with_orientation(
            in_p3, tmp_path / "p3.jpg", 7, icc_profile=create_display_p3_profile(), quality=95
        ),
        save_with_orientation(photo.convert("RGBA"), tmp_path / "alpha.webp", 3, quality=95),
        save_with_orientation(photo, tmp_path / "scan.tiff", 8),
    ):
        assert compute_iou(bundled(path).mask, expected) > 0.99, path.name
