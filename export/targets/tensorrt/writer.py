"""The TensorRT target: an ONNX file whose tensor types set the engine's precision."""

from functools import cached_property
from pathlib import Path

import onnx

from ....runtimes.bundle.manifest import Precision
from ....runtimes.runners.tensorrt import TensorRTRunner
from ....runtimes.runners.tensorrt.engine import MIN_TENSORRT_VERSION, list_installed_packages, open_tensorrt
from ....scan.shape import ScanShape
from ...precision.graph import PrecisionGraph
from ..base import ArtifactExecutor, ExecutionMethod, LoadedArtifact
from ..onnx.writer import OnnxWriter
from .evaluator import RUNTIME, create_evaluator
from .passes import run_legalization_passes
from .precision import TensorRTPrecisionGraph

OFFLINE_BUILDER = "tensorrt_rtx"


class TensorRTWriter(OnnxWriter):
    lowerings = ("chunked",)
    fuses_scans = False
    supports_variable_outputs = False

    @classmethod
    def is_installed(cls) -> bool:
        return bool(list_installed_packages())

    @classmethod
    def can_write(cls) -> bool:
        return True

    def choose_lowering(self, shape: ScanShape) -> str:
        """A loop would launch kernels for every step, whereas a GPU computes all chunks in parallel."""
        return "chunked"

    @cached_property
    def _legalized(self) -> onnx.ModelProto:
        return run_legalization_passes(self.fp32)

    def write_fp32(self, path: Path) -> None:
        onnx.save(self._legalized, path)

    def create_precision_graph(self, precision: Precision) -> PrecisionGraph:
        return TensorRTPrecisionGraph(self._legalized)

    def load_artifact(self, path: Path, precision: Precision) -> LoadedArtifact:
        onnx.checker.check_model(path)
        if TensorRTRunner.detect_backends():
            runner = TensorRTRunner(path)
            runtime = f"{runner.runtime} on {runner.details['gpu']}"
            return LoadedArtifact([ArtifactExecutor(ExecutionMethod.NATIVE, runtime, runner)])
        can_build = OFFLINE_BUILDER in list_installed_packages()
        method = ExecutionMethod.BUILT_ONLY if can_build else ExecutionMethod.EVALUATED
        return LoadedArtifact([ArtifactExecutor(method, RUNTIME, create_evaluator(path))])

    def compile_artifact(self, path: Path) -> list[str]:
        if TensorRTRunner.detect_backends():
            return []  # `load_artifact` builds and runs the engine.
        if OFFLINE_BUILDER in list_installed_packages():
            builder = open_tensorrt(OFFLINE_BUILDER)
            builder.build(path)
            status = f"{builder.name} built an engine, which was not run: no supported GPU is present."
        else:
            status = "No engine was built: that requires TensorRT and a GPU, or the tensorrt-rtx extra."
        return [status, "The errors are those of the ONNX file on ONNX Runtime's CPU provider."]

    def get_min_runtime(self, path: Path) -> str:
        return "TensorRT {}.{}".format(*MIN_TENSORRT_VERSION)


WRITER = TensorRTWriter
