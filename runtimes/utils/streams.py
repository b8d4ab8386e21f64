"""Redirect the logs of converters and runtimes, including those of native code."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TextIO


@contextmanager
def redirect_output(file: IO[bytes]) -> Iterator[TextIO]:
    """Redirect file descriptors 1 and 2.

    Args:
        file: Receives both streams.

    Yields:
        The original stderr, for progress messages.
    """
    streams = set(filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)))

    def duplicate_descriptors(*targets: IO) -> None:
        for stream in streams:
            stream.flush()
        for descriptor, target in enumerate(targets, 1):
            os.dup2(target.fileno(), descriptor)

    with (
        open(os.dup(1), "w") as original_stdout,
        open(os.dup(2), "w", errors="backslashreplace") as original_stderr,
        ExitStack() as stack,
    ):
        try:
            duplicate_descriptors(file, file)
            for stream in filter(_is_standard_stream, streams):
                # A Windows console's raw stream fails once its descriptor is a file. Logging handlers keep
                # references to the text stream, so its buffer is swapped in place.
                buffer = stack.enter_context(open(stream.fileno(), "wb", closefd=False))
                stack.callback(_replace_buffer, stream, stream.buffer)
                _replace_buffer(stream, buffer)
            yield original_stderr
        finally:
            duplicate_descriptors(original_stdout, original_stderr)


@contextmanager
def suppress_output() -> Iterator[TextIO]:
    """Discard stdout and stderr. Yields the original stderr."""
    with open(os.devnull, "wb") as null_device, redirect_output(null_device) as original_stderr:
        yield original_stderr


def _is_standard_stream(stream: TextIO) -> bool:
    with suppress(OSError):
        return type(stream) is io.TextIOWrapper and stream.fileno() in (1, 2)
    return False


def _replace_buffer(stream: Any, buffer: Any) -> None:
    stream.flush()
    stream.__init__(buffer, stream.encoding, stream.errors, None, stream.line_buffering, stream.write_through)
