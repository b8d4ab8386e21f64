"""Latency measurement."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

WARMUP_FRACTION = 0.2
SLICE_SECONDS = 0.05


def time_once(call: Callable[[], object]) -> float:
    """Return the wall time of one call, in ms."""
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def time_alternately(
    calls: Sequence[Callable[[], object]], seconds: float = 1.0, min_runs: int = 10
) -> list[np.ndarray]:
    """Time callables in interleaved slices, so that changes in load or clock speed affect them equally.

    Args:
        calls: The callables. Each is warmed up first.
        seconds: The approximate timing duration of each.
        min_runs: The minimum number of timed calls of each.

    Returns:
        Each callable's latencies in ms.
    """
    for call in calls:
        sample_latencies(call, seconds * WARMUP_FRACTION, max(1, min_runs // 3))
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds * len(calls)
    while time.perf_counter() < deadline or min(map(len, times)) < min_runs:
        for call, samples in zip(calls, times, strict=True):
            samples += sample_latencies(call, min(seconds, SLICE_SECONDS))
    return [np.array(samples) for samples in times]


def time_calls(call: Callable[[], object], seconds: float = 1.0, min_runs: int = 10) -> np.ndarray:
    """Return one callable's latencies in ms. The parameters are those of `time_alternately`."""
    return time_alternately([call], seconds, min_runs)[0]


def sample_latencies(call: Callable[[], object], seconds: float, min_runs: int = 1) -> list[float]:
    """Return latencies in ms over `seconds` and at least `min_runs` calls, without a warm-up."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < min_runs or time.perf_counter() < deadline:
        times.append(time_once(call))
    return times


def summarize_latencies(times: np.ndarray) -> dict[str, Any]:
    """Return the latency fields of a benchmark row, from `times` in ms."""
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
    statistics = {name: np.percentile(times, percentile) for name, percentile in percentiles.items()}
    statistics |= {"mean": times.mean(), "std": times.std()}
    return {"runs": len(times)} | {f"{name}_ms": round(float(ms), 4) for name, ms in statistics.items()}
