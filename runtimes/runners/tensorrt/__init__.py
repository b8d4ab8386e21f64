"""Run .trt.onnx files on TensorRT."""

import statistics
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...bundle.manifest import METADATA_KEY, ModelInfo, parse_versioned
from ...errors import TumambaError, format_install_command
from ...runner import Backend, Runner
from ...utils.onnx_metadata import read_onnx_metadata
from .cuda import Stream, find_gpu
from .engine import list_installed_packages, select_tensorrt

DEVICE_TIMING_RUNS = 20


class TensorRTRunner(Runner):
    """A model on the first NVIDIA GPU. The first load builds and caches its engine."""

    install_hint = (
        "needs an NVIDIA GPU, on Linux or Windows"
        if sys.platform == "darwin"
        else f"needs an NVIDIA GPU and {format_install_command('tensorrt')} "
        "(Jetson: JetPack's, and cuda-bindings)"
    )

    def __init__(self, path: Path, threads: int | None = None, backend: str | None = None) -> None:
        gpu = find_gpu()
        tensorrt = select_tensorrt(gpu)
        if gpu is None or tensorrt is None:
            raise TumambaError(f"{path.name} {self.install_hint}. Elsewhere, use the .onnx file.")
        self.backend, self.runtime = self.select_backend(backend).name, tensorrt.name
        self.info = parse_versioned(ModelInfo, read_onnx_metadata(path, METADATA_KEY) or b"", path)
        self._lock, self._stream = threading.Lock(), Stream()

        stream = self._stream
        with stream.activate():
            self._context = tensorrt.create_context(path, gpu)
            self._inputs = [stream.allocate_buffer(spec.shape, spec.dtype) for spec in self.info.inputs]
            self._outputs = [stream.allocate_buffer(spec.shape, spec.dtype) for spec in self.info.outputs]
            specs = self.info.inputs + self.info.outputs
            for spec, buffer in zip(specs, self._inputs + self._outputs, strict=True):
                self._context.set_tensor_address(spec.name, buffer.device)
            enqueue = partial(tensorrt.enqueue_inference, self._context, int(stream.handle))
            # The first run initializes TensorRT, which a CUDA graph cannot capture.
            stream.upload_buffers(self._inputs)
            enqueue()
            stream.synchronize()
            launch_graph = stream.capture_graph(enqueue)
        self._enqueue = launch_graph or enqueue
        self.details = {"gpu": gpu, "cuda_graph": "yes" if launch_graph else "no"}

    @classmethod
    def detect_backends(cls) -> list[Backend]:
        return [Backend("cuda")] if list_installed_packages() and select_tensorrt(find_gpu()) else []

    def infer(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        with self._lock, self._stream.activate():
            self._copy_inputs(inputs)
            self._stream.upload_buffers(self._inputs)
            self._enqueue()
            self._stream.download_buffers(self._outputs)
            self._stream.synchronize()
            return [buffer.host.copy() for buffer in self._outputs]

    def collect_diagnostics(self, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
        stream = self._stream
        steps = (
            partial(stream.upload_buffers, self._inputs),
            self._enqueue,
            partial(stream.download_buffers, self._outputs),
        )
        with self._lock, stream.activate():
            self._copy_inputs(inputs)
            runs = [list(map(stream.measure_ms, steps)) for _ in range(DEVICE_TIMING_RUNS)]
        upload_ms, compute_ms, download_ms = map(statistics.median, zip(*runs, strict=True))
        return {"details": self.details, "compute_ms": compute_ms, "transfer_ms": upload_ms + download_ms}

    def _copy_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer.host[...] = array
