from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from coreml_cases import ParallelOps
from onnx import numpy_helper
from precision_cases import create_writer
from torch import nn

from tumamba.export import export_model
from tumamba.export.pipeline import ExportError, list_installed_targets
from tumamba.export.targets.tensorrt.evaluator import create_evaluator
from tumamba.runtimes.bundle.check import compute_relative_error, read_check
from tumamba.runtimes.bundle.manifest import read_manifest
from tumamba.runtimes.runners.tensorrt import TensorRTRunner
from tumamba.runtimes.runners.tensorrt import engine as tensorrt_engine

PRECISIONS = ("fp32", "fp16", "int8")
SHAPE = (1, 4, 8, 8)

requires_builder = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.up, self.linear, self.head = (
            nn.ConvTranspose2d(8, 4, 2, 2),
            nn.Linear(16, 16),
            nn.Conv2d(4, 2, 1),
        )

    def forward(self, x):
        x = self.first(x).relu()
        y = self.head(self.linear(self.up(x + self.second(x))))
        return y, y.mean((2, 3))


@pytest.fixture(autouse=True)
def isolate_engine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("tensorrt")
    for index in range(12):
        np.save(directory / f"{index}.npy", torch.randn(SHAPE).numpy())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        export_model(Net(), torch.randn(SHAPE), directory / "bundle", ["tensorrt"], PRECISIONS, directory)
    return directory / "bundle"


@requires_builder
@requires_no_gpu
def test_manifest_records_built_only_engines(bundle):
    artifacts = read_manifest(bundle).artifacts
    assert [x.file for x in artifacts] == [f"model.{precision}.trt.onnx" for precision in PRECISIONS]
    for artifact in artifacts:
        check = artifact.verification
        assert check.method == "built only" and check.runtime.startswith("onnxruntime")
        assert "built an engine, which was not run" in check.notes[0]
        assert not artifact.latency


def test_explicit_target_exports_without_tensorrt(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt_engine, "find_spec", lambda package: None)
    assert "tensorrt" not in list_installed_targets()
    (artifact,) = export_model(nn.Conv2d(4, 2, 1), torch.randn(SHAPE), tmp_path, ["tensorrt"]).artifacts
    assert artifact.verification.method == "evaluated op by op"
    assert artifact.verification.notes[0].startswith("No engine was built")


@requires_builder
@pytest.mark.slow
def test_op_rejected_by_builder_fails_export(tmp_path):
    class Determinant(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    with pytest.raises(ExportError, match="linalg_det") as failure:
        export_model(Determinant(), torch.randn(2, 3, 3), tmp_path, ["onnx", "tensorrt"])
    assert [x.file for x in failure.value.manifest.artifacts] == ["model.fp32.onnx"]
    assert not list(tmp_path.glob("*.trt.onnx"))


@requires_builder
def test_conv1d_with_scalar_and_fourier_transforms_build(tmp_path):
    conv, same_conv = nn.Conv1d(4, 6, 3, 2, 2, dilation=2), nn.Conv1d(4, 4, 4, padding="same", groups=2)
    gate = torch.randn(4, 8, 5, dtype=torch.complex64)
    ops = [
        nn.Sequential(nn.Flatten(2), conv),
        nn.Sequential(nn.Flatten(2), same_conv),
        lambda x: conv(x.flatten(2)) + 1,
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * gate, s=(8, 8), norm="ortho"),
        lambda x: torch.view_as_real(torch.fft.ifft(torch.fft.fft(x, n=11, dim=1) * 1j, dim=2)),
    ]
    (artifact,) = export_model(ParallelOps(ops), torch.randn(SHAPE), tmp_path, ["tensorrt"]).artifacts
    assert artifact.verification.error < 1e-5


def test_evaluator_exposes_fp16_overflow(tmp_path):
    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    with torch.no_grad():
        for layer, gain in ((0, 1e3), (1, 1e3), (3, 1e-3)):
            net[layer].weight *= gain
    x, path = torch.randn(SHAPE), tmp_path / "model.trt.onnx"
    writer, errors = create_writer("tensorrt", net, x), []
    for calibration in ([], [[x.numpy()]]):
        writer.write(path, "fp16", calibration)
        errors.append(compute_relative_error(create_evaluator(path)(x.numpy()), [net(x).detach().numpy()]))
    assert errors[0] > 1 and errors[1] < 5e-3


def test_tensor_types_encode_precision(bundle):
    fp16_graph, int8_graph = (onnx.load(bundle / f"model.{name}.trt.onnx").graph for name in ("fp16", "int8"))
    types = {x.name: x.data_type for x in fp16_graph.initializer}
    assert {types[x.input[1]] for x in fp16_graph.node if x.op_type == "Conv"} == {onnx.TensorProto.FLOAT16}

    constants = {x.name: numpy_helper.to_array(x) for x in int8_graph.initializer}
    zero_points = [constants[x.input[2]] for x in int8_graph.node if x.op_type.endswith("uantizeLinear")]
    assert zero_points and all(x.dtype == np.int8 and not x.any() for x in zero_points)
    # TensorRT fuses a layer with its activation only if no Q/DQ pair separates them.
    producer_types = {output: x.op_type for x in int8_graph.node for output in x.output}
    assert [producer_types[x.input[0]] for x in int8_graph.node if x.op_type == "Relu"] == ["Conv"]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
def test_engine_matches_pytorch(bundle, precision):
    if not TensorRTRunner.detect_backends():
        pytest.skip("needs a TensorRT that runs on this GPU")
    manifest = read_manifest(bundle)
    (artifact,) = (x for x in manifest.artifacts if x.precision == precision)
    inputs, expected = read_check(bundle, manifest)
    runner = TensorRTRunner(bundle / artifact.file)
    diagnostics = runner.collect_diagnostics(inputs)
    assert artifact.verification.method == "run natively" and diagnostics["details"]["cuda_graph"] == "yes"
    runner(np.zeros(SHAPE, np.float32))
    assert compute_relative_error(runner(*inputs), expected) <= artifact.tolerance
    assert min(diagnostics["compute_ms"], diagnostics["transfer_ms"]) > 0
