"""On an NVIDIA GPU with mamba-ssm: the kernel beside the tensor scan, the models' latency, and training.

python benchtimestamps/gpu.py BIOHIT
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tumamba.models import build
from tumamba.models.presets import PRESETS
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.datasets import find_samples
from tumamba.runtimes.utils.process import count_usable_cores
from tumamba.runtimes.utils.timing import time_alternately
from tumamba.runtimes.utils.workers import map_bounded
from tumamba.scan import selective_scan
from tumamba.scan.cases import HARD_STEPS, generate_scan_inputs
from tumamba.scan.cuda import find_kernel
from tumamba.scan.recurrence import run_recurrence
from tumamba.scan.reference import compute_reference_scan
from tumamba.scan.shape import ScanShape
from tumamba.train.batches import Batches
from tumamba.train.cache import PhotoCache
from tumamba.train.loading import prefetch_batches
from tumamba.train.loop import CACHE_SCALE, create_accelerator
from tumamba.train.recipes import Recipe
from tumamba.train.trainer import Trainer

WARM_UP_STEPS, TIMED_STEPS = 35, 70


def print_header(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def measure_drift(data: Path) -> None:
    print_header("Length", "Kernel's error", "Tensor scan's error")
    for length in (256, 4096, 16384, 65536):
        errors = []
        for seed, steps in enumerate(HARD_STEPS):
            inputs = generate_scan_inputs(ScanShape(1, 1, 16, length, 16), steps, seed)
            exact = [compute_reference_scan(*inputs)[0].numpy()]
            outputs = selective_scan(*(x.cuda() for x in inputs)).cpu(), selective_scan(*inputs)
            errors.append([compute_relative_error([y.numpy()], exact) for y in outputs])
        print("| {:,} | {:.1e} | {:.1e} |".format(length, *np.max(errors, axis=0)))


def time_scans(data: Path) -> None:
    def run_step(scan: Callable, inputs: list[torch.Tensor]) -> None:
        torch.autograd.grad(scan(*inputs).sum(), inputs)
        torch.cuda.synchronize()

    print_header("Batch, directions, channels, length, state", "Kernel, ms", "Tensor scan, ms")
    for batch, groups, width, length, state in ((16, 4, 16, 196, 4), (5, 4, 256, 256, 16)):
        shape = ScanShape(batch, groups, groups * width, length, state)
        inputs = [x.cuda().requires_grad_() for x in generate_scan_inputs(shape)]
        calls = [
            partial(run_step, scan, inputs) for scan in (selective_scan, lambda *x: run_recurrence(*x)[0])
        ]
        kernel, tensor = map(np.median, time_alternately(calls, 0.5))
        print(f"| {batch}, {groups}, {width}, {length}, {state} | {kernel:.2f} | {tensor:.2f} |")


def time_models(data: Path) -> None:
    names, calls = ("unet", "tumamba", "segformer", "papu-tonseg", "lraspp", "tumamba-mobile"), []
    for name in names:
        runner = TorchRunner(build(PRESETS[name]), backend="cuda")
        image = np.random.default_rng(0).uniform(0, 255, runner.info.inputs[0].shape).astype(np.float32)
        runner(image)
        calls.append(partial(runner, image))
    print_header("Model", "Size", "ms")
    for name, times in zip(names, time_alternately(calls, 0.5), strict=True):
        print(f"| {name} | {PRESETS[name].size} | {np.median(times):.2f} |")


def time_training(data: Path) -> None:
    config, accelerator = PRESETS["tumamba-mobile"], create_accelerator()
    trainer, steps = Trainer(build(config), Recipe(), accelerator, False), range(WARM_UP_STEPS + TIMED_STEPS)
    cache = PhotoCache(find_samples([data]), CACHE_SCALE * config.size, Path(tempfile.gettempdir()), 8)
    print_header("Batch", "Loaded by", "Photos a second", "Waiting for photos")
    with closing(cache):
        for batch, loader in ((16, "threads"), (16, "processes"), (64, "processes")):
            batches = Batches(cache, config, replace(Recipe(), batch=batch))
            if loader == "threads":
                prefetched = map_bounded(batches.__getitem__, steps, count_usable_cores())
            else:
                prefetched = prefetch_batches(batches, steps, accelerator)
            timestamps = []
            for item in prefetched:
                arrived = time.perf_counter()
                trainer.train_step(item, batches.step_count)
                timestamps.append((arrived, time.perf_counter()))
            arrivals, ends = np.transpose(timestamps[WARM_UP_STEPS - 1 :])
            total, waiting = ends[-1] - ends[0], (arrivals[1:] - ends[:-1]).sum()
            print(f"| {batch} | {loader} | {batch * TIMED_STEPS / total:.0f} | {waiting / total:.0%} |")


if __name__ == "__main__":
    parts = {"drift": measure_drift, "scans": time_scans, "models": time_models, "training": time_training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or not find_kernel():
        parser.error("this needs an NVIDIA GPU and mamba-ssm's kernel")
    print(f"{torch.cuda.get_device_name()}, {count_usable_cores()} cores, torch {torch.__version__}")
    for name in arguments.only:
        parts[name](arguments.data)
