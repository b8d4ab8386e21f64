"""The base class of runners, and the registry of targets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np

from .bundle.manifest import (
    MANIFEST_NAME,
    PRECISIONS,
    Layout,
    ModelInfo,
    TensorSpec,
    get_verified_artifact_path,
    read_manifest,
)
from .errors import TumambaError
from .utils.process import get_host_platform

BUNDLED_MODEL = Path(__file__).with_name("tumamba-mobile.onnx")
ALL_PLATFORMS = ("",)


@dataclass(frozen=True)
class Backend:
    """One way in which a runtime executes a model.

    Attributes:
        name: The value of a runner's `backend` parameter, and of a benchmark row's `backend`.
        is_cpu: Whether it runs on the CPU alone.
        supports_threads: Whether the `threads` parameter applies. `bench` times each thread count.
        computes_fp16: Whether it rounds to fp16 in every file. `bench` skips fp32 files on it.
    """

    name: str
    is_cpu: bool = False
    supports_threads: bool = False
    computes_fp16: bool = False


CPU_BACKEND = Backend("cpu", is_cpu=True, supports_threads=True)


class Runner(ABC):
    """A loaded model. A subclass sets the attributes and implements `infer`.

    A target's runner is constructed as `cls(path, threads=None, backend=None)`, and its module can be
    imported without the runtime.

    Attributes:
        info: The model's embedded metadata.
        backend: The name of the backend in use, such as "CPUExecutionProvider" or "gpu".
        runtime: The runtime's name and version.
    """

    info: ModelInfo
    backend: str
    runtime: str
    install_hint: ClassVar[str] = ""
    """What `doctor` prints when `detect_backends` finds none."""

    def __init__(self, path: Path, threads: int | None = None, backend: str | None = None) -> None:
        self.backend = self.select_backend(backend).name

    @classmethod
    def detect_backends(cls) -> list[Backend]:
        """Return the backends of this machine, default first; empty if the runtime is not installed."""
        return [CPU_BACKEND]

    @classmethod
    def list_file_backends(cls, path: Path) -> list[Backend]:
        """Return those of `detect_backends` that apply to the file at `path`. `bench` times each."""
        return cls.detect_backends()

    @classmethod
    def is_portable(cls, path: Path) -> bool:
        """Return whether the file at `path` runs on a stock runtime, as on a phone or in a browser."""
        return True

    @classmethod
    def select_backend(cls, name: str | None) -> Backend:
        """Return the backend called `name`, or the default for None. Raises TumambaError if there is none."""
        backends = cls.detect_backends()
        if not backends:
            raise TumambaError(f"{cls.__name__} cannot run on this machine: {cls.install_hint}")
        for backend in backends:
            if name in (None, backend.name):
                return backend
        available = ", ".join(backend.name for backend in backends)
        raise TumambaError(f"Unavailable backend={name!r} for {cls.__name__}. Choose from {available}.")

    @classmethod  # noqa: B027
    def import_runtime(cls) -> None:
        """Import the runtime's package, so that `bench` does not count the import as load time."""

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """Run the model. Thread-safe.

        Args:
            inputs: One array for each of `info.inputs`, in PyTorch's axis order.

        Returns:
            One array for each of `info.outputs`, in PyTorch's axis order.

        Raises:
            TumambaError: The number, a shape or a dtype of `inputs` does not match the model.
        """
        return self.infer(validate_inputs(self.info.inputs, inputs))

    @abstractmethod
    def infer(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        """Run the model on inputs that have the right shapes and dtypes, but may not be contiguous."""

    def collect_diagnostics(self, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """Return the fields of a benchmark row that only this runtime can measure.

        Examples are `details` and `accelerated_share`, and `backend_used` and `fell_back` where the model
        may not run on `backend`.
        """
        return {}


def validate_inputs(specs: Sequence[TensorSpec], inputs: Sequence[Any]) -> list[np.ndarray]:
    """Check inputs against a model's signature.

    Args:
        specs: The model's inputs.
        inputs: The caller's arrays.

    Returns:
        The arrays, cast to the dtypes in `specs`. An array that already has its dtype is not copied.

    Raises:
        TumambaError: The count or a shape differs, or a cast would change the kind of the values.
    """
    if len(inputs) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise TumambaError(f"Received {len(inputs)} inputs, expected {len(specs)} ({names}).")
    return list(map(_validate_input, specs, inputs))


def _validate_input(spec: TensorSpec, value: Any) -> np.ndarray:
    array, dtype = np.asarray(value), spec.dtype
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TumambaError(f"Input {spec.name!r} has dtype {array.dtype}, expected {dtype}.")
    if array.shape != spec.shape:
        expected = [None if axis in spec.dynamic_axes else size for axis, size in enumerate(spec.shape)]
        if array.ndim != len(expected) or not all(
            actual > 0 and size in (None, actual) for actual, size in zip(array.shape, expected, strict=True)
        ):
            shape = str(tuple(expected)).replace("None", "any")
            raise TumambaError(
                f"Input {spec.name!r} has shape {array.shape}, expected {shape}. "
                "Resize the input, or export the model for this shape."
            )
    return array.astype(dtype, copy=False)


@dataclass(frozen=True)
class OptionalFeature:
    """A capability that any one of `modules` provides, and that the extra named `extra` installs."""

    name: str
    modules: tuple[str, ...]
    extra: str
    platforms: tuple[str, ...] = ALL_PLATFORMS


@dataclass(frozen=True)
class Target:
    """An artifact format. `export/targets/<name>/` writes it.

    Attributes:
        name: The value of `--to`, and of an artifact's `target`.
        suffix: The end of an artifact's file name.
        layout: The axis order of rank-4 inputs and outputs in the file.
        runner: The Runner subclass, as "module:Class". It is imported on first use.
        export_packages: The distributions that export needs besides torch.
        extra: The extra that installs `export_packages`, or None if the plain install does.
        export_platforms: Prefixes of the `get_host_platform()` names that have wheels of `export_packages`.
        profiler: The function behind `bench --profile`, as "module:function"; None if there is none.
        optional_features: Further capabilities that `doctor` lists.
    """

    name: str
    suffix: str
    layout: Layout
    runner: str
    export_packages: tuple[str, ...] = ()
    extra: str | None = None
    export_platforms: tuple[str, ...] = ALL_PLATFORMS
    profiler: str | None = None
    optional_features: tuple[OptionalFeature, ...] = ()

    @property
    def is_exportable(self) -> bool:
        """Whether `export_packages` can be installed on this platform."""
        return get_host_platform().startswith(self.export_platforms)

    @property
    def runner_class(self) -> type[Runner]:
        return resolve_name(self.runner)


_RUNNERS, _PROFILERS = f"{__package__}.runners", f"{__package__}.bench.profiling"
_ONNX_PACKAGES = ("onnx", "onnxscript")
TARGETS = {
    target.name: target
    for target in (
        Target(
            "onnx",
            ".onnx",
            "NCHW",
            f"{_RUNNERS}.onnx:OnnxRunner",
            export_packages=_ONNX_PACKAGES,
            profiler=f"{_PROFILERS}.onnx:profile_modules",
        ),
        Target(
            "litert",
            ".tflite",
            "NHWC",
            f"{_RUNNERS}.litert:LiteRTRunner",
            export_packages=("litert-torch",),
            extra="litert",
            profiler=f"{_PROFILERS}.litert:profile_modules",
            export_platforms=("linux-x86_64", "macos-arm64"),
        ),
        Target(
            "coreml",
            ".mlpackage",
            "NCHW",
            f"{_RUNNERS}.coreml:CoreMLRunner",
            export_packages=("coremltools",),
            extra="coreml",
            export_platforms=("linux-x86_64", "macos"),
        ),
        Target(
            "tensorrt",
            ".trt.onnx",
            "NCHW",
            f"{_RUNNERS}.tensorrt:TensorRTRunner",
            export_packages=_ONNX_PACKAGES,
            optional_features=(
                OptionalFeature(
                    "check TensorRT builds",
                    ("tensorrt", "tensorrt_rtx"),
                    "tensorrt-rtx",
                    ("linux", "windows"),
                ),
            ),
        ),
    )
}


def get_target(artifact: Path) -> Target:
    """Return the target with the longest suffix that matches `artifact`. Raises TumambaError if none does."""
    matches = [target for target in TARGETS.values() if artifact.name.lower().endswith(target.suffix)]
    if not matches:
        suffixes = ", ".join(target.suffix for target in TARGETS.values())
        raise TumambaError(f"{artifact} is not a bundle or an artifact ({suffixes}). Run `tumamba export`.")
    return max(matches, key=lambda target: len(target.suffix))


def is_bundle_directory(path: Path) -> bool:
    """Return whether `path` is a directory other than an artifact, such as a Core ML package."""
    is_artifact = any(path.name.lower().endswith(target.suffix) for target in TARGETS.values())
    return path.is_dir() and (not is_artifact or _contains_manifest(path))


def _contains_manifest(directory: Path) -> bool:
    # Compared by name: on a case-insensitive file system, a package's Manifest.json would match a path.
    return any(file.name == MANIFEST_NAME for file in directory.iterdir())


def load_runner(model: str | Path | None = None, threads: int | None = None) -> Runner:
    """Load a model on its runtime's default backend.

    Args:
        model: An artifact, or a bundle, of which the highest-precision artifact that runs on this machine is
            loaded. None loads the bundled model.
        threads: The number of CPU threads. None uses the runtime's default.

    Returns:
        The runner.
    """
    path = BUNDLED_MODEL if model is None else Path(model)
    if not path.exists():
        raise TumambaError(f"{path} does not exist. Pass a checkpoint, a bundle or an artifact.")
    if is_bundle_directory(path):
        path = _select_artifact(path)
    return get_target(path).runner_class(path, threads)


def _select_artifact(bundle: Path) -> Path:
    artifacts = {
        (artifact.precision, artifact.target): artifact for artifact in read_manifest(bundle).artifacts
    }
    for precision in PRECISIONS:
        for target in TARGETS.values():
            if (
                artifact := artifacts.get((precision, target.name))
            ) and target.runner_class.detect_backends():
                return get_verified_artifact_path(bundle, artifact)
    raise TumambaError(
        f"No artifact in {bundle} runs on this machine. `tumamba doctor` says what to install."
    )
