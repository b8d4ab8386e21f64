"""The LiteRT target and its runner, through `export_model`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("ai_edge_litert", reason="the litert extra is not installed")

from ai_edge_litert.interpreter import Interpreter
from litert_cases import require_gpu, wrap_function, write_function

from tumamba.export import export_model
from tumamba.export.targets.litert.gpu_rules import find_unsupported_ops
from tumamba.export.targets.litert.graph import Graph
from tumamba.models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint
from tumamba.runtimes.bundle.check import compute_relative_error, read_check
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runners.litert import LiteRTRunner, _create_doubling_model
from tumamba.scan import selective_scan
from tumamba.scan.cases import generate_scan_inputs
from tumamba.scan.lowerings.chunked import scan_in_chunks
from tumamba.scan.op import scan_op
from tumamba.scan.shape import ScanShape


class BidirectionalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU())
        self.stem[1].running_mean.normal_(std=0.1)
        self.stem[1].running_var.uniform_(0.5, 2)
        self.wide = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 256, 3, 1, 1))
        self.narrow = nn.Linear(256, 8)
        self.project = nn.Conv1d(16, 24, 1)
        self.up = nn.ConvTranspose2d(16, 8, 2, 2)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, image):
        x = self.narrow(self.wide(self.stem(image)).flatten(2).mT).mT
        u = torch.cat([x, x.flip(2)], 1)
        delta, B, C = self.project(u).split([16, 4, 4], 1)
        y = selective_scan(u, delta, -torch.arange(1.0, 5).repeat(16, 1), B, C, delta_softplus=True)
        return self.head(self.up((y + u).unflatten(2, (5, 6))))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """The directory and manifest of a bundle with all three precisions."""
    torch.manual_seed(0)
    data, directory = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("bundle")
    for index in range(16):
        np.save(data / f"{index}.npy", torch.randn(1, 3, 10, 12).numpy())
    precisions = ["fp32", "fp16", "int8"]
    model, example = BidirectionalBlock(), torch.randn(1, 3, 10, 12)
    return directory, export_model(model, example, directory, ["litert"], precisions, data)


def test_every_precision_has_float_nhwc_signature_and_passes_gpu_rules(bundle):
    directory, manifest = bundle
    for artifact in manifest.artifacts:
        interpreter = Interpreter(str(directory / artifact.file))
        details = interpreter.get_input_details() + interpreter.get_output_details()
        assert [(x["name"], x["shape"].tolist(), x["dtype"]) for x in details] == [
            ("input", [1, 10, 12, 3], np.float32),
            ("output", [1, 10, 12, 2], np.float32),
        ]
        assert interpreter.get_signature_list() == {
            "serving_default": {"inputs": ["input"], "outputs": ["output"]}
        }
        assert artifact.min_runtime == "TensorFlow Lite 2.14"
        assert artifact.gpu_unsupported_ops == []


def test_lower_precisions_are_smaller(bundle):
    fp32, fp16, int8 = (artifact.size_bytes for artifact in bundle[1].artifacts)
    assert fp16 < 0.55 * fp32 and int8 < 0.35 * fp32


def test_int8_keeps_scan_in_float(bundle):
    graph = Graph((bundle[0] / "model.int8.tflite").read_bytes())
    scan_ops = list(filter(graph.is_scan_op, graph.ops))
    assert scan_ops and all(graph.is_float(op.outputs[0]) for op in scan_ops)
    convolutions = [op for op in graph.ops if "CONV" in graph.get_op_type(op)]
    is_float = {graph.get_shape(op.inputs[1]): graph.is_float(op.inputs[1]) for op in convolutions}
    assert not is_float[256, 3, 3, 64]


def test_bundled_model_passes_gpu_rules(tmp_path):
    net = load_checkpoint(BUNDLED_CHECKPOINT).eval()
    path = write_function(tmp_path, net, [torch.zeros(1, 3, net.config.size, net.config.size)])
    assert find_unsupported_ops(Graph(path.read_bytes())) == []


@pytest.mark.slow
def test_bundled_model_runs_whole_on_gpu(tmp_path):
    require_gpu()
    net = load_checkpoint(BUNDLED_CHECKPOINT)
    manifest = export_model(net, torch.zeros(1, 3, net.config.size, net.config.size), tmp_path, ["litert"])
    methods = [note.partition(":")[0] for note in manifest.artifacts[0].verification.notes]
    assert methods == [
        f"run natively on the GPU accelerator in {precision}" for precision in ("fp32", "fp16")
    ]


def test_export_verifies_on_gpu(request):
    require_gpu()
    for artifact in request.getfixturevalue("bundle")[1].artifacts[:2]:
        note = artifact.verification.notes[0]
        assert note.startswith(f"run natively on the GPU accelerator in {artifact.precision}")


def test_files_run_in_tflite_runtime(bundle, tmp_path):
    if not (python := os.environ.get("TFLITE_RUNTIME_PYTHON")):
        pytest.skip("TFLITE_RUNTIME_PYTHON does not name the Python of a venv with tflite-runtime")
    (tmp_path / "tumamba").symlink_to(Path(__file__).resolve().parents[3])
    script = """
