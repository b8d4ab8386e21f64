"""Time the steps around the model, and `tumamba predict`. Feeds the Speed tables of docs/predict.md.

    python benchmarks/photos.py TONGUE_PHOTOS [--model MODEL] [--only calls,commands,directories,memory]

The photos are enlarged to each size and given sensor noise, so that they decode as slowly as a phone's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from tumamba.runtimes import Segmenter
from tumamba.runtimes.images.decoding import find_photos, load_photo
from tumamba.runtimes.images.geometry import compute_content_box
from tumamba.runtimes.utils.timing import time_alternately

PHONE_SIZE = (4032, 3024)
SIZES = {"2 MP": (1920, 1080), "12 MP": PHONE_SIZE, "50 MP": (8165, 6124)}
Row = tuple[str, ...]


def write_enlarged_photo(photo: Path, size: tuple[int, int], path: Path) -> Path:
    rgb = cv2.resize(load_photo(photo), size, interpolation=cv2.INTER_CUBIC)
    noise = np.random.default_rng(0).integers(0, 14, rgb.shape[:2], np.uint8)
    Image.fromarray(cv2.add(rgb, cv2.merge([noise] * 3))).save(path, quality=92)
    return path


def run_pillow_pipeline(
    path: Path,
    segmenter: Segmenter,
    logits: np.ndarray | None = None,
    resample: int = Image.Resampling.BILINEAR,
) -> np.ndarray:
    """Full decode, downscale, upsample the logits, threshold. Given `logits`, the model is left out."""
    spec, photo = segmenter.spec, Image.open(path)
    left, top, width, height = compute_content_box(*photo.size, spec.input_size, spec.fit)
    square = Image.new("RGB", (spec.input_size,) * 2, (spec.pad_value,) * 3)
    square.paste(photo.resize((width, height), resample), (left, top))
    if logits is None:
        logits = segmenter.runner(np.asarray(square, np.float32).transpose(2, 0, 1)[None])[0][0, 0]
    box = np.array([left, top, left + width, top + height]) * spec.output_size / spec.input_size
    scores = Image.fromarray(logits).resize(photo.size, Image.Resampling.BILINEAR, tuple(box))
    return np.asarray(scores) > spec.threshold


def run_opencv_pipeline(path: Path, size: int, logits: np.ndarray) -> np.ndarray:
    photo = cv2.imread(str(path))
    cv2.resize(photo, (size, size), interpolation=cv2.INTER_AREA)
    return cv2.resize(logits, photo.shape[1::-1]) > 0


def measure_calls(photos: list[Path], model: Path | None, work_directory: Path) -> Iterator[Row]:
    cv2.setNumThreads(1)
    segmenter = Segmenter(model, threads=1)
    spec = segmenter.spec
    logits = np.zeros((spec.output_size,) * 2, np.float32)
    yield "JPEG to mask", "`Segmenter`, with the model", "Pillow steps alone", "OpenCV steps alone"
    for name, size in SIZES.items():
        path = write_enlarged_photo(photos[0], size, work_directory / "photo.jpg")
        steps = (
            partial(run_pillow_pipeline, path, segmenter, logits),
            partial(run_opencv_pipeline, path, spec.input_size, logits),
        )
        actual, *baselines = map(np.median, time_alternately([partial(segmenter, path), *steps], 0.4, 3))
        cells = (f"{baseline:.0f} ms ({baseline / actual:.1f}×)" for baseline in baselines)
        yield f"{name}, {path.stat().st_size / 1e6:.1f} MB", f"{actual:.1f} ms", *cells

    yield ()
    yield "Call", "Result"
    ious = {resample: [] for resample in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)}
    for photo in photos[:: max(1, len(photos) // 10)][:10]:
        path = write_enlarged_photo(photo, PHONE_SIZE, work_directory / "photo.jpg")
        actual = segmenter(path).mask
        for resample, values in ious.items():
            expected = run_pillow_pipeline(path, segmenter, resample=resample)
            values.append(np.count_nonzero(actual & expected) / np.count_nonzero(actual | expected))
    for resample, values in ious.items():
        name = f"IoU with the Pillow steps' mask, {resample.name.lower()} filter, ten 12 MP photos"
        yield name, f"median {np.median(values):.4f}, worst {min(values):.4f}"
    frame = cv2.resize(load_photo(photos[0]), (640, 480))
    batch = np.zeros(segmenter.runner.info.inputs[0].shape, np.float32)
    actual, bare = map(
        np.median, time_alternately([lambda: segmenter(frame), lambda: segmenter.runner(batch)])
    )
    yield "640×480 array", f"{actual:.2f} ms, {actual / bare:.2f}× the bare model's {bare:.2f} ms"


def run_command(*arguments: object, cores: int | None = None) -> tuple[float, float]:
    """Seconds and peak MB of one `tumamba` command."""
    pin = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))] if cores else []
    # A child's peak starts at its parent's, so the command runs under a small intermediate process.
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command = [
        sys.executable,
        "-S",
        "-c",
        report,
        *pin,
        sys.executable,
        "-m",
        "tumamba",
        *map(str, arguments),
    ]
    start = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tempfile.gettempdir())
    return time.perf_counter() - start, int(output.stdout.split()[-1]) / 1024


def run_predict(
    source: Path, model: Path | None, *options: str, cores: int | None = None
) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        return run_command(
            "predict", source, "--out", out, *options, *(("--model", model) if model else ()), cores=cores
        )


def measure_commands(photos: list[Path], model: Path | None, work_directory: Path) -> Iterator[Row]:
    yield "Command", "Time", "Peak memory"
    phone = write_enlarged_photo(photos[0], PHONE_SIZE, work_directory / "photo.jpg")
    huge = work_directory / "huge.jpg"
    Image.open(phone).resize((16320, 12240), Image.Resampling.NEAREST).save(huge, quality=92)
    for name, call, repeats in (
        ("`tumamba --help`", partial(run_command, "--help"), 3),
        ("`predict`, one 12 MP JPEG", partial(run_predict, phone, model), 3),
        ("The same, `--save masks`", partial(run_predict, phone, model, "--save", "masks"), 3),
        ("`predict`, one 200 MP JPEG", partial(run_predict, huge, model), 1),
    ):
        seconds, peak = np.median([call() for _ in range(repeats)], axis=0)
        yield name, f"{seconds:.2f} s", f"{peak:.0f} MB"


def create_copies(photo: Path, size: tuple[int, int], count: int, work_directory: Path) -> Path:
    directory = Path(tempfile.mkdtemp(dir=work_directory))
    first = write_enlarged_photo(photo, size, directory / "0.jpg")
    for index in range(1, count):
        os.link(first, directory / f"{index}.jpg")
    return directory


def measure_directories(photos: list[Path], model: Path | None, work_directory: Path) -> Iterator[Row]:
    yield "`predict` on a directory", "One core", "Two cores"
    for name, size, count in (("12 MP", PHONE_SIZE, 40), ("640×480", (640, 480), 600)):
        source = create_copies(photos[0], size, count, work_directory)
        one, two = (run_predict(source, model, cores=cores)[0] for cores in (1, 2))
        yield f"{count} × {name}", f"{one:.1f} s", f"{two:.1f} s ({one / two:.2f}×)"


def measure_memory(photos: list[Path], model: Path | None, work_directory: Path) -> Iterator[Row]:
    yield "`predict` on a directory", "Peak memory"
    for count in (300, 3000):
        _, peak = run_predict(create_copies(photos[0], (320, 240), count, work_directory), model, cores=2)
        yield f"{count} × 320×240", f"{peak:.0f} MB"


def main() -> None:
    parts = {
        "calls": measure_calls,
        "commands": measure_commands,
        "directories": measure_directories,
        "memory": measure_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of photos that each show a tongue")
    parser.add_argument("--model", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", default=",".join(parts))
    arguments = parser.parse_args()
    photos = find_photos([arguments.photos])
    for name in arguments.only.split(","):
        with tempfile.TemporaryDirectory() as work_directory:
            is_header = True
            for row in parts[name](photos, arguments.model, Path(work_directory)):
                print(f"| {' | '.join(row)} |" if row else "", flush=True)
                if is_header:
                    print("|---" * len(row) + "|")
                is_header = not row
        print()


if __name__ == "__main__":
    main()
