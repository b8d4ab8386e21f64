"""TensorRTRunner with engines that TensorRT-RTX builds, on a fake driver and runtime."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bench_bundles import INPUT_SIZE, write_bundle

from tumamba.runtimes.bundle.manifest import METADATA_KEY
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runners.onnx import OnnxRunner
from tumamba.runtimes.runners.tensorrt import TensorRTRunner, cuda, engine
from tumamba.runtimes.utils.onnx_metadata import read_onnx_metadata

SHAPE = (1, 3, INPUT_SIZE, INPUT_SIZE)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files = ["model.fp32.trt.onnx", "model.fp16.trt.onnx"]
    return write_bundle(tmp_path / "bundle", files, wrong=files[1:]) / files[0]


@pytest.fixture
def gpu(path, monkeypatch):
    pytest.importorskip("tensorrt_rtx", reason="needs the tensorrt-rtx extra")
    if cuda.find_gpu():
        pytest.skip(
            "the fake driver passes its arguments to the real one, so it needs a machine without a GPU"
        )
    from fake_cuda import FakeDriver, create_fake_runtime

    gpu, tensorrt = FakeDriver(), engine.open_tensorrt("tensorrt_rtx")
    gpu.reference, gpu.builds, build = OnnxRunner(path), [], tensorrt.build
    gpu.set_runtime = lambda **options: monkeypatch.setattr(
        tensorrt.api, "Runtime", create_fake_runtime(gpu, gpu.reference, **options)
    )
    gpu.set_runtime()
    monkeypatch.setattr(tensorrt, "build", lambda path: gpu.builds.append(path.name) or build(path))
    monkeypatch.setattr(engine, "find_spec", lambda package: package == "tensorrt_rtx")
    monkeypatch.setattr(cuda, "_import_driver", lambda: gpu)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # The runner must not need it.
    yield gpu
    gc.collect()


def test_missing_gpu(path, monkeypatch):
    monkeypatch.setattr("tumamba.runtimes.runners.tensorrt.find_gpu", lambda: None)
    assert TensorRTRunner.detect_backends() == []
    with pytest.raises(TumambaError, match="needs an NVIDIA GPU"):
        TensorRTRunner(path)


def test_imports_no_other_framework():
    script = (
        "import sys; from tumamba.runtimes.runners.tensorrt import TensorRTRunner\n"
        "TensorRTRunner.detect_backends(); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "onnx", "onnxruntime"} & set(modules)


def test_read_onnx_metadata(path):
    import onnx

    model = onnx.load(path)
    model.model_version = -1  # A varint of ten bytes.
    onnx.helper.set_model_props(model, {"other": "x", METADATA_KEY: "舌" * 200})
    onnx.save(model, path)
    assert read_onnx_metadata(path, METADATA_KEY).decode() == "舌" * 200
    assert read_onnx_metadata(path, "absent") is None
    path.write_bytes(b"\xff" * 100)
    assert read_onnx_metadata(path, METADATA_KEY) is None


@pytest.mark.parametrize("capturable", [True, False])
def test_concurrent_inference(gpu, path, capturable):
    gpu.set_runtime(capturable=capturable)
    runner = TensorRTRunner(path)
    inputs = np.random.default_rng(0).normal(size=(16, *SHAPE)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(runner, inputs)), list(map(gpu.reference, inputs)))
    assert gpu.launches == (len(inputs) if capturable else 0)
    details = {"gpu": "Test GPU sm86", "cuda_graph": "yes" if capturable else "no"}
    assert runner.collect_diagnostics(inputs[:1]) == {"details": details, "compute_ms": 1, "transfer_ms": 2}
    with pytest.raises(TumambaError, match="has shape"):
        runner(inputs[0, :, :1])


def test_garbage_collection_frees_gpu_memory(gpu, path):
    runner = TensorRTRunner(path)
    assert gpu.allocations
    del runner
    assert not gpu.allocations


def test_engine_cache_key(gpu, path, monkeypatch):
    def count_builds(file=path):
        gpu.builds.clear()
        TensorRTRunner(file)
        return len(gpu.builds)

    assert (count_builds(), count_builds()) == (1, 0)
    (cache_path,) = engine.get_engine_cache_directory().iterdir()
    cache_path.write_bytes(b"corrupt")
    assert (count_builds(), count_builds()) == (1, 0)
    assert count_builds(path.with_name("model.fp16.trt.onnx")) == 1
    gpu.name = "Another GPU"
    assert count_builds() == 1
    monkeypatch.setattr(engine.open_tensorrt("tensorrt_rtx"), "name", "tensorrt-rtx 99")
    assert count_builds() == 1


def test_unwritable_cache(gpu, path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert TensorRTRunner(path).backend == "cuda"


def test_rtx_rejects_data_centre_gpu(gpu):
    assert [backend.name for backend in TensorRTRunner.detect_backends()] == ["cuda"]
    gpu.architecture = (9, 0)
    assert TensorRTRunner.detect_backends() == []
