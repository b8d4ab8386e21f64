"""An exclusive lock on an output directory, across processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import TumambaError
from .files import remove_partial_files

LOCK_NAME = ".tumamba.lock"


class DirectoryLockedError(TumambaError):
    """Another command holds the directory's lock."""


@contextmanager
def lock_directory(path: Path, timeout_s: float = 0) -> Iterator[None]:
    """Create a directory and hold its lock. The lock is not reentrant.

    The operating system releases the lock if the process is killed. On exit the lock file is removed, and so
    is the directory if this call created it and it is still empty.

    Args:
        path: The directory. It contains the file `LOCK_NAME` while it is locked.
        timeout_s: How long to wait for another holder; -1 waits forever.

    Raises:
        DirectoryLockedError: Another command holds the lock.
        TumambaError: `path` is a file or is not writable.
    """
    if path.exists() and not path.is_dir():
        raise TumambaError(f"Output directory {path} is a file. Pass a directory.")
    is_new = not path.exists()
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / LOCK_NAME, timeout=timeout_s))
            remove_partial_files(path)
        except Timeout:
            raise DirectoryLockedError(
                f"Directory {path} is locked by another tumamba command. "
                "Wait for it to finish, or pass another output directory."
            ) from None
        except OSError as error:
            raise TumambaError(f"Cannot write to output directory {path}: {error.strerror}.") from error
        try:
            yield
        finally:
            # Unlinked while held, so that filelock makes a waiting process retry on a new file. Windows
            # refuses this, and there filelock unlinks on release.
            with suppress(OSError):
                (path / LOCK_NAME).unlink()
            stack.close()
            if is_new:
                with suppress(OSError):
                    path.rmdir()
