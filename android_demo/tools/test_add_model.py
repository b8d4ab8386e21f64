"""Test add_model.py, and parse the benchmark results that the Kotlin tests wrote to TUMAMBA_VECTORS."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import add_model
import pytest

from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bench.results import Results
from tumamba.runtimes.bundle.manifest import parse_versioned, read_manifest, to_json

VECTORS = Path(os.environ["TUMAMBA_VECTORS"])


@pytest.fixture
def app(tmp_path: Path) -> Path:
    """A directory with `bundle`, and `assets` that contain its model."""
    return shutil.copytree(VECTORS / "backends", tmp_path / "app")


def run_add_model(app: Path, *options: str) -> subprocess.CompletedProcess[str]:
    script = Path(__file__).parents[1] / "add_model.py"
    command = [sys.executable, script, app / "bundle", "--assets", app / "assets", *options]
    return subprocess.run(command, capture_output=True, text=True)


def read_assets(app: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in app.glob("assets/tumamba/*")}


def is_subset(partial: object, complete: object) -> bool:
    if isinstance(partial, dict) and isinstance(complete, dict):
        return all(key in complete and is_subset(value, complete[key]) for key, value in partial.items())
    if isinstance(partial, list) and isinstance(complete, list):
        return len(partial) == len(complete) and all(map(is_subset, partial, complete))
    return partial == complete


@pytest.mark.parametrize(
    ("file_name", "cause"), [("model.fp16.tflite", "model.fp16"), ("int8_output0.bin", "size")]
)
def test_corrupt_bundle_leaves_assets_unchanged(app: Path, file_name: str, cause: str) -> None:
    before = read_assets(app)
    (app / "bundle" / file_name).write_text("corrupt")
    result = run_add_model(app)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
    assert read_assets(app) == before


def test_runtime_option_removes_other_runtime(app: Path) -> None:
    assert run_add_model(app, "--runtime", "onnx").returncode == 0
    assert sorted(read_assets(app)) == ["input0.bin", "manifest.json", "model.fp32.onnx", "output0.bin"]
    assert [artifact.target for artifact in read_manifest(app / "assets/tumamba").artifacts] == ["onnx"]


def test_kernel_library_is_added_only_for_onnx(app: Path) -> None:
    library = app / "jniLibs/arm64-v8a/libtumamba_kernels.so"
    assert library.read_bytes() == get_kernel_library_path("android-arm64").read_bytes()
    assert run_add_model(app, "--runtime", "litert").returncode == 0
    assert not library.exists()


def test_artifact_that_needs_the_delegate_is_skipped(app: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(add_model, "requires_delegate", lambda content: content == b"model.fp16.tflite")
    add_model.add_model(app / "bundle", app / "assets")
    assert {"model.fp16.tflite", "model.fp32.tflite"} & set(read_assets(app)) == {"model.fp32.tflite"}


@pytest.mark.parametrize(
    ("model", "statuses"), [("backends", ["failed", "wrong"] + ["ok"] * 5), ("tensors", ["ok"])]
)
def test_benchmark_json_matches_schema(model: str, statuses: list[str]) -> None:
    path = VECTORS / model / "phone.json"
    results = parse_versioned(Results, path.read_bytes(), path)
    assert [row.status for row in results.rows] == statuses
    assert is_subset(json.loads(path.read_bytes()), json.loads(to_json(results)))
