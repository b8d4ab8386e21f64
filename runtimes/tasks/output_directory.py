"""The directory that `predict` writes, and its record of each file's source and checksum."""

import io
import itertools
import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from isal import isal_zlib
from msgspec import Struct

from ..bundle.manifest import parse_versioned
from ..errors import TumambaError, format_parameter
from ..utils.files import open_atomic
from ..utils.locking import lock_directory

RECORD_NAME = "tumamba-predict.json"
FORMAT_VERSION = 1
SUFFIXES = {"masks": ".png", "overlays": ".jpg", "cutouts": ".png", "restored": ".png"}
"""The subdirectory and file suffix of each kind of image."""

Encoder = Callable[[BinaryIO], None]


class FileRecord(Struct, array_like=True):
    checksum: int
    """The CRC-32 of the file as `predict` wrote it."""
    source_checksum: int
    """The CRC-32 of the photo and the mask that the file was made from."""


class PhotoRecord(Struct):
    checksum: int
    """The CRC-32 of the photo."""
    files: dict[str, FileRecord] = {}


class Record(Struct):
    format_version: int = FORMAT_VERSION
    photos: dict[str, str] = {}
    """For each output stem, the photo's path relative to the output directory."""
    outputs: dict[str, PhotoRecord] = {}
    """By output stem. Absent for a photo that tumamba 0.1 or a killed process wrote."""
    table_checksum: int | None = None
    """The CRC-32 of predictions.csv."""

    def __post_init__(self) -> None:
        if any(os.path.basename(stem) != stem for stem in self.photos):
            raise ValueError("an output stem contains a path separator")


class PhotoOutputs:
    """One photo's output files. A file that the user modified is never replaced or deleted."""

    def __init__(self, directory: Path, record: Record, stem: str, photo: Path) -> None:
        self.paths = {kind: directory / kind / f"{stem}{suffix}" for kind, suffix in SUFFIXES.items()}
        self.kept: list[Path] = []
        """The modified files that were left in place."""
        self._record, self._stem, self._photo = record, stem, photo
        self._previous = record.outputs.get(stem)
        self._files = dict(self._previous.files) if self._previous else {}
        self.photo_checksum = self.source_checksum = compute_file_checksum(photo)

    def is_modified(self, kind: str) -> bool:
        """Return whether the file of `kind` exists and is not known to be as `predict` wrote it."""
        if not self.paths[kind].is_file():
            return False
        if self._previous is None:  # Without checksums, only files derived from the mask are replaceable.
            return kind not in ("overlays", "cutouts")
        return kind not in self._files or self._files[kind].checksum != compute_file_checksum(
            self.paths[kind]
        )

    def has_photo_changed(self, kind: str) -> bool:
        """Return whether the photo differs from the one that the existing file of `kind` was made for."""
        if self._previous is None:
            return self._photo.stat().st_mtime > self.paths[kind].stat().st_mtime
        return self._previous.checksum != self.photo_checksum

    def write_file(self, kind: str, encode: Encoder) -> None:
        """Write the file of `kind` with `encode`, unless the user modified it."""
        path = self.paths[kind]
        if self.is_modified(kind):
            encode(buffer := io.BytesIO())
            if buffer.getvalue() != path.read_bytes():
                self.kept.append(path)
                return
        else:
            with open_atomic(path) as stream:
                encode(stream)
        self.record_file(kind)

    def record_file(self, kind: str) -> None:
        """Record that the file of `kind` holds the current result."""
        self._files[kind] = FileRecord(compute_file_checksum(self.paths[kind]), self.source_checksum)

    def remove_if_stale(self, kind: str) -> None:
        """Delete the file of `kind` if it is unmodified and was made from another photo or mask."""
        if kind in self._files and self._files[kind].source_checksum == self.source_checksum:
            return
        if self.is_modified(kind):
            self.kept.append(self.paths[kind])
        else:
            self.paths[kind].unlink(missing_ok=True)
            self._files.pop(kind, None)

    def commit_record(self) -> None:
        """Store the checksums in the directory's record."""
        self._record.outputs[self._stem] = PhotoRecord(self.photo_checksum, self._files)


