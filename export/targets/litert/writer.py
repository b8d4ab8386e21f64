"""The LiteRT target."""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import fx

from ....runtimes.bundle.manifest import METADATA_KEY, Precision, to_json
from ....runtimes.errors import TumambaError
from ....runtimes.kernels.library import LIBRARY_DIRECTORY
from ....runtimes.runners.litert import (
    GPU_BACKEND,
    GPU_FP16_BACKEND,
    LiteRTRunner,
    read_metadata,
    requires_delegate,
)
from ....runtimes.utils.isolation import WorkerProcess
from ....scan.lowerings.segmented import count_segments
from ....scan.shape import ScanShape
from ...precision.graph import PrecisionGraph
from ...tasks.hints import get_target_hints
from ..base import ArtifactExecutor, ExecutionMethod, LoadedArtifact, Writer
from ..fusion import fuse_selective_scans
from .decompositions import LITERT_DECOMPOSITIONS

if TYPE_CHECKING:
    from .graph import Graph

OLDEST_TESTED_RUNTIME = (2, 14)
FUSED_LOWERING = "fused"
"""Never the default, since the file then loads only with our delegate."""


class LiteRTWriter(Writer):
    required_module = "litert_torch"
    lowerings = ("chunked", "segmented", FUSED_LOWERING)
    decompositions = LITERT_DECOMPOSITIONS

    def choose_lowering(self, shape: ScanShape) -> str:
        return "segmented" if count_segments(shape) > 1 else "chunked"

    def prepare_graph(self) -> fx.GraphModule:
        is_fused = self.forced_lowering == FUSED_LOWERING
        return fuse_selective_scans(self.graph, self.choose_lowering) if is_fused else super().prepare_graph()

    @cached_property
    def fp32_graph(self) -> "Graph":
        from .convert import convert_module

        graph = convert_module(self.lowered, self.info)
        graph.metadata[METADATA_KEY] = to_json(self.info)
        return graph

    @cached_property
    def fp32(self) -> bytes:
        """The content of the fp32 file."""
        return self.fp32_graph.serialize()

    def write_fp32(self, path: Path) -> None:
        path.write_bytes(self.fp32)

    def create_precision_graph(self, precision: Precision) -> PrecisionGraph:
        from .precision import LiteRTPrecisionGraph

        return LiteRTPrecisionGraph(self.fp32, precision)

    def load_artifact(self, path: Path, precision: Precision) -> LoadedArtifact:
        from .gpu_rules import find_unsupported_ops
        from .graph import Graph

        cpu_runner = LiteRTRunner(path, threads=1)
        executors, notes = [ArtifactExecutor(ExecutionMethod.NATIVE, cpu_runner.runtime, cpu_runner)], []
        for backend, compute_precision in self._select_gpu_backends(precision):
            try:
                # In a worker, since the accelerator aborts on some graphs.
                factory = partial(LiteRTRunner, path.resolve(), backend=backend)
                worker = WorkerProcess(factory, name="LiteRT's GPU accelerator")
            except TumambaError as error:
                cause = str(error).replace(str(path.resolve()), path.name)
                notes.append(f"does not load whole on the GPU accelerator: {cause}")
                break
            runtime = f"the GPU accelerator in {compute_precision}"
            executors.append(ArtifactExecutor(ExecutionMethod.NATIVE, runtime, worker, compute_precision))
        # Parsing a large model's file takes seconds.
        graph = self.fp32_graph if (content := path.read_bytes()) == self.fp32 else Graph(content)
        return LoadedArtifact(executors, notes, find_unsupported_ops(graph))

    def _select_gpu_backends(self, precision: Precision) -> list[tuple[str, Precision]]:
        """Return the GPU backends that verify a file of `precision`, each with its compute precision."""
        if (
            precision == "int8"
            or requires_delegate(self.fp32)
            or GPU_BACKEND not in LiteRTRunner.detect_backends()
        ):
            return []
        backends: list[tuple[str, Precision]] = [(GPU_BACKEND.name, "fp32")] if precision == "fp32" else []
        if precision == "fp16" or get_target_hints(self.info).fp16_gpu:
            backends.append((GPU_FP16_BACKEND.name, "fp16"))
        return backends

    def get_support_directories(self) -> dict[str, Path]:
        return {"kernels": LIBRARY_DIRECTORY} if self.forced_lowering == FUSED_LOWERING else {}

    def get_min_runtime(self, path: Path) -> str:
        # Only the converter records a version. The ops that are written directly all predate 2.14.
        content = path.read_bytes()
        version = read_metadata(content, "min_runtime_version").split(b".")[:2]
        major, minor = max(OLDEST_TESTED_RUNTIME, tuple(int(part) for part in version if part.isdigit()))
        return f"TensorFlow Lite {major}.{minor}" + " with tumamba's delegate" * requires_delegate(content)


WRITER = LiteRTWriter
