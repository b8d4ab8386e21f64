import numpy as np
import pytest
from drawn_photos import draw_photo

from tumamba.models.checkpoint import BUNDLED_CHECKPOINT
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes import Segmenter
from tumamba.runtimes.datasets import find_samples
from tumamba.runtimes.evaluation import evaluate
from tumamba.runtimes.images.preprocessing import resize_to_input
from tumamba.runtimes.runner import BUNDLED_MODEL, load_runner
from tumamba.runtimes.splits import exclude_training_photos, select_split


def test_bundled_file_sizes():
    assert BUNDLED_CHECKPOINT.stat().st_size + BUNDLED_MODEL.stat().st_size <= 12e6


def test_onnx_file_matches_checkpoint():
    onnx, pytorch = load_runner(), TorchRunner(BUNDLED_CHECKPOINT)
    assert onnx.info.tongue == pytorch.info.tongue
    assert onnx.info.training_digests == pytorch.info.training_digests != []
    size = onnx.info.tongue.input_size
    noise = np.random.default_rng(0).uniform(0, 255, (size, size, 3))
    for rgb in (resize_to_input(np.asarray(draw_photo()[0]), size), noise):
        image = rgb.transpose(2, 0, 1)[None].astype(np.float32)
        expected = pytorch(image)[0]
        assert np.linalg.norm(onnx(image)[0] - expected) < 1e-5 * np.linalg.norm(expected)


def test_digests_cover_all_but_test_photos(shared_data):
    samples = find_samples([shared_data / "biohit", shared_data / "closeup"])
    held_out = exclude_training_photos(samples, load_runner().info.training_digests)
    assert held_out == select_split(find_samples([shared_data / "biohit"]), "test")


@pytest.mark.slow
def test_validation_miou(shared_data):
    samples = [sample for sample in find_samples([shared_data / "closeup"]) if sample.photo.name[0] in "01"]
    assert evaluate(Segmenter(), samples).scores["miou"] >= 97.0
