"""What `tumamba export` costs, and the full matrix of architectures, targets and precisions.

python benchmarks/exports.py cost
python benchmarks/exports.py matrix BIOHIT_DIRECTORY [CHECKPOINT...]

Without checkpoints the matrix takes the bundled model, then every architecture with initial weights.
Their masks are noise, so they are not exported in int8.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tumamba.models import build
from tumamba.models.checkpoint import BUNDLED_CHECKPOINT, save_checkpoint
from tumamba.models.presets import PRESETS
from tumamba.runtimes.bundle.manifest import read_manifest
from tumamba.runtimes.runner import TARGETS, load_runner
from tumamba.runtimes.utils.timing import time_once

EXPORT_COMMAND = [sys.executable, "-m", "tumamba", "export"]


def save_untrained_checkpoint(arch: str, directory: Path) -> Path:
    torch.manual_seed(0)
    net, path = build(PRESETS[arch]), directory / f"{arch}.safetensors"
    torch.optim.swa_utils.update_bn([torch.rand(1, 3, net.config.size, net.config.size) * 255] * 2, net)
    save_checkpoint(net.eval(), path)
    return path


def measure_cost(directory: Path) -> None:
    print("| Model | Targets | Export | Peak memory | ONNX load | Error |\n" + "|---" * 6 + "|")
    jobs = [(BUNDLED_CHECKPOINT, "onnx"), (BUNDLED_CHECKPOINT, ",".join(TARGETS))]
    for index, (checkpoint, targets) in enumerate(
        [*jobs, (save_untrained_checkpoint("tumamba", directory), "onnx")]
    ):
        bundle, start = directory / str(index), time.perf_counter()
        process = subprocess.Popen(
            [*EXPORT_COMMAND, checkpoint, "--to", targets, "--out", bundle], stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        load_seconds = time_once(lambda bundle=bundle: load_runner(bundle / "model.fp32.onnx")) / 1e3
        error = read_manifest(bundle).artifacts[0].verification.error
        cells = f"{seconds:.0f} s | {usage.ru_maxrss / 1e6:.1f} GB | {load_seconds:.2f} s | {error:.1e}"
        print(f"| {checkpoint.stem} | {targets} | {cells} |", flush=True)


def export_matrix(directory: Path, data: Path, checkpoints: list[Path]) -> None:
    trained_options = ["--precision", "fp32,fp16,int8", "--data", data]
    jobs = [(checkpoint, trained_options) for checkpoint in checkpoints or [BUNDLED_CHECKPOINT]]
    if not checkpoints:
        jobs += [
            (save_untrained_checkpoint(arch, directory), ["--precision", "fp32,fp16"]) for arch in PRESETS
        ]
    processes = [
        subprocess.run(
            [
                *EXPORT_COMMAND,
                checkpoint,
                "--to",
                ",".join(TARGETS),
                "--out",
                directory / str(index),
                *options,
            ]
        )
        for index, (checkpoint, options) in enumerate(jobs)
    ]
    sys.exit(any(process.returncode for process in processes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cost")
    matrix_parser = commands.add_parser("matrix")
    matrix_parser.add_argument("data", type=Path)
    matrix_parser.add_argument("checkpoints", type=Path, nargs="*")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        if options.command == "cost":
            measure_cost(Path(temporary_directory))
        else:
            export_matrix(Path(temporary_directory), options.data, options.checkpoints)
