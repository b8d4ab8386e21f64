"""The files to benchmark, and the check of their outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from ..bundle.check import DeviceCheck, read_device_check
from ..bundle.manifest import MANIFEST_NAME, PRECISIONS, ModelInfo, compute_fingerprint, read_manifest
from ..errors import TumambaError, format_parameter
from ..runner import Runner, get_target, is_bundle_directory


@dataclass(frozen=True)
class BenchmarkArtifact:
    """A file to benchmark.

    Attributes:
        path: The file's absolute path.
        model: The model's name.
        runtime: The target's name, or TORCH_RUNTIME for a checkpoint.
        runner: The Runner subclass, as "module:Class", so that a worker process can import it.
        precision: None if unknown.
        sha256: The expected digest; None for a checkpoint.
        check: None for a file outside its bundle.
        info: The bundle's manifest; None for a file outside its bundle.
        profiler: The target's profiler.
    """

    path: Path
    model: str
    runtime: str
    runner: str
    precision: str | None = None
    sha256: str | None = None
    check: DeviceCheck | None = None
    info: ModelInfo | None = None
    profiler: str | None = None

    @property
    def runner_class(self) -> type[Runner]:
        return resolve_name(self.runner)

    @property
    def is_portable(self) -> bool:
        """Whether a stock runtime loads the file. A missing file counts, so that its row reports it."""
        return not self.path.exists() or self.runner_class.is_portable(self.path)

    def read_info(self) -> ModelInfo:
        """Return the model's interface, which for a file outside its bundle requires loading it."""
        return self.info or self.runner_class(self.path).info

    def verify_digest(self) -> None:
        """Raise TumambaError if the file is missing or differs from the manifest."""
        if self.sha256 and not (self.path.exists() and compute_fingerprint(self.path)[1] == self.sha256):
            raise TumambaError(
                f"{self.path.name} is missing, or its hash differs from the manifest. Copy the bundle again."
            )

    def create_inputs(self, info: ModelInfo) -> list[np.ndarray]:
        """Return the check inputs for the model that `info` describes, or seeded noise without a check."""
        if self.check is None:
            generator, (low, high) = np.random.default_rng(0), (0, 255 if info.tongue else 1)
            if info.preprocessing:
                low, high = info.preprocessing.pixel_range
            return [generator.uniform(low, high, spec.shape).astype(spec.dtype) for spec in info.inputs]
        actual, expected = [spec.shape for spec in info.inputs], [x.shape for x in self.check.inputs]
        if actual != expected:
            raise TumambaError(
                f"{self.path} has input shapes {actual}, and the bundle has {expected}. "
                "Pass the model that was exported."
            )
        return self.check.inputs

    def check_outputs(self, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """Compare `outputs` with the expected ones. Returns a row's status, error, tolerance and message."""
        if self.check is None:
            return {"status": "unchecked"}
        error, tolerance = self.check.compute_error(outputs), self.check.tolerance
        fields = {"error": error if math.isfinite(error) else None, "tolerance": tolerance}
        if error <= tolerance:
            return fields | {"status": "ok"}
        cause = (
            f"has error {error:.1e}, above the tolerance {tolerance:.1e}"
            if math.isfinite(error)
            else "contains NaN or infinity, or has the wrong shape"
        )
        message = f"The output {cause}. Do not ship this file on this backend."
        return fields | {"status": "wrong", "message": message}

    def convert_layout(self, array: np.ndarray) -> np.ndarray:
        """Transpose an array from PyTorch's axis order to the file's layout."""
        is_transposed = array.ndim == 4 and get_target(self.path).layout == "NHWC"
        return array.transpose(0, 2, 3, 1) if is_transposed else array

    def check_raw_outputs(self, content: bytes, is_file_layout: bool = True) -> dict[str, Any]:
        """Like `check_outputs`, for the outputs' concatenated bytes in the file's layout or PyTorch's."""
        expected = self.check.outputs if self.check else []
        if len(content) != sum(array.nbytes for array in expected):
            return self.check_outputs([])
        outputs, offset = list(map(np.empty_like, expected)), 0
        for output in outputs:
            view = self.convert_layout(output) if is_file_layout else output
            view[...] = np.frombuffer(content, output.dtype, output.size, offset).reshape(view.shape)
            offset += output.nbytes
        return self.check_outputs(outputs)


def select_portable(artifacts: Sequence[BenchmarkArtifact]) -> list[BenchmarkArtifact]:
    """Return the artifacts that a stock runtime loads. Raises TumambaError if there is none."""
    if portable := [artifact for artifact in artifacts if artifact.is_portable]:
        return portable
    raise TumambaError(
        f"{artifacts[0].path.name} loads only with tumamba's kernel library. "
        f"Export it without {format_parameter('lowering', 'fused')}."
    )


def find_bundle(path: Path) -> Path | None:
    """Return the bundle that `path` is or belongs to; None for a standalone artifact."""
    if not path.exists():
        raise TumambaError(
            f"{path} does not exist. Pass a bundle that `tumamba export` wrote, or an artifact."
        )
    if is_bundle_directory(path):
        return path
    if path.name == MANIFEST_NAME:
        return path.parent
    if (path.parent / MANIFEST_NAME).is_file():
        file_names = {artifact.file for artifact in read_manifest(path.parent).artifacts}
        return path.parent if path.name in file_names else None
    return None


def find_artifacts(path: Path) -> list[BenchmarkArtifact]:
    """Return the artifacts of the bundle at `path`, or the single artifact at `path`."""
    bundle = find_bundle(path)
    if bundle is None:
        precision = next((name for name in PRECISIONS if f".{name}" in path.suffixes), None)
        target, digest = get_target(path), compute_fingerprint(path)[1]
        return [
            BenchmarkArtifact(
                path.absolute(),
                path.stem,
                target.name,
                target.runner,
                precision,
                digest,
                profiler=target.profiler,
            )
        ]
    manifest = read_manifest(bundle)
    selected = [artifact for artifact in manifest.artifacts if bundle / artifact.file == path]
    return [
        BenchmarkArtifact(
            path=bundle.absolute() / artifact.file,
            model=manifest.name,
            runtime=artifact.target,
            runner=get_target(Path(artifact.file)).runner,
            precision=artifact.precision,
            sha256=artifact.sha256,
            check=read_device_check(bundle, manifest, artifact),
            info=manifest,
            profiler=get_target(Path(artifact.file)).profiler,
        )
        for artifact in selected or manifest.artifacts
    ]
