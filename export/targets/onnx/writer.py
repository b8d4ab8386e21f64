"""The ONNX target."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

import onnx
import onnx_ir as ir
from torch import fx

from ....runtimes.bundle.manifest import METADATA_KEY, Precision, to_json
from ....runtimes.kernels.library import LIBRARY_DIRECTORY, list_kernel_libraries
from ....runtimes.runners.onnx import FUSED_SCANS_KEY, OnnxRunner
from ....scan.shape import ScanShape
from ...precision.graph import PrecisionGraph
from ..base import ArtifactExecutor, ExecutionMethod, LoadedArtifact, Writer
from ..fusion import fuse_all_ops
from .convert import convert_to_onnx
from .function_check import verify_functions
from .precision import OnnxPrecisionGraph

# With fewer state values, Scan's overhead for each step outweighs chunking's second pass.
SCAN_STEP_ELEMENTS = 4096
# Chunking holds every step's state at once. Past this it leaves the cache, and Scan wins from half that size.
CACHED_ELEMENTS = 1 << 19


class OnnxWriter(Writer):
    required_module = "onnx"
    lowerings = ("chunked", "scan")
    supports_variable_outputs = True
    fuses_scans: ClassVar[bool] = True
    """Whether each scan is a function call that the kernel library can replace, and not plain ops."""

    def choose_lowering(self, shape: ScanShape) -> str:
        fits_cache = shape.step_elements * shape.length <= CACHED_ELEMENTS
        return "scan" if shape.step_elements >= SCAN_STEP_ELEMENTS // (1 if fits_cache else 2) else "chunked"

    def prepare_graph(self) -> fx.GraphModule:
        return fuse_all_ops(self.graph, self.get_lowering) if self.fuses_scans else super().prepare_graph()

    @cached_property
    def fp32(self) -> onnx.ModelProto:
        model = convert_to_onnx(self.lowered, self.info)
        model.metadata_props[METADATA_KEY] = to_json(self.info).decode()
        if model.functions:
            model.metadata_props[FUSED_SCANS_KEY] = str(sum(bool(node.domain) for node in model.graph))
        return ir.to_proto(model)

    def write_fp32(self, path: Path) -> None:
        onnx.save(self.fp32, path)

    def create_precision_graph(self, precision: Precision) -> PrecisionGraph:
        return OnnxPrecisionGraph(self.fp32)

    def load_artifact(self, path: Path, precision: Precision) -> LoadedArtifact:
        onnx.checker.check_model(path)
        default, *others = (backend.name for backend in OnnxRunner.list_file_backends(path) if backend.is_cpu)
        # Only the first executor is timed, on one thread.
        runners = [OnnxRunner(path, 1, default), *(OnnxRunner(path, None, name) for name in others)]
        return LoadedArtifact([ArtifactExecutor(ExecutionMethod.NATIVE, x.runtime, x) for x in runners])

    def compile_artifact(self, path: Path) -> list[str]:
        return verify_functions(onnx.load(path))

    def get_support_directories(self) -> dict[str, Path]:
        return {"kernels": LIBRARY_DIRECTORY} if self.fp32.functions and list_kernel_libraries() else {}

    def get_min_runtime(self, path: Path) -> str:
        # Earlier versions reject, or crash on, a function call with an absent input.
        return "onnxruntime 1.16" if self.fp32.functions else "onnxruntime 1.14"


WRITER = OnnxWriter
