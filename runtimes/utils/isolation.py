"""Run calls in a worker process, so that a native crash or hang cannot take the caller with it.

Requests and replies are pickles on the worker's stdin and stdout. The worker exits when its parent does.
`multiprocessing` is not used, because its spawn method runs the user's `__main__` again.
"""

import ctypes
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

from ..errors import TumambaError

Result = TypeVar("Result")

PR_SET_PDEATHSIG = 1
# The parent's extra paths go last and the working directory is dropped, so user files shadow no module.
BOOTSTRAP = (
    f"import sys; sys.path[:] = filter(None, sys.path + sys.argv[1:]); import {__name__} as m; m.serve()"
)


class WorkerCrashError(TumambaError):
    """The worker process died, or raised an exception other than TumambaError."""


class WorkerTimeoutError(TumambaError):
    """The worker process did not reply in time, and was killed."""


class WorkerProcess:
    """A callable object that lives in a worker process. Calling this proxy calls that object.

    The worker is killed by `close`, on leaving a `with` block, on garbage collection, and when the parent
    dies. A TumambaError in the worker is raised again here, with the same message.

    Args:
        factory: Creates the object in the worker. It is pickled by name, so use `functools.partial` for
            arguments; the worker imports only its module.
        name: The subject of error messages, such as "LiteRT's GPU accelerator".
        timeout_s: The limit for `factory` and for each call. None waits forever.
    """

    def __init__(self, factory: Callable[[], Any], *, name: str, timeout_s: float | None = None) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._log = TemporaryFile()  # noqa: SIM115
        # One thread does all I/O, since Windows pipes have no timeout. It also starts the process, because
        # Linux sends the parent-death signal when the starting thread exits.
        self._executor = ThreadPoolExecutor(1)
        command = [sys.executable, "-c", BOOTSTRAP, *map(os.path.abspath, sys.path)]
        self._process = self._executor.submit(
            subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        ).result()
        self.close = weakref.finalize(self, _stop_worker, self._process, self._executor, self._log)
        self._request(factory)

    def __call__(self, *arguments: Any) -> Any:
        return self._request(arguments)

    def __enter__(self) -> "WorkerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, request: object) -> Any:
        if not self.close.alive:
            raise WorkerCrashError(f"{self._name} is no longer running.")
        try:
            future = self._executor.submit(_exchange_messages, self._process, pickle.dumps(request))
            if not wait([future], self._timeout_s).done:
                raise WorkerTimeoutError(f"{self._name} timed out after {self._timeout_s:.0f} s.")
            if (reply := future.result()) is None:
                raise WorkerCrashError(self._describe_crash())
        except BaseException:
            self.close()
            raise
        status, value = pickle.loads(reply)
        if status == "error":
            raise TumambaError(value)
        if status == "exception":
            raise WorkerCrashError(f"{self._name} crashed with {value}")
        return value

    def _describe_crash(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines() or ["no message"]
        return f"{self._name} crashed with status {status} ({lines[-1]})."


def run_in_worker(function: Callable[[], Result], *, name: str, timeout_s: float | None = None) -> Result:
    """Call a function once, in a new worker process.

    Args:
        function: A picklable callable, such as a `functools.partial` of a module-level function.
        name: The subject of error messages.
        timeout_s: The limit for the call. None waits forever.

    Returns:
        The function's result, which must be picklable.

    Raises:
        TumambaError: The function raised one. The subclasses WorkerCrashError and WorkerTimeoutError report
            a crash and a timeout.
    """
    with WorkerProcess(_create_invoker, name=name, timeout_s=timeout_s) as worker:
        return worker(function)


def _create_invoker() -> Callable[[Callable[[], Any]], Any]:
    return lambda function: function()


def _exchange_messages(process: subprocess.Popen[Any], request: bytes) -> bytes | None:
    assert process.stdin and process.stdout
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (OSError, EOFError, ValueError, pickle.UnpicklingError):
        return None


def _stop_worker(process: subprocess.Popen[Any], executor: ThreadPoolExecutor, log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    executor.shutdown(wait=False)
    for stream in filter(None, (process.stdin, process.stdout, log)):
        with suppress(OSError):
            stream.close()


def serve() -> None:
    """The worker's main loop. The first request is the factory, and later ones are argument tuples."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    if sys.platform == "linux":
        # Unlike end of file on stdin, this also stops native code that holds the GIL.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Runtimes log to stdout, so the protocol moves to private descriptors.
    request_stream, reply_stream = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(request_stream, requests), daemon=True).start()
    target = None
    while True:
        try:
            request = pickle.loads(requests.get())
            if target is None:
                target, reply = request(), pickle.dumps(("ok", None))
            else:
                reply = pickle.dumps(("ok", target(*request)))
        except TumambaError as error:
            reply = pickle.dumps(("error", str(error)))
        except Exception as error:
            reply = pickle.dumps(("exception", f"{type(error).__name__}: {error}".partition("\n")[0]))
        pickle.dump(reply, reply_stream)
        reply_stream.flush()


def _read_requests(stream: IO[bytes], requests: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(1)  # End of file: the parent is gone.
