"""Select the harness for `tumamba bench --device`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ...runtimes.bench.android import open_android_harness
from ...runtimes.bench.artifacts import BenchmarkArtifact
from ...runtimes.bench.cases import Harness
from ...runtimes.bench.local import LocalHarness
from ...runtimes.errors import TumambaError
from .output import print_note


def open_harness(
    device: str,
    artifacts: Sequence[BenchmarkArtifact],
    timeout_s: float | None,
    benchmark_tool: Path | None,
    port: int,
    lan: bool,
) -> AbstractContextManager[Harness]:
    """Return the context manager of the harness that `device` names. The other parameters are the flags."""
    if device == "browser":
        from ...runtimes.web.harness import open_browser_harness

        return open_browser_harness(artifacts, print_note, port, lan, timeout_s)
    if lan or port:
        raise TumambaError("--lan and --port apply only to --device browser.")
    if device == "local":
        return nullcontext(LocalHarness(timeout_s))
    kind, _, serial = device.partition(":")
    if kind == "adb":
        return open_android_harness(artifacts, serial or None, benchmark_tool, timeout_s)
    raise TumambaError(f"Unknown --device {device}. Pass local, browser, adb or adb:SERIAL.")
