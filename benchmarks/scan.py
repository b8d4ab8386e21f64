"""Time one scan: the fused kernel, each lowering, and mamba-ssm's traced loop.

    python benchmarks/scan.py onnx litert     the table in docs/speed.md
    python benchmarks/scan.py onnx --rule     the timings behind the choice of lowering

The traced loop is mamba-ssm's `selective_scan_ref` through the standard converter. It gets the directions as
a batch, which spares it the copies that it makes of grouped B and C. It takes minutes to convert, so its
files are kept in build/traced.
"""

import argparse
import math
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from stock_runtimes import load_stock_runner
from torch import Tensor, nn

from tumamba.export.graph.capture import capture_graph, describe_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.base import get_writer_class
from tumamba.runtimes import load_runner
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.runner import TARGETS
from tumamba.runtimes.utils.streams import suppress_output
from tumamba.runtimes.utils.timing import time_alternately
from tumamba.scan import selective_scan
from tumamba.scan.cases import generate_scan_inputs
from tumamba.scan.reference import compute_reference_scan
from tumamba.scan.shape import ScanShape

Size = tuple[int, int, int, int]
"""Directions, channels in each, length, state."""
HEADLINE_SIZES = {"onnx": [(4, 64, 256, 8), (4, 128, 1024, 16), (4, 192, 4096, 16), (4, 96, 3136, 1)]}
HEADLINE_SIZES["litert"] = HEADLINE_SIZES["onnx"][:2]
RULE_SIZES = [(1, 32, 64, 4), (4, 32, 144, 4), (4, 12, 1024, 16), (4, 64, 256, 8), (4, 32, 1024, 16)]
RULE_SIZES += [(1, 128, 4096, 16), (4, 96, 3136, 1), (4, 64, 256, 16), (4, 768, 196, 1)]
# The kernel's multiplications for one state value: 7 for the decay, 3 for the state and 1 for the output.
MULTIPLY_ADDS_PER_UPDATE = 11
PEAK_MATRIX_SIZE = 768


class Scan(nn.Module):
    def __init__(self, scan: object, A: Tensor) -> None:
        super().__init__()
        self.scan, self.A = scan, nn.Parameter(A)

    def forward(self, u: Tensor, delta: Tensor, B: Tensor, C: Tensor) -> Tensor:
        return self.scan(u, delta, self.A, B, C)


def write_traced_loop(A: Tensor, inputs: tuple[Tensor, ...], path: Path) -> None:
    upstream = runpy.run_path(str(Path(__file__).parents[1] / "tests/helpers/upstream.py"))
    module = Scan(upstream["get_scan_interface"]().selective_scan_ref, A).eval()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".onnx":
        torch.onnx.export(module, inputs, path, dynamo=False)
    else:
        import litert_torch

        litert_torch.convert(module, inputs).export(str(path))


def write_artifact(
    target: str, module: nn.Module, inputs: tuple[Tensor, ...], lowering: str | None, path: Path
) -> Path:
    graph = run_graph_passes(capture_graph(module, inputs))
    get_writer_class(target)(graph, describe_graph(graph), lowering).write_fp32(path)
    return path


def measure_peak_rate(directory: Path) -> float:
    """Multiply-adds in a millisecond of a large matrix product on ONNX Runtime."""
    x = torch.randn(PEAK_MATRIX_SIZE, PEAK_MATRIX_SIZE)
    path = write_artifact("onnx", nn.Linear(len(x), len(x), bias=False), (x,), None, directory / "peak.onnx")
    return len(x) ** 3 / time_alternately([load_stock_runner(path, x.numpy())], 0.5)[0].min()


def time_scan(target: str, size: Size, rule: bool, directory: Path) -> dict[str, float]:
    """Return each variant's median in ms, after checking its output."""
    u, delta, A, B, C = generate_scan_inputs(ScanShape(size[0], 1, *size[1:]))
    inputs, writer, suffix = (u, delta, B[:, 0], C[:, 0]), get_writer_class(target), TARGETS[target].suffix
    arrays = [x.contiguous().numpy() for x in inputs]

    def write(lowering: str | None) -> Path:
        return write_artifact(
            target, Scan(selective_scan, A), inputs, lowering, directory / f"{lowering}{suffix}"
        )

    def load_fused(path: Path, threads: int) -> Callable[[], np.ndarray]:
        run = partial(load_runner(path, threads), *arrays)
        return lambda: run()[0]

    if rule:
        calls = {
            name: load_stock_runner(write(name), *arrays) for name in writer.lowerings if name != "fused"
        }
    else:
        traced_path, portable_path = Path("build/traced", "x".join(map(str, size)) + suffix), write(None)
        if not traced_path.exists():
            write_traced_loop(A, inputs, traced_path)
        fused_path = write("fused") if "fused" in writer.lowerings else portable_path
        calls = {"fused": load_fused(fused_path, 1), "fused, 2 threads": load_fused(fused_path, 2)}
        calls["portable"] = load_stock_runner(portable_path, *arrays)
        calls["traced loop"] = load_stock_runner(traced_path, *arrays)
    expected = [compute_reference_scan(u, delta, A, B, C)[0].numpy()]
    assert all(compute_relative_error([call()], expected) < 1e-5 for call in calls.values())
    return dict(zip(calls, map(np.median, time_alternately(list(calls.values()), 0.5, 5)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=HEADLINE_SIZES)
    parser.add_argument("--rule", action="store_true")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        peak_rate = measure_peak_rate(Path(directory))
        for target in arguments.targets:
            for size in RULE_SIZES if arguments.rule else HEADLINE_SIZES[target]:
                with suppress_output():
                    times = time_scan(target, size, arguments.rule, Path(directory))
                if not arguments.rule:
                    times["arithmetic limit"] = math.prod(size) * MULTIPLY_ADDS_PER_UPDATE / peak_rate
                print(
                    target, size, ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items()), flush=True
                )


if __name__ == "__main__":
    main()
