"""Prefetching of batches."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from ..runtimes.utils.process import count_usable_cores
from ..runtimes.utils.workers import configure_worker_process, map_bounded
from .batches import Batch, Batches

MAX_WORKER_PROCESSES = 16


def prefetch_batches(batches: Batches, steps: range, accelerator: Accelerator) -> Iterable[Batch]:
    """Yield the batch of each of `steps` in order, prepared by the workers that suit the device."""
    # Threads would contend for the GIL with the one that feeds a GPU. Only a fork inherits the cache's file.
    if accelerator.device.type == "cuda" and sys.platform == "linux":
        core_count = count_usable_cores() // min(accelerator.num_processes, torch.cuda.device_count())
        return prefetch_in_processes(batches, steps, min(max(core_count - 1, 1), MAX_WORKER_PROCESSES))
    return map_bounded(batches.__getitem__, steps, torch.get_num_threads())


def prefetch_in_processes(batches: Any, steps: range, worker_count: int) -> Iterable[Batch]:
    """Yield the batch of each of `steps` in order, prepared by `worker_count` forked processes."""
    configure_worker_process()
    return DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork",
    )
