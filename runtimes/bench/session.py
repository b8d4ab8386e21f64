"""Run a benchmark on one device, and decide whether its results pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from msgspec import structs

from ..errors import TumambaError, format_parameter
from .artifacts import BenchmarkArtifact
from .cases import Case, DeviceLostError, Harness, attach_baselines, enable_profiling, plan_cases, run_case
from .results import TORCH_RUNTIME, Results, Row
from .store import group_by_device, recommend_row

Log = Callable[[str], None]
BaselineFinder = Callable[[Sequence[BenchmarkArtifact]], list[BenchmarkArtifact]]


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options of `tumamba bench`, which docs/bench.md describes."""

    device_name: str | None = None
    thread_counts: Sequence[int] = ()
    seconds: float | None = None
    sustained_s: float = 0.0
    profile: bool = False


def run_benchmark(
    harness_context: AbstractContextManager[Harness],
    artifacts: Sequence[BenchmarkArtifact],
    options: BenchmarkOptions,
    log: Log,
    find_baselines: BaselineFinder | None = None,
) -> tuple[Results, list[str]]:
    """Measure artifacts on one device.

    Args:
        harness_context: Connects to the device when it is entered.
        artifacts: The files. Those that the device cannot run are skipped.
        options: The device's name and the method.
        log: Receives progress messages.
        find_baselines: Returns the baseline files for the artifacts that will be timed.

    Returns:
        The results, and the error that ended the run early, if any.
    """
    results = Results()
    try:
        with harness_context as harness:
            harness.device.name = options.device_name or harness.device.name
            results.devices.append(harness.device)
            cases = plan_cases(harness, artifacts, options.thread_counts, options.seconds)
            if not cases:
                raise TumambaError(
                    "This machine can run none of these files. `tumamba doctor` says what to install."
                )
            timed_paths = {case.artifact.path for case in cases}
            if skipped := [artifact.path.name for artifact in artifacts if artifact.path not in timed_paths]:
                log(f"Not timed, since this device does not run them: {', '.join(skipped)}")
            if options.profile:
                cases = enable_profiling(cases)
            if find_baselines:
                cases = attach_baselines(cases, find_baselines([case.artifact for case in cases]))
            if "GPU" in harness.device.details and all(x.runtime != TORCH_RUNTIME for x in artifacts):
                log(f"To time PyTorch with the CUDA kernel too, pass {format_parameter('checkpoint')}.")
            _run_cases(harness, cases, results.rows, options.sustained_s, log)
    except DeviceLostError as error:
        if not results.rows:
            raise
        return results, [str(error)]
    return results, []


def _run_cases(
    harness: Harness, cases: Sequence[Case], rows: list[Row], sustained_s: float, log: Log
) -> None:
    """Append each row to `rows` at once, so that the caller keeps them after a DeviceLostError."""
    for number, case in enumerate(cases, 1):
        log(f"[{number}/{len(cases)}] {case.artifact.path.name} on {case.backend.name}")
        rows.append(run_case(harness, case))
    # The sustained run comes last, because thermal throttling would slow every later row.
    if sustained_s and (best := recommend_row(rows)):
        log(f"Running {best.file} for {sustained_s:g} s")
        index = rows.index(best)
        sustained_row = run_case(
            harness, replace(cases[index], baseline=None, profile=False, sustained_s=sustained_s)
        )
        passed = sustained_row.status == best.status
        rows[index] = structs.replace(best, sustained=sustained_row.sustained) if passed else sustained_row


def list_failures(rows: Sequence[Row], max_ms: float | None) -> list[str]:
    """Return a message for wrong rows, failed rows and each recommended file slower than `max_ms`."""
    failures = []
    for status, description in (("wrong", "gave a wrong output"), ("failed", "did not run")):
        if count := sum(row.status == status for row in rows):
            failures.append(f"{count} of {len(rows)} rows {description}.")
    if max_ms is None:
        return failures
    limit = format_parameter("max_ms", max_ms)
    for device, device_rows in group_by_device(rows).items():
        best = recommend_row(device_rows) or next((row for row in device_rows if not row.is_artifact), None)
        if best is None or best.typical_ms is None:
            failures.append(f"No file on {device} has a latency to compare with {limit}.")
        elif best.typical_ms > max_ms:
            failures.append(f"{best.file} takes {best.typical_ms:.2f} ms on {device}, over {limit}.")
    return failures if rows else [f"There are no rows to compare with {limit}."]
