"""Bundles from the real exporter, for the tests that run Kotlin on ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from add_model import add_model
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch import Tensor, nn

from tumamba.export import export_model
from tumamba.runtimes import get_kernel_library_path, load_runner
from tumamba.scan import selective_scan

from .image_cases import RecordingRunner, write_image_case


class ScanModel(nn.Module):
    """Three class scores from one selective scan, for each 4×4 patch or for the whole image."""

    def __init__(self, task: str) -> None:
        super().__init__()
        self.task = task
        self.project = nn.Conv1d(3, 11, 1)
        self.A_log = nn.Parameter(torch.rand(3, 4))

    def forward(self, image: Tensor) -> Tensor:
        patches = nn.functional.avg_pool2d(image, 4)
        tokens = patches.flatten(2)
        delta, B, C = self.project(tokens).split([3, 4, 4], 1)
        y = selective_scan(tokens, delta, -self.A_log.exp(), B, C, delta_softplus=True)
        assert isinstance(y, Tensor)
        scores = patches.flip(1) + 0.02 * y.reshape(patches.shape)
        return scores.mean((2, 3)) if self.task == "classification" else scores


class TensorModel(nn.Module):
    """Has a float32 and an int64 input and output, and no scan."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 8)

    def forward(self, tokens: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        features = self.embedding(tokens) + offsets
        return features, features.argmax(2)


def write_exported_models(vectors: Path) -> None:
    """Export the bundled model and three small user models, and write exported.json."""
    command = [sys.executable, "-m", "tumamba", "export", "--to", "onnx", "--out", vectors / "tongue/bundle"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    torch.manual_seed(0)
    examples = [torch.randint(50, (1, 16)), torch.randn(1, 16, 8)]
    export_model(TensorModel().eval(), examples, vectors / "tensors/bundle", ["onnx"])
    add_model(vectors / "tensors/bundle", vectors / "tensors/assets")
    for task, fit in [("classification", "crop"), ("segmentation", "letterbox")]:
        export_model(
            ScanModel(task).eval(),
            torch.rand(1, 3, 96, 128),
            vectors / task / "bundle",
            ["onnx"],
            task=task,
            labels=["background", "skin", "tongue"],
            fit=fit,
            mean=[0.7, 0.42, 0.7],
            std=[0.2, 0.2, 0.2],
        )

    cases, upright = [], _draw_mouth()
    stored_images = {1: upright, 2: ImageOps.mirror(upright), 6: upright.rotate(90, expand=True)}
    for directory in (vectors / name for name in ("tongue", "classification", "segmentation")):
        add_model(directory / "bundle", directory / "assets")
        onnx_runner = load_runner(directory / "bundle")
        runner = RecordingRunner(onnx_runner.info, lambda x, run=onnx_runner: run(x)[0])
        for exif, image in stored_images.items():
            cases.append(write_image_case(directory, runner, image, exif))
            expected = np.fromfile(vectors / f"{cases[-1]['path']}.expected", "<f4")
            assert expected.min() < expected.max(), f"The {directory.name} model's result is constant."
    (vectors / "exported.json").write_text(json.dumps(cases))
    (vectors / "kernel_library_path.txt").write_text(str(get_kernel_library_path()), encoding="utf-8")


def _draw_mouth() -> Image.Image:
    """Draw an image in which the bundled model finds a tongue."""
    image = Image.new("RGB", (640, 480), (200, 155, 130))
    draw = ImageDraw.Draw(image)
    draw.ellipse((140, 70, 440, 220), (50, 15, 20), outline=(165, 85, 85), width=22)
    draw.ellipse((180, 120, 400, 410), (205, 110, 120))
    texture = np.random.default_rng(0).normal(0, 12, (240, 320, 1)).repeat(2, 0).repeat(2, 1)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(2))) + texture
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
