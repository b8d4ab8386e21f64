"""Runners that simulate accelerator behaviour on ONNX Runtime's CPU. Workers import them by name."""

import os
import time

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runner import Backend
from tumamba.runtimes.runners.onnx import OnnxRunner


class CpuRunner(OnnxRunner):
    def __init__(self, path, threads=None, backend=None):
        super().__init__(path, threads)


class FallbackRunner(OnnxRunner):
    """ONNX Runtime assigns no node to Azure's provider."""

    @classmethod
    def detect_backends(cls):
        return [Backend("AzureExecutionProvider")]

    def __init__(self, path, threads=None, backend=None):
        super().__init__(path, threads, "AzureExecutionProvider")


class AcceleratedRunner(CpuRunner):
    def collect_diagnostics(self, inputs):
        return {"backend_used": "gpu", "accelerated_share": 0.75, "details": {"adapter": "fake"}}


class StatefulRunner(CpuRunner):
    call_count = 0

    def infer(self, inputs):
        self.call_count += 1
        return [output * self.call_count for output in super().infer(inputs)]


class SlowRunner(CpuRunner):
    def infer(self, inputs):
        time.sleep(0.02)
        return super().infer(inputs)


class UnloadableRunner(CpuRunner):
    def __init__(self, path, *_):
        raise TumambaError(f"Unsupported operator in {path}.")


class CrashingRunner(CpuRunner):
    def infer(self, inputs):
        os.write(2, b"driver fault\n")
        os._exit(3)


class HangingRunner(CpuRunner):
    def infer(self, inputs):
        time.sleep(60)
