"""Atomic file writes, and the cache directory."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds.

    Args:
        path: The destination. Missing parents are created, and a link is replaced, not followed.

    Yields:
        The binary stream to write to.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as stream:
            yield stream
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed `open_atomic` left in `directory`, whose lock must be held."""
    for path in directory.glob(f".{'[0-9a-f]' * 32}.partial"):
        path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return the directory for cached engines, baselines and packages. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tumamba")