import pathlib, sys
from tumamba.runtimes.bundle.check import read_device_check
from tumamba.runtimes.bundle.manifest import read_manifest
from tumamba.runtimes.runners.litert import LiteRTRunner
directory = pathlib.Path(sys.argv[1])
manifest = read_manifest(directory)
for artifact in manifest.artifacts:
    runner, check = LiteRTRunner(directory / artifact.file), read_device_check(directory, manifest, artifact)
    print(runner.runtime, check.compute_error(runner(*check.inputs)) <= check.tolerance)
"""
    result = subprocess.run([python, "-c", script, bundle[0]], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["tflite-runtime 2.14.0 True"] * 3, result.stderr


def test_runner_is_silent_and_thread_safe(bundle, capfd):
    runner = LiteRTRunner(bundle[0] / "model.fp32.tflite")
    (x,), _ = read_check(*bundle)
    expected = [runner(x * scale)[0] for scale in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda scale: runner(x * scale)[0], range(16))), expected)
    assert capfd.readouterr() == ("", "")


def test_backend_detection_prints_nothing(tmp_path):
    script = "from tumamba.runtimes.runners.litert import *; print(LiteRTRunner.detect_backends()[0].name)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "cpu\n"


def test_runner_rejects_corrupt_file_and_unknown_backend(bundle, tmp_path):
    path, corrupt_path = bundle[0] / "model.fp32.tflite", tmp_path / "corrupt.tflite"
    for content in (b"", b"not a model", path.read_bytes()[:-2000], _create_doubling_model()):
        corrupt_path.write_bytes(content)
        with pytest.raises(TumambaError, match=r"corrupt\.tflite"):
            LiteRTRunner(corrupt_path)
    with pytest.raises(TumambaError, match="backend='npu'"):
        LiteRTRunner(path, backend="npu")


@pytest.mark.slow
def test_norms_means_and_softplus_are_accurate_in_fp16(tmp_path):
    require_gpu()

    def function(x):
        return (
            F.layer_norm(x, (48,)),
            F.group_norm(x, 2),
            x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
            x.abs().mean((2, 3)),
            x.abs().sum((2, 3)) / 48**2,
            F.adaptive_avg_pool2d(x.abs(), 1),
            F.softplus(x - 7),
        )

    noise = torch.randn(1, 4, 48, 48, generator=torch.Generator().manual_seed(0))
    runner = LiteRTRunner(write_function(tmp_path, function, [noise]), backend="gpu_fp16")
    for scale in (0, 2e-3, 1, 1000):
        for actual, expected in zip(runner((noise * scale).numpy()), function(noise * scale), strict=True):
            assert compute_relative_error([actual], [expected.numpy()]) < 1e-2, scale


def test_manifest_records_op_that_gpus_reject(tmp_path):
    model = nn.Sequential(nn.Conv3d(2, 2, 2))
    (artifact,) = export_model(model, torch.randn(1, 2, 3, 3, 3), tmp_path, ["litert"]).artifacts
    assert "CONV_3D (1) in 0: unsupported op type" in artifact.gpu_unsupported_ops
    has_gpu = len(LiteRTRunner.detect_backends()) > 1
    assert any("does not load whole on the GPU" in note for note in artifact.verification.notes) == has_gpu


@pytest.mark.parametrize("segments", [1, 3, 50])
@pytest.mark.parametrize("shape", [(1, 1, 3, 1, 2), (2, 2, 6, 7, 3), (1, 2, 80, 131, 2), (2, 1, 2, 600, 1)])
def test_segment_count_does_not_change_scan(shape, segments):
    inputs = generate_scan_inputs(ScanShape(*shape))
    torch.testing.assert_close(scan_in_chunks(*inputs, segments), scan_op(*inputs), rtol=1e-4, atol=1e-5)


def test_large_scan_is_segmented_and_returns_last_state(tmp_path):
    def scan(u, B):
        return selective_scan(u, u.abs() / 8, -torch.ones(512, 16), B, B * 2, return_last_state=True)

    inputs = torch.randn(1, 512, 69), torch.randn(1, 16, 69)
    manifest = export_model(wrap_function(scan), inputs, tmp_path, ["litert"])
    assert [check.lowering for check in manifest.artifacts[0].verification.scans] == ["segmented"]
