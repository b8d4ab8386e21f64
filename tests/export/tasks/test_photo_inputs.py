"""Photos are preprocessed as stated, and scores are called held out only if they are."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from torch import nn

from tumamba.export import export_model
from tumamba.export.tasks.tongue import TongueTask
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.bundle.manifest import ModelInfo, TensorSpec, TongueSpec
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runner import load_runner
from tumamba.runtimes.splits import compute_photo_digest

SHAPE = (1, 3, 16, 16)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name in ("images", "masks"):
        (root / name).mkdir()
    for index in range(20):
        photo = rng.integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(photo).save(root / "images" / f"{index}.png")
        Image.fromarray(photo[..., 0] > 127).save(root / "masks" / f"{index}.png")
    return root


def test_photos_require_pixel_range(tmp_path, data):
    with pytest.raises(TumambaError, match=r"`pixel_range=\(0, 1\)`.*`mean` and `std`"):
        export_model(nn.Conv2d(3, 2, 1), torch.rand(SHAPE), tmp_path, ["onnx"], data=data)


@pytest.mark.parametrize(
    ("options", "black", "white"),
    [
        ({"pixel_range": (0, 255)}, 0, 255),
        ({"pixel_range": (-1, 1)}, -1, 1),
        ({"mean": [0.5], "std": [0.25]}, 0, 1),
        ({"mean": [128], "std": [64]}, 0, 255),
    ],
)
def test_int8_is_calibrated_in_stated_range(tmp_path, data, options, black, white):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1))
    manifest = export_model(model, torch.rand(SHAPE), tmp_path, ["onnx"], ["int8"], data, **options)
    x = black + (white - black) * torch.rand(SHAPE)
    expected = model((x - options.get("mean", [0])[0]) / options.get("std", [1])[0]).detach().numpy()
    runner = load_runner(tmp_path)
    assert compute_relative_error(runner(x.numpy()), [expected]) < 0.05
    assert runner.info.preprocessing.pixel_range == (black, white)
    assert manifest.artifacts[0].verification.inputs == [
        f"photos not used for calibration in {black}..{white} (4)"
    ]


@pytest.mark.parametrize(("training_count", "is_held_out"), [(0, None), (4, True), (20, False)])
def test_score_states_whether_photos_are_held_out(data, training_count, is_held_out):
    training_photos = sorted((data / "images").iterdir())[:training_count]
    info = ModelInfo(
        name="red",
        task="tongue",
        parameters=0,
        inputs=[TensorSpec(name="image", shape=SHAPE)],
        outputs=[TensorSpec(name="logits", shape=(1, 1, 16, 16))],
        tongue=TongueSpec(input_size=16, output_size=16),
    )
    task = TongueTask(replace(info, training_digests=[*map(compute_photo_digest, training_photos)]))
    evaluation = task.load_data(data).evaluation

    def run(image):
        return [image[:, :1] - 127.5]

    score = task.create_gate(run, evaluation).measure(run, True, False).score
    assert (score.value, score.held_out) == (100, is_held_out)
    assert {sample.photo for sample in evaluation.samples}.isdisjoint(training_photos) == (
        training_count < 20
    )
