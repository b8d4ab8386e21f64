"""The subset of CUDA's driver API that an engine needs: a stream, buffers, a graph and events."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from ...errors import TumambaError


def _import_driver() -> Any:
    return import_module("cuda.bindings.driver")


def _call_driver(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_import_driver(), name)(*arguments)
    if int(status):
        raise TumambaError(
            f"CUDA's {name} failed with {status.name}. Check the GPU's driver and free memory."
        )
    return results[0] if results else None


def find_gpu() -> str | None:
    """Return the first visible GPU's name and architecture, such as "Orin sm87"; None without a GPU."""
    try:
        _call_driver("cuInit", 0)
        device = _call_driver("cuDeviceGet", 0)
    except (ImportError, RuntimeError, TumambaError):  # No bindings, no driver or no GPU.
        return None
    attributes = _import_driver().CUdevice_attribute
    major = _call_driver(
        "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
    )
    minor = _call_driver(
        "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
    )
    name = _call_driver("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return f"{name} sm{major}{minor}"


@dataclass(frozen=True)
class Buffer:
    """A tensor's pinned host memory and device address."""

    host: np.ndarray
    device: int


class Stream:
    """A stream on the first GPU, used inside `activate()`. Garbage collection frees its allocations."""

    def __init__(self) -> None:
        # TensorRT works in the primary context. It is kept for the process, as CUDA's runtime keeps it.
        self._context = _call_driver("cuDevicePrimaryCtxRetain", _call_driver("cuDeviceGet", 0))
        self._cleanup = ExitStack()
        weakref.finalize(self, _release_handles, self._context, self._cleanup).atexit = False
        with self.activate():
            flags = int(_import_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.handle = self._register_handle("cuStreamDestroy", _call_driver("cuStreamCreate", flags))
            self._events = [
                self._register_handle("cuEventDestroy", _call_driver("cuEventCreate", 0)) for _ in range(2)
            ]

    def _register_handle(self, destructor: str, handle: Any) -> Any:
        self._cleanup.callback(_call_driver, destructor, handle)
        return handle

    def activate(self) -> Any:
        return _push_context(self._context)

    def allocate_buffer(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        host = self._register_handle("cuMemFreeHost", _call_driver("cuMemHostAlloc", byte_count, 0))
        device = self._register_handle("cuMemFree", _call_driver("cuMemAlloc", byte_count))
        array = np.frombuffer((ctypes.c_char * byte_count).from_address(int(host)), dtype)
        array.fill(0)
        return Buffer(array.reshape(shape), int(device))

    def upload_buffers(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            _call_driver(
                "cuMemcpyHtoDAsync", buffer.device, buffer.host.ctypes.data, buffer.host.nbytes, self.handle
            )

    def download_buffers(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            _call_driver(
                "cuMemcpyDtoHAsync", buffer.host.ctypes.data, buffer.device, buffer.host.nbytes, self.handle
            )

    def synchronize(self) -> None:
        _call_driver("cuStreamSynchronize", self.handle)

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """Capture the work of `enqueue` as a CUDA graph. Returns its launcher, or None if capture fails."""
        mode, handle = _import_driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, self.handle
        try:
            _call_driver("cuStreamBeginCapture", handle, mode)
            try:
                enqueue()
            finally:
                graph = self._register_handle("cuGraphDestroy", _call_driver("cuStreamEndCapture", handle))
            launchable = self._register_handle(
                "cuGraphExecDestroy", _call_driver("cuGraphInstantiate", graph, 0)
            )
        except TumambaError:
            return None
        return lambda: _call_driver("cuGraphLaunch", launchable, handle)

    def measure_ms(self, enqueue: Callable[[], None]) -> float:
        """Return the GPU time of the work that `enqueue` submits."""
        start, end = self._events
        _call_driver("cuEventRecord", start, self.handle)
        enqueue()
        _call_driver("cuEventRecord", end, self.handle)
        self.synchronize()
        return _call_driver("cuEventElapsedTime", start, end)


@contextmanager
def _push_context(context: Any) -> Iterator[None]:
    """Make `context` current on this thread, and restore the caller's afterwards."""
    _call_driver("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _call_driver("cuCtxPopCurrent")


def _release_handles(context: Any, cleanup: ExitStack) -> None:
    with _push_context(context):
        cleanup.close()
