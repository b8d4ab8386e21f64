"""One Mamba block, with the same weights, exported by tumamba, by mambapy and by transformers.

    pip install mambapy transformers
    python benchmarks/mamba_block.py --targets onnx litert --lengths 256 1024 4096 --keep DIRECTORY
    python benchmarks/mamba_block.py --targets onnx litert --lengths 256 1024 4096 16384 --baselines

The baselines go through the standard converters. Their loops take minutes to export, so --keep reuses their
files, and one that exceeds --timeout is skipped at all longer lengths. Latency is the median on one thread.
Needs fork, as on Linux.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from stock_runtimes import load_stock_runner
from torch import nn

from tumamba.export import export_model
from tumamba.export.targets.base import get_writer_class
from tumamba.runtimes.runner import TARGETS, load_runner
from tumamba.runtimes.utils.timing import time_alternately
from tumamba.scan.standins.layers import Mamba

BASELINES = ("mambapy-pscan", "mambapy-loop", "transformers")


def build_block(name: str, width: int) -> nn.Module:
    torch.manual_seed(0)
    block = Mamba(width).eval()
    nn.init.zeros_(block.D)  # The skip term would hide a wrong scan.
    if name not in BASELINES:
        return block
    if name == "transformers":
        from transformers.models.mamba import modeling_mamba

        baseline = modeling_mamba.MambaMixer(modeling_mamba.MambaConfig(hidden_size=width), layer_idx=0)
    else:
        from mambapy.mamba import MambaBlock, MambaConfig

        baseline = MambaBlock(MambaConfig(width, n_layers=1, pscan=name == "mambapy-pscan"))
    baseline.load_state_dict(block.state_dict())
    return baseline.eval()


def write_artifact(name: str, target: str, x: torch.Tensor, path: Path) -> None:
    """Runs in a process of its own, so that its peak memory is this export's."""
    os.dup2(2, 1)  # The converters print, and stdout is for the table.
    module, start = build_block(name, x.shape[2]), time.perf_counter()
    if name not in BASELINES:
        lowering = (
            "fused" if name == "tumamba-fused" and "fused" in get_writer_class(target).lowerings else None
        )
        with TemporaryDirectory() as bundle:
            (artifact,) = export_model(module, x, bundle, [target], lowering=lowering).artifacts
            shutil.copy(Path(bundle, artifact.file), path)
    elif target == "onnx":
        # The TorchScript exporter is quick on a loop, but its file of transformers' block does not load.
        dynamo = name != "mambapy-loop"
        torch.onnx.export(module, (x,), path, dynamo=dynamo, external_data=False, verbose=False)
    else:
        import litert_torch

        litert_torch.convert(module, (x,)).export(str(path))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    path.with_suffix(".json").write_text(json.dumps({"s": time.perf_counter() - start, "mb": peak_mb}))


def read_record(path: Path) -> dict:
    return json.loads(path.with_suffix(".json").read_text())


def export_with_timeout(
    name: str, target: str, x: torch.Tensor, directory: Path, timeout: float, timed_out: set[str]
) -> Path:
    """Beside the file is a .json with its cost, or with why there is no file."""
    path = directory / f"{name}-{target}-{x.shape[2]}x{x.shape[1]}{TARGETS[target].suffix}"
    record = path.with_suffix(".json")
    is_cached = record.exists() and read_record(path).get("timeout", timeout) >= timeout
    if not is_cached and f"{name} {target}" in timed_out:
        record.write_text(json.dumps({"reason": "not tried", "timeout": 0}))
    elif name not in BASELINES or not is_cached:
        process = multiprocessing.get_context("fork").Process(
            target=write_artifact, args=(name, target, x, path)
        )
        process.start()
        process.join(timeout)
        if process.exitcode != 0:
            reason = "export failed" if process.exitcode else f"no export in {timeout:.0f} s"
            process.kill()
            record.write_text(json.dumps({"reason": reason, "timeout": timeout}))
    if "reason" in read_record(path):
        timed_out.add(f"{name} {target}")
    return path


def _load_artifact(name: str, path: Path, x: np.ndarray) -> Callable[[], np.ndarray]:
    if name != "tumamba-fused":
        return load_stock_runner(path, x)
    runner = load_runner(path, threads=1)
    return lambda: runner(x)[0]


def load_correct_artifacts(
    paths: dict[str, Path], x: torch.Tensor
) -> tuple[dict[str, Callable], dict[str, str]]:
    """The calls that give the right output, and why each other file has no time."""
    with torch.no_grad():
        expected = build_block("tumamba", x.shape[2])(x).numpy()
    cells = {name: read_record(path).get("reason", "") for name, path in paths.items()}
    calls = {}
    for name in [name for name in paths if not cells[name]]:
        try:
            call = _load_artifact(name, paths[name], x.numpy())
        except Exception:  # Each runtime has its own types.
            cells[name] = "does not load"
            continue
        if (error := np.linalg.norm(call() - expected) / np.linalg.norm(expected)) < 1e-4:
            calls[name] = call
        else:
            cells[name] = f"wrong by {error:.0%}"
    return calls, cells


def time_artifacts(files: dict[int, dict[str, Path]], inputs: dict[int, torch.Tensor]) -> Iterator[list[str]]:
    """A row for each length. All files are interleaved, so rows are comparable too."""
    checked = {length: load_correct_artifacts(paths, inputs[length]) for length, paths in files.items()}
    all_calls = [call for calls, _ in checked.values() for call in calls.values()]
    medians = map(np.median, time_alternately(all_calls, 1, 5))
    for length, (calls, cells) in checked.items():
        times = {name: next(medians) for name in calls}
        cells |= {name: f"{ms:.2f} ms" for name, ms in times.items()}
        fused_ms, cost = times["tumamba-fused"], read_record(files[length]["tumamba"])
        baseline_times = [ms for name, ms in times.items() if name in BASELINES]
        speedup = f"{min(baseline_times) / fused_ms:.1f}×" if baseline_times else "-"
        yield [f"{length:,}", *cells.values(), speedup, f"{cost['s']:.0f} s", f"{cost['mb']:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--targets", nargs="+", choices=("onnx", "litert"), default=["onnx"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[256])
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--width", type=int, default=64, help="d_model; the state is 16 and expand is 2")
    parser.add_argument("--timeout", type=float, default=600, help="seconds allowed for one export")
    parser.add_argument("--keep", type=Path, help="a directory for the exported files")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    names, inputs = (
        ["tumamba-fused", "tumamba", *args.baselines],
        {n: torch.randn(1, n, args.width) for n in sorted(args.lengths)},
    )
    with TemporaryDirectory() as temporary:
        directory = args.keep or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        timed_out: set[str] = set()
        files = {
            target: {
                length: {
                    name: export_with_timeout(name, target, x, directory, args.timeout, timed_out)
                    for name in names
                }
                for length, x in inputs.items()
            }
            for target in args.targets
        }
        header = ["Runtime", "Length", *names, "Fused speedup", "Export", "Its peak memory"]
        print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
        for target in args.targets:
            for row in time_artifacts(files[target], inputs):
                print("|", " | ".join([target, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
