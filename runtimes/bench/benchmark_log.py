"""Parse the log of LiteRT's benchmark_model, in its Interpreter and CompiledModel builds."""

import re
from typing import Any

from ..errors import TumambaError
from .adb import get_last_line

NUMBER = r"\d[\d.]*(?:e[+-]?\d+)?"
STATISTICS = {"median": "p50", "p95": "p95", "min": "min", "max": "max", "avg": "mean", "std": "std"}
# Up to this count, the tool's percentile method makes p99 the maximum.
MAX_RUNS = 100


def parse_timings(log: str) -> dict[str, Any]:
    """Return a row's latency and memory fields. The tool prints no p90."""
    # The first such line is the warm-up. After a failed run the tool still prints both lines.
    lines = re.findall(r"\bcount=[1-9].*", log)
    if len(lines) < 2 or "Benchmarking failed" in log:
        errors = re.findall(r"^(?:ERROR|FATAL): (?!Benchmarking failed)(.+)", log, re.MULTILINE)
        cause = "; ".join(errors[:1] + errors[1:][-1:]) or get_last_line(log)
        raise TumambaError(f"The benchmark tool failed on the phone ({cause}).")
    warmup, steady = map(_parse_statistics, lines[:2])
    if "median" not in steady:
        raise TumambaError("The benchmark tool is too old to print a median. Use a current build.")
    fields: dict[str, Any] = {"runs": int(steady["count"]), "first_ms": warmup["first"] / 1e3}
    fields |= {f"{name}_ms": steady[key] / 1e3 for key, name in STATISTICS.items() if key in steady}
    if fields["runs"] <= MAX_RUNS:
        fields["p99_ms"] = fields["max_ms"]
    fields["load_ms"] = _parse_number(log, "Initialized session in ")
    fields["peak_memory_mb"] = _parse_number(log, "overall=") or _parse_number(log, "Overall footprint: +")
    return fields


def parse_gpu_usage(log: str) -> dict[str, Any]:
    """Return a row's backend fields, from the log of a run that requested the GPU."""
    nodes = re.search(r"Replacing (\d+) out of (\d+) node\(s\) with delegate \((?:\w*Gpu|LITERT_)", log)
    if nodes and int(nodes[1]):
        share = int(nodes[1]) / int(nodes[2])
        return {"backend_used": "gpu" if share == 1 else "gpu + cpu", "accelerated_share": share}
    if re.search("Explicitly applied GPU delegate.* partially", log):
        return {"backend_used": "gpu + cpu"}
    if re.search("Explicitly applied GPU delegate", log):
        return {"backend_used": "gpu"}
    if "BENCHMARK RESULTS" in log:  # The CompiledModel build may not log its accelerator.
        return {"backend_used": "gpu (unconfirmed)"}
    return {"backend_used": "cpu"}


def _parse_statistics(line: str) -> dict[str, float]:
    parsed = {key: float(value) for key, value in re.findall(rf"(\w+)=({NUMBER})", line)}
    if "avg" not in parsed:  # A single run, or identical runs, print only `curr`.
        parsed = (
            dict.fromkeys(("first", "min", "max", "avg", "median"), parsed["curr"]) | {"std": 0.0} | parsed
        )
    return parsed


def _parse_number(log: str, prefix: str) -> float | None:
    parsed = re.search(f"{prefix}({NUMBER})", log)
    return float(parsed[1]) if parsed else None
