"""Measure one case in the current process. LocalHarness calls this in a worker process."""

import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from ..bundle.manifest import TongueSpec
from ..errors import TumambaError
from ..runner import Runner
from ..utils.timing import sample_latencies, summarize_latencies, time_alternately, time_calls
from .artifacts import BenchmarkArtifact
from .cases import SUSTAINED_WINDOW_COUNT, Case, compare_with_baseline
from .results import Window

FRAME_WIDTH, FRAME_HEIGHT = 1920, 1080
PROCESSING_SECONDS = 0.04
PROFILE_RUN_COUNT_RANGE = (3, 30)


def measure_case(case: Case) -> dict[str, Any]:
    """Load, check and time the case's artifact. Returns the measured fields of its row."""
    artifact, runner_class = case.artifact, case.artifact.runner_class
    # Importing the runtime and probing for accelerators do not count as load time.
    runner_class.import_runtime()
    if not case.backend.is_cpu:
        runner_class.detect_backends()
    runner, load_ms = _time_call(partial(runner_class, artifact.path, case.threads, case.backend.name))
    inputs = artifact.create_inputs(runner.info)
    infer = partial(runner, *inputs)
    outputs, first_ms = _time_call(infer)
    check_fields = artifact.check_outputs(outputs)
    infer()  # ONNX Runtime allocates its planned memory on the second call.
    fields = {
        "model": runner.info.name,
        "runtime_version": runner.runtime,
        "load_ms": load_ms,
        "first_ms": first_ms,
        "peak_memory_mb": _read_peak_memory_mb(),
    } | _describe_execution(runner, inputs)

    # A model that takes seconds gets few runs, to bound the total time.
    min_runs = int(np.clip(2e3 * case.seconds / first_ms, 3, 10))
    if case.baseline is None:
        fields |= summarize_latencies(time_calls(infer, case.seconds, min_runs))
    else:
        fields = _time_with_baseline(case, case.baseline, infer, fields, min_runs)
    if case.sustained_s:
        fields["sustained"] = _measure_sustained(infer, case.sustained_s)
    outputs = infer()
    if check_fields["status"] != "wrong":  # A backend that keeps state between calls is right only once.
        check_fields = artifact.check_outputs(outputs)
    if runner.info.tongue:
        fields |= _time_processing(runner.info.tongue, case.threads)
    if case.profile and artifact.profiler:
        fields |= _profile_modules(case, resolve_name(artifact.profiler), inputs, fields)
    return fields | check_fields


def _profile_modules(
    case: Case, profiler: Callable[..., dict[str, float]], inputs: list[np.ndarray], fields: dict[str, Any]
) -> dict[str, Any]:
    run_count = int(np.clip(1e3 * case.seconds / fields["p50_ms"], *PROFILE_RUN_COUNT_RANGE))
    try:
        times_ms = profiler(case.artifact.path, case.backend.name, case.threads, inputs, run_count)
        reason = "the file has no module names. Export it again."
    except TumambaError as error:
        times_ms, reason = {}, str(error)
    if not times_ms:
        return {"details": fields.get("details", {}) | {"no profile": reason}}
    return {"profile": {module: round(ms, 4) for module, ms in times_ms.items()}}


def _time_call(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), round((time.perf_counter() - start) * 1e3, 4)


def _describe_execution(runner: Runner, inputs: list[np.ndarray]) -> dict[str, Any]:
    return {"backend_used": runner.backend} | runner.collect_diagnostics(inputs)


def _time_with_baseline(
    case: Case,
    baseline: BenchmarkArtifact,
    infer: Callable[[], object],
    fields: dict[str, Any],
    min_runs: int,
) -> dict[str, Any]:
    try:
        runner = baseline.runner_class(baseline.path, case.threads, case.backend.name)
    except TumambaError as error:
        fields = fields | summarize_latencies(time_calls(infer, case.seconds, min_runs))
        return compare_with_baseline(baseline, fields, {"status": "failed", "message": str(error)})
    inputs = baseline.create_inputs(runner.info)
    baseline_fields = baseline.check_outputs(runner(*inputs)) | _describe_execution(runner, inputs)
    times, baseline_times = time_alternately([infer, partial(runner, *inputs)], case.seconds, min_runs)
    return compare_with_baseline(
        baseline, fields | summarize_latencies(times), baseline_fields | summarize_latencies(baseline_times)
    )


def _measure_sustained(infer: Callable[[], object], seconds: float) -> list[Window]:
    windows, start = [], time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        times = sample_latencies(infer, seconds / SUSTAINED_WINDOW_COUNT)
        windows.append(Window(start_s=round(elapsed, 2), p50_ms=float(np.median(times))))
    return windows


def _time_processing(spec: TongueSpec, threads: int | None) -> dict[str, float]:
    """Time preprocessing of a decoded camera frame, and postprocessing to a mask of the frame's size."""
    import cv2

    from ..images.preprocessing import resize_to_input
    from ..images.upsampling import upsample_to_mask

    cv2.setNumThreads(threads or 1)
    frame = np.full((FRAME_HEIGHT, FRAME_WIDTH, 3), 128, np.uint8)
    # Synthetic logits: the check input has no tongue, and an empty mask returns early.
    rows, columns = np.ogrid[-1 : 1 : spec.output_size * 1j, -1 : 1 : spec.output_size * 1j]
    logits = (spec.threshold + 0.4 - np.hypot(rows, columns)).astype(np.float32)

    def preprocess() -> object:
        square = resize_to_input(frame, spec.input_size, spec.fit, spec.pad_value)
        return square.transpose(2, 0, 1).astype(np.float32, order="C")

    def postprocess() -> object:
        return upsample_to_mask(
            logits, FRAME_WIDTH, FRAME_HEIGHT, spec.input_size, spec.fit, spec.threshold, spec.min_area
        )

    samples = time_alternately([preprocess, postprocess], PROCESSING_SECONDS, 5)
    pre_ms, post_ms = (summarize_latencies(times)["p50_ms"] for times in samples)
    return {"pre_ms": pre_ms, "post_ms": post_ms}


def _read_peak_memory_mb() -> float | None:
    if sys.platform == "linux":
        # getrusage would include the parent's peak, which Linux preserves across exec.
        match = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
        return round(int(match[1]) / 2**10, 1) if match else None
    if sys.platform == "darwin":
        import resource

        return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1)
    return None
