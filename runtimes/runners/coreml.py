"""Run .mlpackage files on Core ML, which requires macOS."""

import ctypes
import logging
import platform
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..bundle.manifest import METADATA_KEY, ModelInfo, TensorSpec, parse_versioned
from ..errors import TumambaError
from ..runner import Backend, Runner

MIN_MACOS_VERSION = 14


def import_coremltools() -> Any:
    """Import coremltools without its warnings about other frameworks' versions and the platform."""
    logging.getLogger("coremltools").setLevel(logging.CRITICAL)
    return import_module("coremltools")


def convert_to_pixels(image: np.ndarray) -> np.ndarray:
    """Round an array to the uint8 values that a Core ML image input stores."""
    return image.clip(0, 255).round().astype(np.uint8)


class CoreMLRunner(Runner):
    """A model on Core ML. The backends are its compute units, which limit where each op may run."""

    install_hint = "pip install --pre coremltools" if sys.platform == "darwin" else "needs a Mac"

    def __init__(self, path: Path, threads: int | None = None, backend: str | None = None) -> None:
        if not self.detect_backends():
            raise TumambaError(
                f"{path.name} runs only on macOS {MIN_MACOS_VERSION} or later, with coremltools installed. "
                "Elsewhere, use the .onnx file."
            )
        self.backend = self.select_backend(backend).name
        ct = import_coremltools()
        try:
            # coremltools only warns when Core ML rejects a model.
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "You will not be able to run predict")
                self._model = ct.models.MLModel(str(path), compute_units=ct.ComputeUnit[self.backend.upper()])
        except Exception as error:  # coremltools' and protobuf's errors share no base class.
            cause = " ".join(str(error).split())
            raise TumambaError(f"Core ML cannot load {path} ({cause}). Export it again.") from error
        self._description = self._model.get_spec().description
        metadata = self._description.metadata.userDefined.get(METADATA_KEY, "")
        self.info = parse_versioned(ModelInfo, metadata, path)
        self.runtime = f"Core ML on macOS {platform.mac_ver()[0]}"
        self._lock = threading.Lock()  # Apple allows one prediction at a time on a model.
        self._input_buffers = {
            feature.name: _allocate_permanent_buffer(spec)
            for feature, spec in zip(self._description.input, self.info.inputs, strict=True)
            if not feature.type.HasField("imageType")
        }

    @classmethod
    def detect_backends(cls) -> list[Backend]:
        if sys.platform != "darwin" or not find_spec("coremltools"):
            return []
        # Darwin 23 is macOS 14. A Python built with an old SDK reports every later macOS as 10.16.
        if int(platform.release().partition(".")[0]) - 9 < MIN_MACOS_VERSION:
            return []
        neural_engine = [Backend("cpu_and_ne")] if platform.machine() == "arm64" else []
        return [Backend("all"), *neural_engine, Backend("cpu_and_gpu"), Backend("cpu_only", is_cpu=True)]

    @classmethod
    def import_runtime(cls) -> None:
        import_coremltools()

    def infer(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        with self._lock:
            feed: dict[str, Any] = dict(self._input_buffers)
            for feature, array in zip(self._description.input, inputs, strict=True):
                if feature.name in feed:
                    feed[feature.name][...] = array
                else:
                    feed[feature.name] = Image.fromarray(convert_to_pixels(array)[0].transpose(1, 2, 0))
            results = self._model.predict(feed)
            # Core ML renames outputs and has no rank 0. Outputs beyond `info` are for Xcode's preview.
            return [
                np.array(results[feature.name], spec.dtype).reshape(spec.shape)
                for feature, spec in zip(self._description.output, self.info.outputs, strict=False)
            ]

    def collect_diagnostics(self, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
        share = self._compute_neural_engine_share()
        if share is None:
            return {}
        fields = {"accelerated_share": share, "details": {"accelerator": "Neural Engine"}}
        if self.backend == "cpu_and_ne" and share == 0:
            return fields | {"backend_used": "cpu_only", "fell_back": True}
        return fields

    def _compute_neural_engine_share(self) -> float | None:
        """Return the fraction of ops planned for the Neural Engine; None before macOS 14.4."""
        models = import_coremltools().models
        try:
            plan = models.compute_plan.MLComputePlan.load_from_path(
                self._model.get_compiled_model_path(), self._model.compute_unit
            )
        except (RuntimeError, ValueError):
            return None
        operations = plan.model_structure.program.functions["main"].block.operations
        usages = map(plan.get_compute_device_usage_for_mlprogram_operation, operations)
        devices = [usage.preferred_compute_device for usage in usages if usage]  # Constants have none.
        on_engine = [isinstance(x, models.compute_device.MLNeuralEngineComputeDevice) for x in devices]
        return sum(on_engine) / len(on_engine) if on_engine else None


def _allocate_permanent_buffer(spec: TensorSpec) -> np.ndarray:
    """Allocate an input array that is never freed.

    Core ML releases an input about a second after `predict` returns, on a thread without the GIL. That
    crashes Python if it is the last reference (coremltools pull requests 2827 and 2829).
    """
    buffer = np.zeros(spec.shape or (1,), np.int32 if spec.dtype == "int64" else np.float32)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
    return buffer
