"""Generated images, each with the Python pipeline's model input, model output and result."""

import io
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import ExifTags, Image

from tumamba.runtimes import Predictor
from tumamba.runtimes.bundle.manifest import Fit, Interpolation, ModelInfo, read_manifest
from tumamba.runtimes.runner import Runner

from .synthetic_bundles import write_bundle

ComputeOutput = Callable[[np.ndarray], np.ndarray]

# Stored width and height, EXIF orientation, and the ellipse's radius as a fraction of each side.
ORIENTATIONS = [(333, 251, exif, 0.25) for exif in range(1, 9)]
SIZES = [
    (640, 480, 6, 0.25),
    (256, 256, 1, 0.25),
    (2048, 1536, 8, 0.25),
    (1201, 157, 1, 0.3),
    (512, 301, 1, 0.25),  # The content height rounds up from a half.
    (201, 149, 6, 0.3),  # Upscaled.
    (640, 480, 3, 0.6),  # Extends past the image.
    (640, 480, 1, 0.0),
]
AREAS = [
    (601, 401, 1, 0.02),  # Below min_area.
    (601, 401, 1, 0.029),  # Above min_area of the image, but not of the padded input.
]

# The other outputs that a task accepts: the task, the input's shape, the model and the labels.
OUTPUT_VARIANTS: list[tuple[str, tuple[int, ...], ComputeOutput, list[str]]] = [
    ("classification", (2, 1, 32, 48), lambda x: x.mean((2, 3)), ["否", "是"]),
    ("classification", (1, 3, 32, 32), lambda x: np.array([[0.2, 0.79, 0]], np.float32), []),
    ("segmentation", (2, 3, 64, 64), lambda x: _compute_logit_maps(x).argmax(1), ["sky", "red", "dark red"]),
    ("segmentation", (1, 3, 64, 64), lambda x: x[:, 0], []),
    ("segmentation", (1, 3, 64, 64), lambda x: x[:, :1] - 0.6, []),
]


class RecordingRunner(Runner):
    """Calls `compute_output`, and records each input and output."""

    def __init__(self, info: ModelInfo, compute_output: ComputeOutput) -> None:
        self.info, self.compute_output = info, compute_output
        self.calls: list[tuple[np.ndarray, np.ndarray]] = []

    def infer(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        output = self.compute_output(inputs[0])
        self.calls.append((inputs[0], output))
        return [output]


def write_processing_cases(vectors: Path) -> None:
    """Write processing.json, for models whose outputs are simple functions of their inputs."""
    cases = []

    def add_model_cases(
        shape: tuple[int, ...], compute_output: ComputeOutput, images: Sequence[tuple], **fields: Any
    ) -> None:
        directory = vectors / f"processing{len(cases)}"
        example = np.zeros(shape, np.float32)
        write_bundle(directory, [example], [compute_output(example)], {"model.fp32.onnx": 1e-4}, **fields)
        runner = RecordingRunner(read_manifest(directory / "bundle"), compute_output)
        for width, height, exif, radius in images:
            cases.append(write_image_case(directory, runner, draw_image(width, height, radius), exif))

    for size, factor, images, options in [
        (256, 4, ORIENTATIONS + SIZES, {}),
        (160, 1, ORIENTATIONS[4:6] + AREAS, {"pad_value": 114, "threshold": 0.5}),
        (128, 2, ORIENTATIONS[3:6], {"fit": "stretch"}),
    ]:
        add_model_cases(
            (1, 3, size, size),
            lambda x, factor=factor: _pool(x[:, :1] - x[:, 1:2], factor) / 16 - 4,
            images,
            task="tongue",
            tongue={"input_size": size, "output_size": size // factor} | options,
        )
    for fit, interpolation in itertools.product(get_args(Fit), get_args(Interpolation)):
        preprocessing = {"pixel_range": [-1, 1], "fit": fit, "interpolation": interpolation}
        preprocessing |= {"crop_fraction": 0.875, "pad_value": 114}
        images = [ORIENTATIONS[len(cases) % 8], (61, 45, 7, 0.3)]
        for task, compute_output in [
            ("classification", _compute_class_logits),
            ("segmentation", _compute_logit_maps),
        ]:
            add_model_cases((1, 3, 96, 64), compute_output, images, task=task, preprocessing=preprocessing)
    for task, shape, compute_output, labels in OUTPUT_VARIANTS:
        preprocessing = {"pixel_range": [0, 1], "fit": "letterbox"}
        add_model_cases(
            shape, compute_output, [(81, 61, 6, 0.25)], task=task, preprocessing=preprocessing, labels=labels
        )
    (vectors / "processing.json").write_text(json.dumps(cases))


def write_image_case(
    directory: Path, runner: RecordingRunner, image: Image.Image, exif: int
) -> dict[str, Any]:
    """Run the Python pipeline on `image` as stored with orientation `exif`, and return the case's entry."""
    tags, file = Image.Exif(), io.BytesIO()
    tags[ExifTags.Base.Orientation] = exif
    image.save(file, "PNG", exif=tags, compress_level=0)
    runner.calls.clear()
    result = Predictor(runner)(file.getvalue())
    expected = result.scores if runner.info.task == "classification" else result.mask
    inputs, outputs = map(np.stack, zip(*runner.calls, strict=True))

    name = str(len(list(directory.glob("*.rgba"))))
    (directory / f"{name}.rgba").write_bytes(image.convert("RGBA").tobytes())
    for suffix, array in {"input": inputs, "output": outputs, "expected": expected}.items():
        array.astype("<f4").tofile(directory / f"{name}.{suffix}")
    return {"model": directory.name, "path": f"{directory.name}/{name}", "exif": exif} | {
        "width": image.width,
        "height": image.height,
    }


def draw_image(width: int, height: int, radius: float) -> Image.Image:
    """Draw a red ellipse that no flip or rotation maps onto itself, with blue noise to expose aliasing."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    is_inside = np.hypot(x - 0.4 + 0.3 * (y - 0.6), y - 0.6) < radius
    rgb = np.where(is_inside[..., None], (210, 70, 90), (110, 120, 100))
    # Bicubic overshoot stays in 0..255. Pillow clips it after each pass, and Kotlin only after both.
    rgb[..., 2] = np.random.default_rng(0).integers(40, 216, (height, width))
    return Image.fromarray(rgb.astype(np.uint8))


def _compute_class_logits(image: np.ndarray) -> np.ndarray:
    return 5 * image.mean((2, 3))


def _compute_logit_maps(image: np.ndarray) -> np.ndarray:
    """Split the ellipse into classes 1 and 2, at a quarter of the input's resolution."""
    redness = _pool(image[:, :1] - image[:, 1:2], 4) - 0.3
    gradient = np.linspace(-0.5, 0.6, redness.shape[3], dtype=np.float32) * redness.clip(0)
    return np.concatenate([0 * redness, redness + gradient, redness - gradient - 0.01], 1)


def _pool(tensor: np.ndarray, factor: int) -> np.ndarray:
    batch, channels, height, width = tensor.shape
    return tensor.reshape(batch, channels, height // factor, factor, width // factor, factor).mean((3, 5))
