"""`Predictor` and `predict` for classification, segmentation and restoration."""

import csv
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawn_sets import save_file
from drawn_tasks import FunctionModel, run_command
from PIL import Image

from tumamba.runtimes import Predictor, Segmenter
from tumamba.runtimes.bundle.manifest import Preprocessing
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.images.preprocessing import preprocess_photo
from tumamba.runtimes.images.upsampling import upsample_to_classes

NOISE = np.random.default_rng(0).integers(0, 256, (150, 211, 3), np.uint8)
CLASSES = np.zeros((150, 330), np.uint8)
CLASSES[20:90, :120], CLASSES[60:, 250:] = 1, 2
STRIPES = np.eye(3, dtype=np.uint8)[CLASSES] * 255


def average_channels(image):
    return image.mean((2, 3)) * 5


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_preprocessing_matches_torchvision(fit, interpolation):
    from torchvision import transforms

    mode = transforms.InterpolationMode(interpolation)
    steps = [transforms.Resize((56, 56) if fit == "stretch" else 64, mode), transforms.CenterCrop(56)]
    expected = transforms.Compose([*steps, transforms.ToTensor()])(Image.fromarray(NOISE)).numpy()
    preprocessing = Preprocessing(
        pixel_range=(0, 1), fit=fit, crop_fraction=0.875, interpolation=interpolation
    )
    np.testing.assert_allclose(
        preprocess_photo(NOISE, (1, 3, 56, 56), preprocessing)[0], expected, atol=1.1 / 255
    )


def test_letterbox_gray_range_and_batch():
    preprocessing = Preprocessing(pixel_range=(-1, 1), fit="letterbox", pad_value=255)
    expected = np.ones((2, 1, 20, 40), np.float32)
    expected[..., 10:30] = 76 / 127.5 - 1
    actual = preprocess_photo(Image.new("RGB", (9, 9), "red"), expected.shape, preprocessing)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("output", "expected"),
    [([0, np.log(3)], 0.75), ([0.25, 0.75], 0.75), ([np.log(3)], 0.75), ([-900, 900], 1)],
    ids=["logits", "probabilities", "single logit", "large logits"],
)
def test_classification_score(output, expected):
    result = Predictor(FunctionModel("classification", lambda _: np.float32([output]), labels="ab"))(NOISE)
    assert (result.index, result.label, result.score) == (1, "b", pytest.approx(expected))


@pytest.mark.parametrize("class_count", [2, 3, 21, 300])
def test_class_upsampling_matches_full_argmax(class_count):
    logits = np.random.default_rng(0).normal(size=(class_count, 6, 8)).astype(np.float32)
    logits[1, :3] += 9
    scores = np.stack([cv2.resize(plane, (75, 41)) for plane in logits])
    classes = upsample_to_classes(logits, 75, 41, (32, 24), "stretch")
    np.testing.assert_allclose(np.take_along_axis(scores, classes[None], 0)[0], scores.max(0), atol=1e-4)


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize(
    ("function", "labels", "expected"),
    [
        (lambda image: image, "", CLASSES),
        (lambda image: image.argmax(1), "abc", CLASSES),
        (lambda image: image[:, 1:2] * 9 - 4.5, "", CLASSES == 1),
        (lambda image: image[:, 1], "", CLASSES == 1),
    ],
    ids=["scores", "indices", "logit", "probability"],
)
def test_segmentation_covers_whole_photo(fit, function, labels, expected):
    model = FunctionModel("segmentation", function, (96, 64), labels=labels, fit=fit, crop_fraction=0.875)
    mask = Predictor(model)(STRIPES).mask
    assert (mask.shape, mask.dtype) == (CLASSES.shape, np.uint8)
    assert (mask == expected).mean() > 0.985


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("size", [(1, 1), (20, 150), (48, 32), (49, 33), (211, 150)])
def test_tiled_restoration_matches_whole_image(size, scale):
    def blur_image(image):  # Zero padding darkens the border of every tile.
        blurred = cv2.blur(image[0].transpose(1, 2, 0), (7, 7), borderType=cv2.BORDER_CONSTANT)
        return blurred.repeat(scale, 0).repeat(scale, 1).transpose(2, 0, 1)[None]

    photo = NOISE[: size[1], : size[0]]
    actual = Predictor(FunctionModel("restoration", blur_image, (48, 32)))(photo).image
    expected = blur_image(photo.transpose(2, 0, 1)[None].astype(np.float32))[0].transpose(1, 2, 0)
    assert actual.shape == expected.shape
    # A side shorter than the tile is padded by reflection, not with zeros.
    rows, columns = (None if side >= tile else -3 * scale for side, tile in ((size[1], 32), (size[0], 48)))
    np.testing.assert_allclose(actual[:rows, :columns], expected[:rows, :columns], atol=0.51)


