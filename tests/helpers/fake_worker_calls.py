"""Functions that tests run in worker processes."""

import ctypes
import os
from pathlib import Path

from tumamba.runtimes.errors import TumambaError


class Accumulator:
    def __init__(self, total):
        self.total = total

    def __call__(self, value):
        print("log line on stdout")
        if value < 0:
            raise TumambaError("value is negative")
        self.total += value
        return self.total


def crash():
    os.write(2, b"first line\nout of memory\n")
    os._exit(3)


def hang_with_gil(pid_file):
    Path(pid_file).write_text(str(os.getpid()))
    ctypes.PyDLL(None).sleep(600)
