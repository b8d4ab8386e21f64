"""CoreMLRunner on the real coremltools, with a fake of Apple's framework below it."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from tumamba.runtimes.bundle.manifest import METADATA_KEY, ModelInfo, TensorSpec, to_json
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runner import Backend, load_runner
from tumamba.runtimes.runners.coreml import CoreMLRunner, import_coremltools

ct = pytest.importorskip("coremltools", reason="needs the coreml extra") and import_coremltools()
SHAPE = (1, 3, 2, 2)
IMAGE, OFFSET = np.arange(12.0).reshape(SHAPE), np.full(SHAPE, 0.5)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    from coremltools.converters.mil import Builder

    @Builder.program(input_specs=[Builder.TensorSpec(SHAPE), Builder.TensorSpec(SHAPE)])
    def add_offset(image, offset):
        return Builder.add(x=image, y=offset, name="total")

    inputs = [ct.ImageType("image", SHAPE), ct.TensorType("offset", SHAPE)]
    model = ct.convert(add_offset, inputs=inputs, convert_to="mlprogram", skip_model_load=True)
    image, offset, total = (TensorSpec(name=name, shape=SHAPE) for name in ("image", "offset", "total"))
    info = ModelInfo(name="add", task="tensors", parameters=0, inputs=[image, offset], outputs=[total])
    model.user_defined_metadata[METADATA_KEY] = to_json(info).decode()
    path = tmp_path_factory.mktemp("coreml") / "model.fp32.mlpackage"
    model.save(str(path))
    return path


@pytest.fixture
def received_arrays(monkeypatch):
    """Installs the fake framework. Returns weak references to the arrays that it receives."""
    references = []

    def predict(feed, state):
        references.append(weakref.ref(feed["offset"]))
        return {"total": np.asarray(feed["image"]).transpose(2, 0, 1)[None] + feed["offset"]}

    def create_proxy(path, compute_units, *_):
        if compute_units == "CPU_ONLY":
            raise RuntimeError("Error compiling model")
        return SimpleNamespace(predict=predict)

    create_proxy.maximum_supported_specification_version = lambda: 8
    monkeypatch.setattr(ct.models.model, "_MLModelProxy", create_proxy)
    backends = [Backend("all"), Backend("cpu_and_ne"), Backend("cpu_only", is_cpu=True)]
    monkeypatch.setattr(CoreMLRunner, "detect_backends", staticmethod(lambda: backends))
    return references


def test_unsupported_platform(package, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    with pytest.raises(TumambaError, match="only on macOS"):
        load_runner(package)


def test_inference_and_input_validation(package, received_arrays):
    runner = load_runner(package)
    assert runner.backend == "all"
    np.testing.assert_array_equal(runner(IMAGE, OFFSET)[0], IMAGE + OFFSET)
    with pytest.raises(TumambaError, match="'offset' has shape"):
        runner(IMAGE, OFFSET[0])


def test_input_arrays_outlive_the_call_and_the_runner(package, received_arrays):
    runner = CoreMLRunner(package)
    runner(IMAGE, OFFSET)
    runner(IMAGE, OFFSET * 2)
    del runner
    gc.collect()
    first, second = (reference() for reference in received_arrays)
    assert first is not None and first is second


def test_compile_error(package, received_arrays):
    with pytest.raises(TumambaError, match="Error compiling model"):
        CoreMLRunner(package, backend="cpu_only")


def test_unused_neural_engine_is_a_fallback(package, received_arrays, monkeypatch):
    monkeypatch.setattr(CoreMLRunner, "_compute_neural_engine_share", lambda self: 0.0)
    assert CoreMLRunner(package, backend="cpu_and_ne").collect_diagnostics([])["fell_back"]
