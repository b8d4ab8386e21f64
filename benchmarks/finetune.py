"""What fine-tuning the bundled model gains on a new camera, and what it retains.

python benchmarks/finetune.py DATA [--phone]

It fine-tunes on validation close-ups, once as they are and once through a simulated camera: mounted sideways
under a dim green lamp, with blur and noise. The other validation close-ups are scored.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from model_quality import count_false_tongues, find_validation_samples
from PIL import Image
from stress import compute_confusion_matrices, generate_stress_images

from tumamba.cli.options import open_model
from tumamba.runtimes import Segmenter
from tumamba.runtimes.datasets import find_samples
from tumamba.runtimes.evaluation import evaluate
from tumamba.runtimes.evaluation.metrics import compute_scores
from tumamba.runtimes.utils.timing import time_once

SCENARIOS = {"same": 24, "shifted": 50}
"""The number of photos given to `tumamba train`, by camera."""
FIRST_SCORED_INDEX = max(SCENARIOS.values())
LAMP_GAINS = np.array([0.35, 0.6, 0.4])


def simulate_camera(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    y, x = (np.linspace(-1, 1, side) for side in rgb.shape[:2])
    vignette = 1 - 0.35 * (y[:, None] ** 2 + x**2)
    lit = cv2.GaussianBlur(rgb, (0, 0), 2) * LAMP_GAINS * vignette[..., None]
    return np.rot90(np.clip(lit + rng.normal(0, 6, rgb.shape), 0, 255).astype(np.uint8))


def write_datasets(data: Path, camera: str, directory: Path) -> None:
    """Write the data sets `photos` and `scored` in `directory`."""
    rng = np.random.default_rng(0)
    for index, sample in enumerate(find_validation_samples(data / "closeup")):
        rgb, mask = sample.load()
        if camera == "shifted":
            rgb, mask = simulate_camera(rgb, rng), np.rot90(mask)
        if index < SCENARIOS[camera] or index >= FIRST_SCORED_INDEX:
            for kind, pixels in (("images", rgb), ("masks", mask * 255)):
                path = (
                    directory / ("photos" if index < FIRST_SCORED_INDEX else "scored") / kind / f"{index}.png"
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path, compress_level=1)


def score_model(model: Path | None, data: Path, directory: Path, include_phone: bool) -> list[str]:
    segmenter = Segmenter(open_model(model))
    datasets = [directory / "scored", data / "phone"][: 1 + include_phone]
    camera_miou, *phone_miou = (evaluate(segmenter, find_samples([x])).scores["miou"] for x in datasets)
    stressed = generate_stress_images(find_validation_samples(data / "closeup")[FIRST_SCORED_INDEX:])
    stress_miou = compute_scores(np.sum(compute_confusion_matrices(segmenter, list(stressed)), 0))["miou"]
    false_tongues = count_false_tongues(segmenter, data)
    return [f"{camera_miou:.2f}", f"{stress_miou:.2f}", false_tongues, *(f"{x:.2f}" for x in phone_miou)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--phone", action="store_true", help="also score the test-only phone photos")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    titles = ["Camera", "Photos", "Time", "That camera", "Stress", "False tongues"] + [
        "`phone`"
    ] * arguments.phone
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for camera in arguments.only:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            write_datasets(arguments.data, camera, directory)
            command = [
                sys.executable,
                "-m",
                "tumamba",
                "train",
                "photos",
                "--init",
                "bundled",
                "--out",
                "run",
            ]
            ms = time_once(partial(subprocess.run, command, cwd=directory, stdout=sys.stderr, check=True))
            before, after = (
                score_model(model, arguments.data, directory, arguments.phone)
                for model in (None, directory / "run" / "best.safetensors")
            )
        changes = " | ".join(map("{} → {}".format, before, after))
        print(f"| {camera} | {SCENARIOS[camera]} | {ms / 1e3:.0f} s | {changes} |", flush=True)


if __name__ == "__main__":
    main()
