import subprocess
import sys

import pytest

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.utils.locking import DirectoryLockedError, lock_directory

HOLDER = """
import pathlib, sys
from tumamba.runtimes.utils.locking import lock_directory
with lock_directory(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_lock_excludes_other_process_until_sigkill(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for _ in range(2):  # A failed attempt must not remove the holder's lock file.
            with pytest.raises(DirectoryLockedError, match="another tumamba"), lock_directory(tmp_path):
                pass
        holder.kill()
    (tmp_path / f".{'a' * 32}.partial").touch()
    with lock_directory(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_new_directory_is_removed_only_if_empty(tmp_path):
    with lock_directory(tmp_path / "empty"), lock_directory(tmp_path / "used"):
        assert (tmp_path / "empty").is_dir()
        (tmp_path / "used" / "result").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["result", "used"]


@pytest.mark.parametrize(("name", "message"), [("file", "is a file"), ("file/child", "Cannot write")])
def test_invalid_directory(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(TumambaError, match=message), lock_directory(tmp_path / name):
        pass
