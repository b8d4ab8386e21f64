"""Update a bundle atomically, and never remove a file that export did not write."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from msgspec.structs import replace

from ..runtimes.bench.store import read_bundle_results
from ..runtimes.bundle.check import DeviceCheck, compute_output_error, read_check, read_device_check
from ..runtimes.bundle.manifest import (
    MANIFEST_NAME,
    REPORT_NAME,
    Artifact,
    Manifest,
    ModelInfo,
    compute_fingerprint,
    read_manifest,
    to_json,
)
from ..runtimes.errors import TumambaError, format_parameter
from ..runtimes.utils.files import open_atomic
from ..runtimes.utils.locking import lock_directory
from .tasks.inputs import ModelFunction

STAGING_PREFIX = ".staging-"
JOURNAL_NAME = "journal.json"
BACKUP_NAME = "backup"
SAME_MODEL_TOLERANCE = 1e-5


class Staging:
    """A hidden directory in the bundle that holds new files until all are verified.

    Args:
        bundle: The bundle directory.
        directory: The empty staging directory inside it.
    """

    def __init__(self, bundle: Path, directory: Path) -> None:
        self.bundle, self.directory = bundle, directory
        self.previous = read_manifest(bundle) if (bundle / MANIFEST_NAME).exists() else None
        # An artifact that was edited after export belongs to the user.
        self.intact_artifacts = [
            artifact
            for artifact in (self.previous.artifacts if self.previous else [])
            if _is_intact(bundle / artifact.file, artifact.sha256)
        ]
        self.support_directories: dict[str, str] = {}
        self.kept_artifacts: list[Artifact] = []
        self.managed_files: set[str] = set()
        if self.previous:
            edited_files = {x.file for x in self.previous.artifacts if x not in self.intact_artifacts}
            directories = self.previous.support_directories.items()
            edited_files |= {name for name, sha256 in directories if not _is_intact(bundle / name, sha256)}
            self.managed_files = {REPORT_NAME, *_list_files(self.previous)} - edited_files

    def require_replaceable(self, file_names: Iterable[str]) -> None:
        """Raise TumambaError if writing one of `file_names` would replace a file of the user's."""
        for name in (*file_names, REPORT_NAME):
            if name not in self.managed_files and (self.bundle / name).exists():
                raise TumambaError(
                    f"Refusing to overwrite {self.bundle / name}: it is not in the manifest, or its SHA-256 "
                    f"differs. Move it, or pass another {format_parameter('out')}."
                )

    def plan_update(
        self, info: ModelInfo, digest: str, run_reference: ModelFunction, overwrite: bool
    ) -> str | None:
        """Decide whether the bundle's artifacts stay beside the new ones.

        Args:
            info: The new model's interface.
            digest: Its `Manifest.source_sha256`.
            run_reference: The new model in PyTorch.
            overwrite: Whether another model's artifacts may be removed.

        Returns:
            A description of what `commit` will remove, or None if the bundle holds no other model.
        """
        if not self.previous or not self.intact_artifacts:
            return None
        difference = self._describe_difference(self.previous, info, digest, run_reference)
        if difference is None:
            self.kept_artifacts = self.intact_artifacts
            return None
        removed = ", ".join(artifact.file for artifact in self.intact_artifacts)
        if row_count := len(read_bundle_results(self.bundle).rows):
            removed += f", and their device results ({row_count}) from the report"
        if not overwrite:
            raise TumambaError(
                f"{self.bundle} holds a model with {difference}. Pass another {format_parameter('out')}, or "
                f"{format_parameter('overwrite', True)} to remove {removed}."
            )
        return removed

    def _describe_difference(
        self, previous: Manifest, info: ModelInfo, digest: str, run_reference: ModelFunction
    ) -> str | None:
        if (previous.inputs, previous.normalization) != (info.inputs, info.normalization):
            return "other input shapes or normalization"
        # Files of plain tensors do not depend on the pixel range, so it may be stated in one export only.
        is_optional = info.task == "tensors" and None in (previous.preprocessing, info.preprocessing)
        if (previous.task, previous.labels, previous.tongue) != (info.task, info.labels, info.tongue) or (
            previous.preprocessing != info.preprocessing and not is_optional
        ):
            return "another task, labels or preprocessing"
        if previous.source_sha256 == digest:
            return None
        # Version 0.1.0 captured other graphs, so its check tensors identify the model instead of its digest.
        if not previous.check.scales and (previous.name, previous.outputs) == (info.name, info.outputs):
            inputs, outputs = read_check(self.bundle, previous)
            error = compute_output_error(run_reference(*inputs), outputs)
            if error <= SAME_MODEL_TOLERANCE and any(len(np.unique(x)) > x.size // 2 for x in outputs):
                return None
        return "other weights or another graph"

    def read_kept_check(self) -> DeviceCheck | None:
        """Return PyTorch's check tensors for the artifacts that stay in the bundle, if there are any."""
        if self.previous and self.kept_artifacts:
            check = self.previous.check
            if all((self.bundle / name).exists() for name in check.inputs + check.outputs + check.scales):
                artifact = replace(self.kept_artifacts[0], check_outputs=[])
                return read_device_check(self.bundle, self.previous, artifact)
        return None

    def add_support_directory(self, name: str, source: Path) -> bool:
        """Stage a copy of `source` as `name`. Returns False if that would replace the user's files."""
        if name not in self.managed_files and (self.bundle / name).exists():
            return False
        if name not in self.support_directories:
            shutil.copytree(source, self.directory / name, copy_function=shutil.copyfile)
            self.support_directories[name] = compute_fingerprint(self.directory / name)[1]
        return True

    def commit(self, manifest: Manifest) -> Manifest:
        """Move the staged files into the bundle.

        Args:
            manifest: The manifest of the staged files.

        Returns:
            The bundle's new manifest, which also lists the artifacts that stay.
        """
        manifest.support_directories = self.support_directories
        staged_files = _list_files(manifest)
        self.require_replaceable(staged_files)
        kept = [artifact for artifact in self.kept_artifacts if artifact.file not in staged_files]
        kept_directories = {}
        if self.previous and self.kept_artifacts:
            directories = self.previous.support_directories.items()
            kept_directories = {
                k: v for k, v in directories if k in self.managed_files and k not in staged_files
            }
            manifest.support_directories = kept_directories | self.support_directories
            manifest.preprocessing = manifest.preprocessing or self.previous.preprocessing
            manifest.miou = self.previous.miou if manifest.miou is None else manifest.miou
            if manifest.miou != self.previous.miou:  # They were scored on other photos.
                kept = [replace(artifact, miou=None) for artifact in kept]
        manifest.artifacts = kept + manifest.artifacts
        (self.directory / MANIFEST_NAME).write_bytes(to_json(manifest, indent=2) + b"\n")

        kept_files = {name for artifact in kept for name in (artifact.file, *artifact.check_outputs)}
        kept_files |= kept_directories.keys()
        stale_files = sorted(x for x in self.managed_files - kept_files if (self.bundle / x).exists())
        (self.directory / BACKUP_NAME).mkdir()
        with open_atomic(self.directory / JOURNAL_NAME) as stream:
            stream.write(json.dumps([stale_files, staged_files]).encode())
        _move_all(_read_pending_moves(self.bundle, self.directory))
        return manifest


def _is_intact(path: Path, sha256: str) -> bool:
    return path.exists() and compute_fingerprint(path)[1] == sha256


def _list_files(manifest: Manifest) -> list[str]:
    """Every file that a manifest refers to, then the manifest itself."""
    check = manifest.check
    artifact_files = [
        name for artifact in manifest.artifacts for name in (artifact.file, *artifact.check_outputs)
    ]
    return [
        *artifact_files,
        *manifest.support_directories,
        *check.inputs,
        *check.outputs,
        *check.scales,
        MANIFEST_NAME,
    ]


def _read_pending_moves(bundle: Path, directory: Path) -> list[tuple[Path, Path]]:
    """The moves of a commit that have not happened yet. The new manifest moves last."""
    if not (directory / JOURNAL_NAME).exists() or not (directory / MANIFEST_NAME).exists():
        return []
    stale_files, staged_files = json.loads((directory / JOURNAL_NAME).read_bytes())
    backup = directory / BACKUP_NAME
    stale_names, staged_names = ([Path(name).name for name in names] for names in (stale_files, staged_files))
    moves = [(bundle / name, backup / name) for name in stale_names if not (backup / name).exists()]
    moves += [(directory / name, bundle / name) for name in staged_names]
    return [(source, destination) for source, destination in moves if source.exists()]


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not source.exists():
                destination.rename(source)
        raise


@contextmanager
def open_staging(bundle: Path) -> Iterator[Staging]:
    """Lock a bundle and create its staging directory, after cleaning up for any export that was killed.

    Args:
        bundle: The bundle directory. If it is new and nothing is committed, it is removed again.

    Yields:
        The staging directory, which is removed on exit.
    """
    with lock_directory(bundle):
        for stale_directory in [path for path in bundle.glob(STAGING_PREFIX + "*") if path.is_dir()]:
            _move_all(_read_pending_moves(bundle, stale_directory))
            shutil.rmtree(stale_directory)
        directory = Path(mkdtemp(prefix=STAGING_PREFIX, dir=bundle))
        try:
            yield Staging(bundle, directory)
        finally:
            (directory / JOURNAL_NAME).unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
