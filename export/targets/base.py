"""The interface that each export target implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import fx

from ...runtimes.bundle.manifest import ModelInfo, Precision
from ...runtimes.errors import TumambaError
from ...scan.shape import ScanShape
from ..graph.decompositions import COMMON_DECOMPOSITIONS, DecompositionTable
from ..graph.lowering import SCAN_MARK as SCAN_MARK
from ..graph.lowering import lower_graph
from ..precision.fp16 import Fp16Policy
from ..precision.graph import PrecisionGraph
from ..precision.int8 import Int8Policy
from ..precision.policy import Policy

Arrays = Sequence[np.ndarray]

POLICIES: dict[str, type[Policy]] = {"fp16": Fp16Policy, "int8": Int8Policy}


class ExecutionMethod(str, Enum):
    """How an artifact's outputs were computed. The values are stored in the manifest."""

    NATIVE = "run natively"
    EVALUATED = "evaluated op by op"
    BUILT_ONLY = "built only"


@dataclass(frozen=True)
class ArtifactExecutor:
    """Runs a saved artifact on one runtime. Arrays have the shapes in the artifact's `ModelInfo`."""

    method: ExecutionMethod
    runtime: str
    run: Callable[..., Arrays]
    precision: Precision | None = None
    """The compute precision, if it differs from the file's, as on a GPU in fp16."""

    @property
    def is_native(self) -> bool:
        """Whether the target's own runtime computes the outputs, so that its latency is meaningful."""
        return self.method == ExecutionMethod.NATIVE


@dataclass(frozen=True)
class LoadedArtifact:
    executors: list[ArtifactExecutor]
    """Each must pass verification. The manifest names the first."""
    notes: list[str] = field(default_factory=list)
    """Manifest notes on loading, such as an accelerator that rejected the file."""
    gpu_unsupported_ops: list[str] = field(default_factory=list)
    """One line for each kind of op that the target's phone GPU backend rejects."""


class Writer(ABC):
    """Writes one captured graph for one target, in any precision.

    `export/targets/<target>/writer.py` binds its subclass to `WRITER`, and imports its converter lazily.

    Args:
        graph: The captured graph, with opaque scan ops. It is not modified.
        info: The model's interface, which each artifact embeds.
        lowering: One of `lowerings`, to use for every scan instead of `choose_lowering`.
    """

    required_module: ClassVar[str]
    """The module that the target's extra installs."""
    lowerings: ClassVar[tuple[str, ...]] = ("chunked",)
    decompositions: ClassVar[DecompositionTable] = COMMON_DECOMPOSITIONS
    int8_scan_precision: ClassVar[Precision] = "fp32"
    """The precision of the scans in an int8 file."""
    supports_variable_outputs: ClassVar[bool] = False
    """Whether an output's shape may depend on tensor values."""

    def __init__(self, graph: fx.GraphModule, info: ModelInfo, lowering: str | None = None) -> None:
        self.graph, self.info, self.forced_lowering = graph, info, lowering

    @classmethod
    def is_installed(cls) -> bool:
        """Return whether the target's extra is installed, which makes it a default target."""
        return find_spec(cls.required_module) is not None

    @classmethod
    def can_write(cls) -> bool:
        """Return whether artifacts can be written and verified on this machine."""
        return cls.is_installed()

    def choose_lowering(self, shape: ScanShape) -> str:
        """Return the target's default lowering for a scan of `shape`."""
        return self.lowerings[0]

    def get_lowering(self, shape: ScanShape) -> str:
        """Return the lowering that a scan of `shape` is written with."""
        return self.forced_lowering or self.choose_lowering(shape)

    def prepare_graph(self) -> fx.GraphModule:
        """Return `graph`, or a copy on which the target has run passes that precede lowering."""
        return self.graph

    @cached_property
    def lowered(self) -> fx.GraphModule:
        """A copy of `graph` with a `LoweredScan` for each scan op, and `decompositions` applied."""
        return lower_graph(self.prepare_graph(), self.get_lowering, self.decompositions)

    @abstractmethod
    def write_fp32(self, path: Path) -> None:
        """Save the fp32 artifact at `path`, with `info` in its metadata."""

    def create_precision_graph(self, precision: Precision) -> PrecisionGraph:
        """Return the fp32 model in the form from which the policy derives `precision` (fp16 or int8)."""
        raise TumambaError(f"{type(self).__name__} writes only fp32, not {precision}.")

    def create_policy(self, precision: Precision, calibration: Sequence[Arrays]) -> Policy:
        """Return the policy for `precision` (fp16 or int8), calibrated on the inputs in `calibration`."""
        return POLICIES[precision](self.create_precision_graph(precision), calibration)

    def write(self, path: Path, precision: Precision, calibration: Sequence[Arrays] = ()) -> None:
        """Save the artifact by the policy's default plan, without a search.

        Args:
            path: The file or package directory to create.
            precision: The artifact's precision. int8 keeps the scans in `int8_scan_precision`.
            calibration: Model inputs that give activation ranges. int8 needs at least one.
        """
        if precision == "fp32":
            return self.write_fp32(path)
        policy = self.create_policy(precision, calibration)
        policy.graph.write(path, policy.create_plan(policy.get_default_levels()))

    @abstractmethod
    def load_artifact(self, path: Path, precision: Precision) -> LoadedArtifact:
        """Load a saved artifact on every runtime that can execute it on this machine.

        Args:
            path: The saved artifact.
            precision: The precision that it was written in.

        Returns:
            Its executors, and any notes on loading it.
        """

    def compile_artifact(self, path: Path) -> list[str]:
        """Run the target's offline compiler, if it has one that `load_artifact` does not run.

        Args:
            path: The saved artifact.

        Returns:
            Manifest notes on what was compiled. A file that the compiler rejects raises an error.
        """
        return []

    def get_support_directories(self) -> dict[str, Path]:
        """Return the directories that a bundle copies for app developers, by their names in it."""
        return {}

    @abstractmethod
    def get_min_runtime(self, path: Path) -> str:
        """Return the name and version of the oldest runtime that loads the artifact at `path`."""


def get_writer_class(target: str) -> type[Writer]:
    """Return the `Writer` subclass of the target named `target`."""
    return import_module(f".{target}.writer", __package__).WRITER
