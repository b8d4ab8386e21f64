import json
import os
import sys

import msgspec
import pytest
from bench_bundles import write_bundle
from typer.testing import CliRunner

from tumamba.cli import app
from tumamba.runtimes.bench.results import Device, Results, Row
from tumamba.runtimes.bench.store import read_bundle_results, recommend_row
from tumamba.runtimes.bundle.manifest import read_manifest, to_json
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runners.onnx import CPU_PROVIDER

QUICK = ("--threads", "1", "--seconds", "0.02")


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle")


def test_json_fields_and_saved_results(tumamba, bundle):
    process = tumamba(
        "bench", bundle, "--threads", "1,2", "--seconds", "0.02", "--sustained", "0.1", "--json"
    )
    assert process.returncode == 0, process.stderr
    results = msgspec.json.decode(process.stdout, type=Results)
    rows = [row for row in results.rows if row.backend == CPU_PROVIDER]
    assert [(row.runtime, row.threads, row.status) for row in rows] == [("onnx", 1, "ok"), ("onnx", 2, "ok")]
    for row in rows:
        assert 0 < row.min_ms <= row.p50_ms <= row.p90_ms <= row.p99_ms <= row.max_ms
        assert min(row.load_ms, row.first_ms, row.pre_ms, row.post_ms) > 0
        assert sys.platform == "win32" or row.peak_memory_mb > 0
        assert row.backend_used == CPU_PROVIDER and row.runtime_version.startswith("onnxruntime")
    assert [row for row in results.rows if row.sustained] == [recommend_row(results.rows)]
    assert read_bundle_results(bundle) == results
    assert results.devices[0].name in (bundle / "report.html").read_text(encoding="utf-8")


def test_wrong_or_modified_file_fails_its_row(tumamba, tmp_path):
    files = ["model.fp32.onnx", "model.fp16.onnx", "model.int8.onnx"]
    bundle = write_bundle(tmp_path / "b", files, wrong=["model.fp32.onnx"])
    (bundle / "model.int8.onnx").write_bytes(b"truncated")
    process = tumamba("bench", bundle, *QUICK)
    assert process.returncode == 1 and "Ship model.fp16.onnx" in process.stdout
    wrong, correct, modified = [
        row for row in read_bundle_results(bundle).rows if row.backend == CPU_PROVIDER
    ]
    assert (wrong.status, correct.status, modified.status) == ("wrong", "ok", "failed")
    assert wrong.error == pytest.approx(0.01, rel=0.01) and "hash" in modified.message


def test_litert_row(tumamba, tmp_path):
    process = tumamba("bench", write_bundle(tmp_path / "b", ["model.fp32.tflite"]), *QUICK, "--json")
    row = next(row for row in json.loads(process.stdout)["rows"] if row["backend"] == "cpu")
    assert (row["runtime"], row["status"], row["threads"]) == ("litert", "ok", 1)


def test_baseline_bundle_and_max_ms(tumamba, bundle, tmp_path):
    write_bundle(tmp_path / "baseline", name="[bold]baseline")
    process = tumamba("bench", bundle, *QUICK, "--baseline", "baseline", "--max-ms", "0")
    assert "[bold]baseline at 64×64" in process.stdout
    assert process.returncode == 1 and "over --max-ms" in process.stderr


@pytest.mark.slow
def test_lraspp_baseline_is_cached_and_has_fp16_ratio(tumamba, tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="the device install cannot export")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = ("bench", write_bundle(tmp_path / "b", ["model.fp16.tflite"]), *QUICK, "--baseline", "lraspp")
    first, second = tumamba(*command), tumamba(*command, "--json")
    assert "Exporting" in first.stderr and "Exporting" not in second.stderr
    baseline = msgspec.json.decode(second.stdout, type=Results).rows[0].baseline
    assert (baseline.model, baseline.input_shape) == ("lraspp", (1, 3, 64, 64))


@pytest.mark.slow
def test_checkpoint_row(tumamba):
    pytest.importorskip("torch", reason="the device install has no PyTorch")
    from tumamba.models.checkpoint import BUNDLED_CHECKPOINT

    process = tumamba("bench", *QUICK, "--checkpoint", BUNDLED_CHECKPOINT, "--json")
    row = msgspec.json.decode(process.stdout, type=Results).rows[-1]
    assert (row.runtime, row.status) == ("torch", "unchecked") and row.p50_ms > 0


def test_merge_saves_only_rows_of_the_bundle(tumamba, bundle, tmp_path):
    sha256 = read_manifest(bundle).artifacts[0].sha256
    measurements = [("A", sha256, 9), ("B", sha256, 5), ("A", sha256, 7), ("C", "another file", 1)]
    identity = {"model": "m", "file": "f", "runtime": "onnx", "backend": "cpu", "status": "ok"}
    for index, (name, digest, ms) in enumerate(measurements):
        row = Row(device=name, sha256=digest, p50_ms=ms, **identity)
        results = Results(devices=[Device(name=name, os="os", cpu="cpu")], rows=[row])
        (tmp_path / f"{index}.json").write_text(
            to_json(results).decode(), "utf-16"
        )  # As PowerShell's > does.
    files = [f"{index}.json" for index in range(4)]
    process = tumamba("bench", bundle, "--merge", *files, "--json", "--max-ms", "8")
    assert process.returncode == 0 and "stay out of its report" in process.stderr
    latencies = [(row["device"], row["p50_ms"]) for row in json.loads(process.stdout)["rows"]]
    assert latencies == [("A", 7), ("B", 5), ("C", 1)]
    assert [device.name for device in read_bundle_results(bundle).devices] == ["A", "B"]
    assert tumamba("bench", "--merge", "0.json", "1.json", "--max-ms", "8").returncode == 1


def test_default_is_the_bundled_model(tumamba, tmp_path):
    process = tumamba("bench", *QUICK, "--json")
    row = json.loads(process.stdout)["rows"][0]
    assert (process.returncode, row["model"], row["status"]) == (0, "tumamba-mobile", "unchecked")
    assert row["p50_ms"] > 0 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "does not exist"),
        (["."], "no manifest.json"),
        (["bundle", "--device", "ios"], "Unknown --device ios"),
        (["bundle", "--device", "adb"], "--to litert"),
        (["bundle", "--lan"], "only to --device browser"),
        (["bundle", "--profile", "--device", "browser"], "only with --device local"),
        (["bundle", "--threads", "0"], "positive integers"),
        (["--merge", "future.json"], "Upgrade tumamba"),
    ],
)
def test_invalid_arguments(bundle, tmp_path, monkeypatch, arguments, message):
    (tmp_path / "future.json").write_text('{"format_version": 99}')
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, ["bench", *arguments], env={"PATH": os.devnull}).exception
    assert isinstance(error, TumambaError) and message in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    "command", [["bench", "--device", "adb"], ["bench", "--device", "browser"], ["demo"]]
)
def test_file_that_needs_the_delegate_is_refused(tmp_path, monkeypatch, command):
    bundle = write_bundle(tmp_path / "bundle", ["model.fp32.tflite"])
    monkeypatch.setattr("tumamba.runtimes.runners.litert.requires_delegate", lambda content: True)
    error = CliRunner().invoke(app, [*command, str(bundle)], env={"PATH": os.devnull}).exception
    assert "without --lowering fused" in str(error)
