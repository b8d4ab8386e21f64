"""Compare two runs of `tumamba bench` with each other and with LiteRT's benchmark tool.

python benchmarks/bench_agreement.py BUNDLE     (from `tumamba export --to onnx,litert`; on an idle machine)
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from tumamba.runtimes.bench.results import Results, Row

MAX_RELATIVE_DIFFERENCE = 0.10
TOOL_MS = 1000


def run_bench(bundle: Path) -> tuple[list[Row], float]:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "tumamba", "bench", bundle, "--json"], cwd=bundle)
    return msgspec.json.decode(output, type=Results).rows, time.perf_counter() - start


def measure_with_litert_tool(bundle: Path, row: Row) -> float:
    result_path, runs = bundle / "tool.json", max(10, round(TOOL_MS / row.p50_ms))
    flags = [f"--model={bundle / row.file}", f"--num_threads={row.threads}", f"--num_runs={runs}"]
    command = [sys.executable, "-m", "ai_edge_litert.tools.benchmark_litert_model", *flags]
    subprocess.run([*command, f"--result_json={result_path}"], check=True, capture_output=True)
    return json.loads(result_path.read_text())["latency"]["median_ms"]


def main(source: Path) -> int:
    with tempfile.TemporaryDirectory() as directory:
        bundle = shutil.copytree(source, Path(directory, "bundle"))
        (first, first_s), (second, second_s) = run_bench(bundle), run_bench(bundle)
        print("| File | Runs on | First p50, ms | Second p50, ms | LiteRT's tool, ms | Largest difference |")
        print("|---|---|---|---|---|---|")
        differences = []
        for first_row, second_row in zip(first, second, strict=True):
            tool = (
                [measure_with_litert_tool(bundle, first_row)]
                if (first_row.runtime, first_row.backend) == ("litert", "cpu")
                else []
            )
            times = [first_row.p50_ms, second_row.p50_ms, *tool]
            differences.append(max(times) / min(times) - 1)
            cells = [
                first_row.file,
                first_row.backend_label,
                *(f"{ms:.2f}" for ms in times),
                *[""] * (not tool),
                f"{differences[-1]:.1%}",
            ]
            print(f"| {' | '.join(cells)} |")
    print(f"\nThe two default runs took {first_s:.0f} s and {second_s:.0f} s.")
    return int(max(differences) > MAX_RELATIVE_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
