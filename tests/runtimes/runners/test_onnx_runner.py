from types import SimpleNamespace

import onnxruntime
import pytest
from bench_bundles import write_bundle

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.kernels.self_check import find_kernel_problem
from tumamba.runtimes.runner import BUNDLED_MODEL
from tumamba.runtimes.runners.onnx import CPU_PROVIDER, FUSED_BACKEND, FUSED_SCANS_KEY, OnnxRunner


@pytest.mark.parametrize(
    ("provider", "options"),
    [("CoreMLExecutionProvider", {"ModelFormat": "MLProgram"}), ("CUDAExecutionProvider", {"use_tf32": "0"})],
)
def test_providers_are_configured_for_fp32(monkeypatch, provider, options):
    request, create_session = SimpleNamespace(), onnxruntime.InferenceSession

    def create_cpu_session(path, session_options, providers):
        request.providers = providers
        return create_session(path, session_options, providers=[CPU_PROVIDER])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider, CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    OnnxRunner(BUNDLED_MODEL, 1, provider)
    assert request.providers == [(provider, options)]


def test_unavailable_backend():
    with pytest.raises(TumambaError, match=f"backend='npu'.*{CPU_PROVIDER}"):
        OnnxRunner(BUNDLED_MODEL, backend="npu")


@pytest.fixture
def plain_path(tmp_path):
    return write_bundle(tmp_path / "bundle") / "model.fp32.onnx"


@pytest.fixture
def fused_path(plain_path):
    import onnx

    model, path = onnx.load(plain_path), plain_path.with_name("fused.onnx")
    model.metadata_props.add(key=FUSED_SCANS_KEY, value="1")
    onnx.save(model, path)
    return path


def list_cpu_backends(path):
    return [backend.name for backend in OnnxRunner.list_file_backends(path) if backend.is_cpu]


def test_file_without_scans_has_one_cpu_backend(plain_path):
    assert list_cpu_backends(plain_path) == [CPU_PROVIDER]
    runner = OnnxRunner(plain_path, backend=FUSED_BACKEND.name)  # As for the baseline of a fused row.
    assert (runner.backend, runner.runtime) == (CPU_PROVIDER, f"onnxruntime {onnxruntime.__version__}")


def test_fused_kernel_is_the_default(fused_path, monkeypatch):
    if problem := find_kernel_problem():
        pytest.skip(problem)
    libraries = []
    monkeypatch.setattr(
        onnxruntime.SessionOptions, "register_custom_ops_library", lambda _, x: libraries.append(x)
    )
    assert list_cpu_backends(fused_path) == [FUSED_BACKEND.name, CPU_PROVIDER]
    assert OnnxRunner(fused_path, backend=CPU_PROVIDER).runtime.endswith(", portable scan") and not libraries
    runner = OnnxRunner(fused_path)
    assert runner.backend == FUSED_BACKEND.name and runner.runtime.endswith(", fused kernel") and libraries


def test_failed_self_check_selects_portable_scan(fused_path, monkeypatch):
    monkeypatch.setattr("tumamba.runtimes.runners.onnx.find_kernel_problem", lambda: "no AVX2")
    assert list_cpu_backends(fused_path) == [CPU_PROVIDER]
    assert OnnxRunner(fused_path).runtime.endswith(", portable scan")