def test_tile_offsets_are_blended():
    offsets = iter(np.tile(np.float32([0, 0.2]), 50))
    model = FunctionModel("restoration", lambda image: image + next(offsets), (64, 64))
    image = Predictor(model)(np.zeros((150, 300, 3), np.uint8)).image.astype(int)
    assert np.ptp(image) == 51
    assert max(np.abs(np.diff(image, axis=axis)).max() for axis in (0, 1)) <= 4


@pytest.mark.parametrize(
    ("task", "function", "labels", "message"),
    [
        ("classification", lambda image: image, "", r"shape \(batch, classes\)"),
        ("classification", average_channels, "ab", "3 classes, but `labels` has 2"),
        ("segmentation", average_channels, "", "classes, height, width"),
        ("segmentation", lambda image: image.argmax(1), "", "class count is unknown"),
        ("restoration", lambda image: image[..., ::2, ::2], "", r"scale \* height"),
    ],
)
def test_output_shape_errors(task, function, labels, message):
    with pytest.raises(TumambaError, match=message):
        Predictor(FunctionModel(task, function, labels=labels))


def test_segmenter_rejects_other_tasks():
    with pytest.raises(TumambaError, match="Use Predictor"):
        Segmenter(FunctionModel("classification", average_channels))


def test_predict_classification_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = FunctionModel("classification", average_channels, labels=["=1+1", '舌, "a"', "-1"])
    for name, color in (("=a.png", "red"), ("b,.png", "lime"), ("c.png", "blue")):
        Image.new("RGB", (9, 9), color).save(name)
    run_command(model, "predict", "=a.png", "b,.png", "--out", "out")
    run_command(model, "predict", "b,.png", "c.png", "--out", "out")
    table, score = Path("out/predictions.csv"), f"{np.exp(5) / (np.exp(5) + 2):.6f}"
    assert list(csv.reader(table.read_text("utf-8-sig").splitlines())) == [
        ["file", "label", "score"],
        ["./=a.png", "'=1+1", score],
        ["b,.png", '舌, "a"', score],
        ["c.png", "-1", score],
    ]
    table.write_text("corrected")
    with pytest.raises(TumambaError, match="Refusing to overwrite"):
        run_command(model, "predict", "c.png", "--out", "out")
    assert table.read_text() == "corrected"


@pytest.mark.parametrize("class_count", [3, 300])
def test_predict_segmentation_files(tmp_path, class_count):
    model = FunctionModel("segmentation", lambda x: np.pad(x, ((0, 0), (class_count - 3, 0), (0, 0), (0, 0))))
    photo, out = save_file(tmp_path / "a.png", STRIPES), tmp_path / "out"
    run_command(model, "predict", photo, "--out", out)
    mask = np.array(Image.open(out / "masks/a.png"))
    assert (mask == CLASSES.astype(int) + class_count - 3).mean() > 0.95
    assert Image.open(out / "overlays/a.jpg").size == (330, 150)
    mask[:9] = 1
    save_file(out / "masks/a.png", mask)
    assert "was modified" in run_command(model, "predict", photo, "--out", out).output
    np.testing.assert_array_equal(Image.open(out / "masks/a.png"), mask)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_predict_restoration_files(tmp_path, channel_count):
    model = FunctionModel("restoration", lambda x: -x, channel_count=channel_count, pixel_range=(-1, 1))
    run_command(model, "predict", save_file(tmp_path / "a.png", NOISE), "--out", tmp_path / "out")
    assert os.listdir(tmp_path / "out/restored") == ["a.png"]
    expected = 255 - np.asarray(Image.fromarray(NOISE).convert("L" if channel_count == 1 else "RGB"))
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "out/restored/a.png"), int), expected, atol=1)
