"""Files that released versions wrote open whole. None of them may ever be regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from tumamba.cli.train import train
from tumamba.export import export_model
from tumamba.models.checkpoint import load_checkpoint
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes import load_runner
from tumamba.runtimes.bench.store import read_bundle_results
from tumamba.runtimes.bundle.check import compute_relative_error, read_check
from tumamba.runtimes.bundle.manifest import read_manifest, to_json

RELEASES = Path(__file__).parent / "helpers" / "released"
BUNDLES = [RELEASES / "0.1.0", RELEASES / "c0c9a5f" / "bundle"]


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy of an interrupted run, its data set, and the benchmarked bundle of its last checkpoint."""
    shutil.copytree(RELEASES / "c0c9a5f", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def select_keys(document, template):
    """`document` without the keys that later versions added."""
    if isinstance(template, dict):
        return {key: select_keys(document[key], value) for key, value in template.items()}
    if isinstance(template, list):
        return [select_keys(*pair) for pair in zip(document, template, strict=True)]
    return document


@pytest.mark.parametrize("bundle", BUNDLES, ids=["0.1.0", "c0c9a5f"])
@pytest.mark.parametrize(
    ("name", "read"), [("manifest.json", read_manifest), ("bench.json", read_bundle_results)]
)
def test_documents_keep_every_field(bundle, name, read):
    stored = json.loads((bundle / name).read_bytes())
    assert select_keys(json.loads(to_json(read(bundle))), stored) == stored


def test_bundle_and_checkpoint_reproduce_check_outputs(release):
    inputs, expected = read_check(release / "bundle", read_manifest(release / "bundle"))
    for runner in (load_runner("bundle"), TorchRunner(release / "run" / "last.safetensors")):
        assert compute_relative_error(runner(*inputs), expected) < 1e-5


def test_checkpoint_keeps_every_tensor(release):
    state = load_checkpoint("run/best.safetensors").state_dict()
    with safe_open("run/best.safetensors", "np") as stored:
        assert set(stored.keys()) == state.keys()
        assert all(np.array_equal(stored.get_tensor(name), tensor) for name, tensor in state.items())


def test_interrupted_run_resumes(release):
    history = (release / "run" / "history.csv").read_text().splitlines()
    train([Path("data")], Path("run"), resume=True)
    resumed = (release / "run" / "history.csv").read_text().splitlines()
    assert resumed[: len(history)] == history
    assert np.genfromtxt(resumed, delimiter=",", names=True)["epoch"][-1] == 2


def test_bench_keeps_stored_rows(release, tumamba):
    (stored,) = read_bundle_results(release / "bundle").rows
    result = tumamba("bench", "bundle", "--threads=1", "--seconds=0.05", "--name=another")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = read_bundle_results(release / "bundle").rows
    assert [(row.device, row.status) for row in rows] == [("desktop", "ok"), ("another", "ok")]
    assert rows[0] == stored


def test_export_adds_a_precision_to_the_bundle(release):
    stored = (release / "bundle" / "model.fp32.onnx").read_bytes()
    inputs, _ = read_check(release / "bundle", read_manifest(release / "bundle"))
    net = load_checkpoint("run/last.safetensors")
    manifest = export_model(net, torch.from_numpy(inputs[0]), "bundle", ["onnx"], ["fp16"])
    assert [artifact.precision for artifact in manifest.artifacts] == ["fp32", "fp16"]
    assert (release / "bundle" / "model.fp32.onnx").read_bytes() == stored
    assert len(read_bundle_results(release / "bundle").rows) == 1
