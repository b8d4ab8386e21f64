"""Benchmark cases, and the interface of the harnesses that measure them on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgspec

from ..errors import TumambaError, format_parameter
from ..runner import Backend
from .artifacts import BenchmarkArtifact
from .results import Baseline, Device, Row

TOTAL_SECONDS = 12.0
MIN_ROW_SECONDS, MAX_ROW_SECONDS = 0.5, 2.0
MAX_DEFAULT_THREADS = 4
SUSTAINED_WINDOW_COUNT = 10


@dataclass(frozen=True)
class Case:
    """One artifact on one backend at one thread count. Measuring it gives one row."""

    artifact: BenchmarkArtifact
    backend: Backend
    threads: int | None = None
    baseline: BenchmarkArtifact | None = None
    seconds: float = 1.0
    sustained_s: float = 0.0
    profile: bool = False


class Harness(Protocol):
    """Measures cases on one device."""

    device: Device

    def list_backends(self, artifact: BenchmarkArtifact) -> list[Backend]:
        """Return the device's backends for `artifact`; empty if it cannot run the format."""
        ...

    def measure_case(self, case: Case) -> dict[str, Any]:
        """Return the measured fields of the case's row. A TumambaError fails only that row."""
        ...


class DeviceLostError(TumambaError):
    """The device disconnected, which ends the whole run."""


class CaseTimeoutError(TumambaError):
    """A case exceeded its time limit."""

    def __init__(self, limit_s: float) -> None:
        super().__init__(
            f"The run timed out after {limit_s:.0f} s. For a slow model, raise {format_parameter('timeout')}."
        )


def plan_cases(
    harness: Harness,
    artifacts: Sequence[BenchmarkArtifact],
    thread_counts: Sequence[int] = (),
    seconds: float | None = None,
) -> list[Case]:
    """List the cases to measure.

    Args:
        harness: The device.
        artifacts: The files.
        thread_counts: Applies to backends that support threads. The default is 1 and the core count.
        seconds: The timing duration of each case. By default the cases share TOTAL_SECONDS.

    Returns:
        A case for each artifact, backend and thread count.
    """
    thread_counts = thread_counts or sorted({1, min(MAX_DEFAULT_THREADS, harness.device.cores or 1)})
    cases = [
        Case(artifact, backend, threads)
        for artifact in artifacts
        for backend in harness.list_backends(artifact)
        # Such a backend cannot meet an fp32 file's tolerance.
        if not (backend.computes_fp16 and artifact.precision == "fp32")
        for threads in (thread_counts if backend.supports_threads else [None])
    ]
    seconds = seconds or min(max(TOTAL_SECONDS / max(len(cases), 1), MIN_ROW_SECONDS), MAX_ROW_SECONDS)
    return [replace(case, seconds=seconds) for case in cases]


def attach_baselines(cases: Sequence[Case], baselines: Sequence[BenchmarkArtifact]) -> list[Case]:
    """Give each case the baseline file of the same format and precision, if there is one."""
    by_format = {(baseline.runtime, baseline.precision or "fp32"): baseline for baseline in baselines}
    return [
        replace(case, baseline=by_format.get((case.artifact.runtime, case.artifact.precision or "fp32")))
        for case in cases
    ]


def enable_profiling(cases: Sequence[Case]) -> list[Case]:
    """Mark the first CPU case of each artifact that has a profiler. Raises TumambaError if there is none."""
    eligible = [(index, x) for index, x in enumerate(cases) if x.artifact.profiler and x.backend.is_cpu]
    if not eligible:
        raise TumambaError(f"{format_parameter('profile')} needs a file for ONNX Runtime or LiteRT.")
    first_indices = {case.artifact.path: index for index, case in reversed(eligible)}.values()
    return [replace(case, profile=index in first_indices) for index, case in enumerate(cases)]


def compare_with_baseline(
    baseline: BenchmarkArtifact, fields: dict[str, Any], baseline_fields: dict[str, Any]
) -> dict[str, Any]:
    """Add the baseline's latency and ratio to a row, or the reason why they are not comparable.

    Args:
        baseline: The baseline file.
        fields: The row's measured fields.
        baseline_fields: The baseline's measured fields. Its status is "failed" if it did not run.

    Returns:
        The extended fields.
    """
    if baseline_fields["status"] == "failed":
        reason = f"did not run: {baseline_fields['message']}".replace(str(baseline.path), baseline.path.name)
    elif baseline_fields["status"] == "wrong":
        reason = "gave a wrong output"
    elif fields.get("fell_back", False) != baseline_fields.get("fell_back", False):
        reason = f"ran on {baseline_fields['backend_used']}"
    else:
        baseline_ms, shape = baseline_fields["p50_ms"], baseline.info.inputs[0].shape if baseline.info else ()
        ratio = baseline_ms / fields["p50_ms"]
        result = Baseline(model=baseline.model, input_shape=shape, p50_ms=baseline_ms, ratio=ratio)
        return fields | {"baseline": result}
    note = {"baseline": f"no ratio, because {baseline.model} {reason}"}
    return fields | {"details": fields.get("details", {}) | note}


def run_case(harness: Harness, case: Case) -> Row:
    """Measure one case. An error gives a failed row; only DeviceLostError propagates."""
    artifact = case.artifact
    try:
        artifact.verify_digest()
        measured = harness.measure_case(case)
    except DeviceLostError:
        raise
    except TumambaError as error:
        # Results are shared with the bundle, so they contain no local path.
        measured = {"status": "failed", "message": str(error).replace(str(artifact.path), artifact.path.name)}
    identity = {
        "device": harness.device.name,
        "model": artifact.model,
        "file": artifact.path.name,
        "sha256": artifact.sha256,
        "precision": artifact.precision,
        "runtime": artifact.runtime,
        "backend": case.backend.name,
        "threads": case.threads,
    }
    return msgspec.convert(identity | measured, Row, strict=False)