@contextmanager
def open_output_directory(directory: Path) -> Iterator[Record]:
    """Lock an output directory, and save changes to its record on exit, even after an interruption.

    Args:
        directory: The directory, which is created if needed.

    Yields:
        The record.
    """
    with lock_directory(directory):
        path, record = directory / RECORD_NAME, Record()
        if path.is_file():
            record = parse_versioned(Record, path.read_bytes(), path, FORMAT_VERSION)
            for kind in ("", *SUFFIXES):  # left by a killed process
                for partial in (directory / kind).glob(".*.partial"):
                    partial.unlink()
        try:
            yield record
        finally:
            if record.outputs or record.table_checksum is not None:
                save_record(directory, record)


def save_record(directory: Path, record: Record) -> None:
    """Write `record` to `directory`."""
    fields = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, indent=1)
    with translate_write_errors(directory), open_atomic(directory / RECORD_NAME) as stream:
        stream.write(fields.encode(errors="backslashreplace"))  # An undecodable name becomes a JSON escape.


def reserve_stems(
    directory: Path, record: Record, photos: Sequence[Path], kinds: Collection[str]
) -> list[str]:
    """Choose a file stem for each photo's outputs, and save the record.

    Args:
        directory: The locked output directory.
        record: Its record.
        photos: The photos of this run.
        kinds: The subdirectories that this run may modify.

    Returns:
        For each photo, its stem from an earlier run, or else one that no file has.
    """
    resolved, hint = directory.resolve(), f"Pass another {format_parameter('out')}."
    subdirectories = {os.path.realpath(resolved / kind) for kind in kinds}
    for photo in photos:
        if os.path.dirname(os.path.realpath(photo)) in subdirectories:
            raise TumambaError(f"{photo} is in a directory that predict would write to. {hint}")
    existing = [file for kind in kinds for file in (resolved / kind).glob("[!.]*")]
    if existing and not record.photos:
        raise TumambaError(f"{existing[0].parent} has files that predict did not write. {hint}")

    stems = {source: stem for stem, source in record.photos.items()}
    taken = {_fold_stem(stem) for stem in (*record.photos, *(file.stem for file in existing))}
    sources = {photo: _get_relative_path(photo, resolved) for photo in photos}
    # Original stems are assigned first, so that no generated stem takes one.
    for photo, source in sources.items():
        if source not in stems and _fold_stem(photo.stem) not in taken:
            stems[source] = photo.stem
            taken.add(_fold_stem(photo.stem))
    counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
    for photo, source in sources.items():
        if source not in stems:
            stem = base = "_".join(filter(None, (photo.stem, photo.parent.resolve().name, photo.suffix[1:])))
            while _fold_stem(stem) in taken:
                stem = f"{base}_{next(counters[base])}"
            stems[source] = stem
            taken.add(_fold_stem(stem))
    record.photos = {stem: source for source, stem in stems.items()}
    save_record(directory, record)
    return [stems[sources[photo]] for photo in photos]


def is_output_subdirectory(directory: Path) -> bool:
    """Return whether `directory` contains images that `predict` wrote."""
    directory = directory.resolve()
    return directory.name in SUFFIXES and (directory.parent / RECORD_NAME).is_file()


def compute_file_checksum(path: Path) -> int:
    """Return a file's CRC-32."""
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = isal_zlib.crc32(block, checksum)
    return checksum


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Translate an OSError in the block to a TumambaError that names the output `directory`."""
    try:
        yield
    except OSError as error:
        raise TumambaError(
            f"Cannot write to output directory {directory}: {error.strerror}. "
            f"Pass another {format_parameter('out')}."
        ) from error


def _fold_stem(stem: str) -> str:
    """Stems that name one file on macOS or Windows fold to one string."""
    return unicodedata.normalize("NFC", stem).casefold()


def _get_relative_path(photo: Path, directory: Path) -> str:
    path = os.path.join(os.path.realpath(photo.parent), photo.name)
    with suppress(ValueError):  # on another Windows drive
        path = os.path.relpath(path, directory)
    return path.replace(os.sep, "/")
