"""Run ONNX files on ONNX Runtime."""

import json
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle.manifest import METADATA_KEY, ModelInfo, parse_versioned
from ..errors import TumambaError
from ..kernels.library import get_kernel_library_path
from ..kernels.self_check import find_kernel_problem
from ..runner import Backend, Runner
from ..utils.onnx_metadata import read_onnx_metadata

CPU_PROVIDER = "CPUExecutionProvider"
FUSED_SCANS_KEY = "tumamba.fused_scans"
"""A file's metadata has this key if the kernel library can run its scans."""
PORTABLE_BACKEND = Backend(CPU_PROVIDER, is_cpu=True, supports_threads=True)
FUSED_BACKEND = Backend(f"{CPU_PROVIDER}+kernel", is_cpu=True, supports_threads=True)
# Azure's provider calls remote endpoints and runs no model itself.
NON_ACCELERATOR_PROVIDERS = {CPU_PROVIDER, "AzureExecutionProvider"}
PROVIDER_OPTIONS = {
    # TF32, the default, has 100 times the error that the file was verified to.
    "CUDAExecutionProvider": {"use_tf32": "0"},
    # The default format, NeuralNetwork, lets Core ML run an fp32 file in fp16.
    "CoreMLExecutionProvider": {"ModelFormat": "MLProgram"},
}


class OnnxRunner(Runner):
    """A model on ONNX Runtime. Each execution provider is a backend, and so is the CPU with the fused kernel.

    A file without fused scans runs on PORTABLE_BACKEND when FUSED_BACKEND is requested.
    """

    install_hint = "pip install onnxruntime"

    def __init__(self, path: Path, threads: int | None = None, backend: str | None = None) -> None:
        has_scans = _has_fused_scans(path)
        if backend == CPU_PROVIDER or (not has_scans and backend in (None, FUSED_BACKEND.name)):
            self._backend = PORTABLE_BACKEND  # This skips the kernel's self-check.
        else:
            self._backend = self.select_backend(backend)
        self._path, self._threads = path, threads
        self._session = self._create_session()
        metadata = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "")
        self.info = parse_versioned(ModelInfo, metadata, path)
        self.backend = self._backend.name if self._backend.is_cpu else self._session.get_providers()[0]
        self.runtime = f"onnxruntime {import_module('onnxruntime').__version__}"
        if has_scans:
            self.runtime += ", fused kernel" if self._backend == FUSED_BACKEND else ", portable scan"

    @classmethod
    def detect_backends(cls) -> list[Backend]:
        import onnxruntime

        accelerators = sorted(set(onnxruntime.get_available_providers()) - NON_ACCELERATOR_PROVIDERS)
        fused = [FUSED_BACKEND] if find_kernel_problem() is None else []
        return [*fused, PORTABLE_BACKEND, *map(Backend, accelerators)]

    @classmethod
    def list_file_backends(cls, path: Path) -> list[Backend]:
        return [
            backend for backend in cls.detect_backends() if backend != FUSED_BACKEND or _has_fused_scans(path)
        ]

    @classmethod
    def import_runtime(cls) -> None:
        import_module("onnxruntime")
        find_kernel_problem()

    def infer(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        return self._session.run(None, self._create_feed(inputs))

    def collect_diagnostics(self, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
        if self._backend.is_cpu:
            return {}
        # A session lists a provider even if it was assigned no node.
        used = {event["args"]["provider"] for event in self.trace_nodes(inputs, run_count=1)}
        providers = [name for name in self._session.get_providers() if name in used]
        return {"backend_used": " + ".join(providers), "fell_back": providers == [CPU_PROVIDER]}

    def _create_session(self, profile_prefix: Path | None = None) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        options.log_severity_level = 4
        # Spinning threads would compete with decoding the next photo.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._backend == FUSED_BACKEND:
            options.register_custom_ops_library(str(get_kernel_library_path()))
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        provider = CPU_PROVIDER if self._backend.is_cpu else self._backend.name
        try:
            return onnxruntime.InferenceSession(
                self._path, options, providers=[(provider, PROVIDER_OPTIONS.get(provider, {}))]
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            cause = str(error).partition("\n")[0]
            raise TumambaError(
                f"ONNX Runtime cannot load {self._path} ({cause}). Export it again."
            ) from error

    def _create_feed(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        pairs = zip(self.info.inputs, inputs, strict=True)
        return {spec.name: np.asarray(array, order="C") for spec, array in pairs}

    def trace_nodes(self, inputs: Sequence[np.ndarray], run_count: int) -> list[dict[str, Any]]:
        """Run a profiling session, and return the trace event of each node execution."""
        with tempfile.TemporaryDirectory() as directory:
            session = self._create_session(Path(directory, "profile"))
            for _ in range(run_count):
                session.run(None, self._create_feed(inputs))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return [event for event in events if "provider" in event.get("args", {})]


def _has_fused_scans(path: Path) -> bool:
    return read_onnx_metadata(path, FUSED_SCANS_KEY) is not None
