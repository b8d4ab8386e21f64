"""The loader's fraction of a training step, and its memory at ten times the data.

python benchmarks/train_loading.py DATA/closeup
"""

import resource
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import cv2
import torch

from tumamba.models import build
from tumamba.models.presets import PRESETS
from tumamba.runtimes.datasets import find_samples
from tumamba.train.batches import Batches
from tumamba.train.cache import PhotoCache
from tumamba.train.loop import CACHE_SCALE, create_accelerator
from tumamba.train.recipes import Recipe
from tumamba.train.trainer import Trainer

STEP_COUNT = 12

if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    samples, config = find_samples([Path(sys.argv[1])]), PRESETS["tumamba-mobile"]
    trainer = Trainer(build(config), Recipe(), create_accelerator(), pretrained=False)
    print("| Photos | Loading, ms | Step, ms | Fraction | Peak memory, MB |\n|---|---|---|---|---|")
    for subset in (samples[:150], (samples * 10)[:1500]):
        with closing(PhotoCache(subset, CACHE_SCALE * config.size, Path(tempfile.gettempdir()), 1)) as photos:
            batches, start = Batches(photos, config, Recipe()), time.process_time()
            loaded = [batches[step] for step in range(STEP_COUNT)]
            loading = time.process_time() - start
            for batch in loaded:
                trainer.train_step(batch, batches.step_count)
            total = time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # in kB on Linux
        loading_ms, step_ms = loading / STEP_COUNT * 1e3, total / STEP_COUNT * 1e3
        cells = f"{loading_ms:.0f} | {step_ms:.0f} | {loading / total:.0%} | {peak:.0f}"
        print(f"| {len(subset)} | {cells} |")
