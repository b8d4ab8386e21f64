import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fake_worker_calls
import pytest
from fake_worker_calls import Accumulator, crash

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.utils.isolation import (
    WorkerCrashError,
    WorkerProcess,
    WorkerTimeoutError,
    run_in_worker,
)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_worker_keeps_state_after_error_and_creating_thread_exit():
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(WorkerProcess, partial(Accumulator, 10), name="Adder").result()
    with worker:
        assert worker(1) == 11
        with pytest.raises(TumambaError, match=r"^value is negative$"):
            worker(-1)
        assert worker(2) == 13
    with pytest.raises(WorkerCrashError, match="no longer running"):
        worker(1)


def test_crash_reports_status_and_last_log_line():
    with pytest.raises(WorkerCrashError, match=r"Probe crashed with status 3 \(out of memory\)"):
        run_in_worker(crash, name="Probe")
    with pytest.raises(WorkerCrashError, match="ValueError: invalid literal"):
        run_in_worker(partial(int, "x"), name="Probe")


def test_timeout():
    with pytest.raises(WorkerTimeoutError, match="Probe timed out after 1 s"):
        run_in_worker(partial(time.sleep, 600), name="Probe", timeout_s=1)


def test_working_directory_does_not_shadow_modules(tmp_path, monkeypatch):
    (tmp_path / "queue.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_in_worker(os.getcwd, name="Probe") == os.getcwd()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_worker_exits_after_parent_sigkill(tmp_path):
    pid_file = tmp_path / "pid"
    script = (
        "import functools, sys, fake_worker_calls as calls\n"
        "from tumamba.runtimes.utils.isolation import run_in_worker\n"
        "run_in_worker(functools.partial(calls.hang_with_gil, sys.argv[1]), name='Probe')"
    )
    command = [sys.executable, "-c", script, pid_file]
    with subprocess.Popen(command, cwd=Path(fake_worker_calls.__file__).parent) as parent:
        try:
            wait_until(lambda: pid_file.exists() and pid_file.read_text())
            assert is_running(pid_file.read_text())
        finally:
            parent.kill()
    wait_until(lambda: not is_running(pid_file.read_text()))
