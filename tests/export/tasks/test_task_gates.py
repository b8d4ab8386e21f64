"""Each task goes from a model to `Predictor`, and is gated by its own metric."""

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import Function
from torch import nn

from tumamba.export import ExportError, export_model
from tumamba.runtimes import Predictor
from tumamba.runtimes.errors import TumambaError

SHAPE = (1, 3, 16, 16)
COLORS = ["red", "green", "blue"]


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array.astype(np.uint8)).save(path)


def draw_classes(classes, rng):
    """An image whose brightest channel at each pixel is that pixel's class."""
    return rng.integers(0, 100, (*classes.shape, 3)) + 150 * np.eye(3, dtype=int)[classes]


def create_identity():
    layer = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(layer.weight)
    return layer


def export_onnx(model, out, precisions=("fp32",), data=None, **options):
    options = {"pixel_range": (0, 1)} | options
    return export_model(model, torch.rand(SHAPE), out, ["onnx"], precisions, data, **options)


def test_classification(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(30):
        photo = draw_classes(np.full((20, 30), index % 3), rng)
        save_image(tmp_path / "data" / COLORS[index % 3] / f"{index}.png", photo)
    (tmp_path / "labels.txt").write_text("\n".join(COLORS))
    model = nn.Sequential(create_identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"labels": tmp_path / "labels.txt", "fit": "crop", "crop_fraction": 0.875}
    bundle = tmp_path / "bundle"
    manifest = export_onnx(
        model, bundle, ["fp32", "int8"], tmp_path / "data", task="classification", **options
    )
    for artifact in manifest.artifacts:
        score = artifact.score
        assert (score.metric, score.value, score.reference, score.sample_count) == ("top-1", 100, 100, 6)
        predictor = Predictor(bundle / artifact.file)
        assert predictor(tmp_path / "data/blue/2.png").label == "blue"
        assert predictor.runner.info.preprocessing.crop_fraction == 0.875


@pytest.fixture
def mask_data(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(10):
        classes = rng.integers(0, 3, (4, 4)).repeat(4, 0).repeat(4, 1)
        save_image(tmp_path / "data/images" / f"{index}.png", draw_classes(classes, rng))
        save_image(tmp_path / "data/masks" / f"{index}.png", classes)
    return tmp_path / "data"


@pytest.mark.parametrize(("directory", "metric"), [(".", "mIoU"), ("images", "mIoU agreement")])
def test_segmentation_with_and_without_masks(tmp_path, mask_data, directory, metric):
    data = mask_data if directory == "." else (mask_data / directory).rename(tmp_path / "unlabelled")
    manifest = export_onnx(create_identity(), tmp_path / "bundle", ["int8"], data, task="segmentation")
    score = manifest.artifacts[0].score
    assert (score.metric, score.value, score.sample_count) == (metric, 100, 2)


def swap_channels_on_export(x):
    return x.flip(1) if torch.compiler.is_exporting() else x


@pytest.mark.parametrize(
    ("task", "message"),
    [("segmentation", r"mIoU against PyTorch's 100\.00"), ("restoration", "dB PSNR .* expected at least 40")],
)
def test_wrong_int8_artifact_fails_metric(tmp_path, mask_data, task, message):
    model = nn.Sequential(create_identity(), Function(swap_channels_on_export))
    data = mask_data if task == "segmentation" else (mask_data / "images").rename(tmp_path / "unlabelled")
    with pytest.raises(ExportError, match=message):
        export_onnx(model, tmp_path / "bundle", ["int8"], data, task=task)


def test_restoration_scores_central_tiles(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(10):
        photo = rng.integers(0, 250, (27, 40, 3))
        save_image(tmp_path / "data/LR" / f"{index}.png", photo)
        save_image(tmp_path / "data/HR" / f"{index}.png", photo.repeat(2, 0).repeat(2, 1) + 5)
    manifest = export_onnx(
        nn.Upsample(scale_factor=2), tmp_path / "bundle", data=tmp_path / "data", task="restoration"
    )
    assert manifest.artifacts[0].score.value == pytest.approx(20 * np.log10(255 / 5))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (torch.relu, {"task": "detection"}, "Choose from tensors, classification"),
        (torch.relu, {"task": "segmentation", "pixel_range": None}, "`task` needs the model's input range"),
        (torch.relu, {"task": "classification"}, r"\(batch, classes\)"),
        (torch.relu, {"task": "segmentation", "labels": ["a", "b"]}, "3 classes"),
        (torch.relu, {"task": "restoration", "mean": [0.5]}, "`mean` does not apply"),
        (torch.relu, {"labels": COLORS}, "`labels` does not apply"),
        (torch.relu, {"fit": "pad"}, "Choose from stretch, crop, letterbox"),
        (torch.relu, {"crop_fraction": 0.9}, "needs `fit='crop'`"),
        (lambda x: x.mean((1, 2, 3)).sigmoid()[:, None], {"task": "classification"}, "Return the logit"),
    ],
)
def test_invalid_task_options(tmp_path, function, options, message):
    with pytest.raises(TumambaError, match=message):
        export_onnx(Function(function), tmp_path, **options)
