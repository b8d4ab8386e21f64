"""A fake CUDA driver in host memory, and a fake TensorRT runtime on ONNX Runtime.

Every driver call first goes through NVIDIA's bindings, which check its arguments before they look for a
driver. Work on the stream waits until the stream is synchronised, as on a GPU.
"""

import ctypes
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

OK = driver.CUresult.CUDA_SUCCESS
WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")


class FakeDriver:
    def __init__(self, name="Test GPU", architecture=(8, 6)):
        self.name, self.architecture = name, architecture
        self.allocations, self.pinned, self.pending, self.launches = {}, set(), [], 0
        self.captured = None
        self.thread = threading.local()

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            with suppress(RuntimeError):
                real(*arguments)
            assert name.startswith(WITHOUT_CONTEXT) or getattr(self.thread, "depth", 0), f"{name}: no context"
            if name.endswith(("Destroy", "Free", "FreeHost")):
                del self.allocations[int(arguments[0])]
                self.pinned.discard(int(arguments[0]))
                return (OK,)
            result = getattr(type(self), f"_{name[2:]}")(self, *arguments)
            return (OK,) if result is None else (OK, result)

        return call

    def submit_work(self, work):
        (self.pending if self.captured is None else self.captured).append(work)

    def _allocate(self, kind, size=1):
        memory = (ctypes.c_char * size)()
        self.allocations[ctypes.addressof(memory)] = memory
        return kind(ctypes.addressof(memory))

    def _Init(self, flags):
        pass

    def _DeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def _DeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    def _DeviceGetAttribute(self, attribute, device):
        return self.architecture[attribute.name.endswith("MINOR")]

    def _DevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(1)

    def _CtxPushCurrent(self, context):
        self.thread.depth = getattr(self.thread, "depth", 0) + 1

    def _CtxPopCurrent(self):
        self.thread.depth -= 1

    def _StreamCreate(self, flags):
        return self._allocate(driver.CUstream)

    def _EventCreate(self, flags):
        return self._allocate(driver.CUevent)

    def _MemAlloc(self, size):
        return self._allocate(driver.CUdeviceptr, size)

    def _MemHostAlloc(self, size, flags):
        self.pinned.add(address := self._allocate(int, size))
        return address

    def _MemcpyHtoDAsync(self, device, host, size, stream):
        assert host in self.pinned and device not in self.pinned
        self.submit_work(lambda: ctypes.memmove(device, host, size))

    def _MemcpyDtoHAsync(self, host, device, size, stream):
        assert host in self.pinned and device not in self.pinned
        self.submit_work(lambda: ctypes.memmove(host, device, size))

    def _StreamSynchronize(self, stream):
        assert self.captured is None
        while self.pending:
            self.pending.pop(0)()

    def _StreamBeginCapture(self, stream, mode):
        self.captured = []

    def _StreamEndCapture(self, stream):
        self.graph, self.captured = self.captured, None
        return self._allocate(driver.CUgraph)

    def _GraphInstantiate(self, graph, flags):
        return self._allocate(driver.CUgraphExec)

    def _GraphLaunch(self, graph, stream):
        self.launches += 1
        self.pending += self.graph

    def _EventRecord(self, event, stream):
        pass

    def _EventElapsedTime(self, start, end):
        assert not self.pending
        return 1.0


def create_fake_runtime(cuda, runner, capturable=True):
    """Return a `Runtime` factory whose engines execute `runner`."""
    addresses = {}

    def get_view(spec):
        return np.frombuffer(cuda.allocations[addresses[spec.name]], np.float32).reshape(spec.shape)

    def run_model():
        for spec, result in zip(runner.info.outputs, runner(*map(get_view, runner.info.inputs)), strict=True):
            get_view(spec)[...] = result

    def execute(stream):
        if cuda.captured is not None and not capturable:
            return False
        cuda.submit_work(run_model)
        return stream in cuda.allocations

    context = SimpleNamespace(set_tensor_address=addresses.__setitem__, execute_async_v3=execute)
    engine = SimpleNamespace(create_execution_context=lambda: context)
    return lambda logger: SimpleNamespace(
        deserialize_cuda_engine=lambda plan: engine if len(plan) > 99 else None
    )
