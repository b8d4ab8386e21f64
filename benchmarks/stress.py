"""A validation set for model selection: validation photos under corruptions that training never applies.

python benchmarks/stress.py DATA runs/recipe MODEL...

Training's own hard validation reuses its augmentation, so it cannot detect overfitting to that augmentation.
"""

import argparse
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
import torch
from model_quality import FALSE_TONGUE_AREA, LOW_IOU, find_validation_samples
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from tumamba.cli.options import open_model
from tumamba.runtimes import Segmenter
from tumamba.runtimes.datasets import Sample
from tumamba.runtimes.evaluation.metrics import compute_confusion_matrix, compute_scores
from tumamba.train.cache import LabeledImage

SIDE = 256
REPEAT_COUNT = 3
SMALL_AREA = 0.006
FOUND_IOU = 50
GEOMETRIC_TRANSFORM = v2.Compose(
    [
        v2.Resize(SIDE),
        v2.RandomZoomOut({tv_tensors.Image: (190, 150, 130), "others": 0}, (1, 2), p=0.3),
        v2.RandomPerspective(0.3, fill={tv_tensors.Image: (190, 150, 130), "others": 0}),
        v2.RandomResizedCrop(SIDE, (0.5, 1)),
    ]
)
CORRUPTION = v2.Compose(
    [
        v2.ColorJitter(0.4, 0.5, 0.7, 0.07),
        v2.RandomChoice(
            [
                v2.RandomEqualize(1),
                v2.RandomAutocontrast(1),
                v2.RandomPosterize(4, 1),
                v2.RandomAdjustSharpness(8, 1),
                v2.Compose([v2.Resize(SIDE // 4), v2.Resize(SIDE)]),
                v2.JPEG((8, 25)),
            ]
        ),
    ]
)


def load_validation_samples(data: Path, labels: Path) -> list[Sample]:
    roots = [data / name for name in ("closeup", "no_tongue", "backgrounds")]
    return find_validation_samples(*roots, labels / "lowerface")


def create_labeled_image(rgb: np.ndarray, mask: np.ndarray) -> LabeledImage:
    return LabeledImage(rgb, np.dstack([mask == 1, np.zeros_like(mask)]).astype(np.uint8) * np.uint8(255))


def generate_stress_images(samples: list[Sample]) -> Iterator[LabeledImage]:
    torch.manual_seed(0)
    for sample in samples:
        rgb, mask = sample.load()
        pair = v2.ToImage()(Image.fromarray(rgb)), tv_tensors.Mask(mask)
        for _ in range(REPEAT_COUNT):
            image, mask = GEOMETRIC_TRANSFORM(*pair)
            yield create_labeled_image(CORRUPTION(image).permute(1, 2, 0).contiguous().numpy(), mask.numpy())


def generate_small_tongue_images(data: Path) -> Iterator[LabeledImage]:
    """Shrink each validation close-up onto a validation scene, until its tongue covers `SMALL_AREA` of it."""
    rng, scenes = np.random.default_rng(0), cycle(find_validation_samples(data / "backgrounds"))
    for sample, scene in zip(find_validation_samples(data / "closeup"), scenes, strict=False):
        (rgb, mask), frame = sample.load(), scene.load()[0].copy()
        frame_mask = np.zeros(frame.shape[:2], np.uint8)
        scale = np.sqrt(SMALL_AREA * frame_mask.size / np.count_nonzero(mask))
        rgb, mask = (
            cv2.resize(x, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for x in (rgb, mask)
        )
        top, left = rng.integers(np.subtract(frame_mask.shape, mask.shape))
        inset = np.s_[top : top + mask.shape[0], left : left + mask.shape[1]]
        frame[inset], frame_mask[inset] = rgb, mask
        yield create_labeled_image(frame, frame_mask)


def compute_confusion_matrices(segmenter: Segmenter, images: list[LabeledImage]) -> list[np.ndarray]:
    return [compute_confusion_matrix(segmenter(rgb).mask, labels[..., 0] > 127) for rgb, labels in images]


def format_scores(segmenter: Segmenter, stressed: list[LabeledImage], small: list[LabeledImage]) -> str:
    matrices = compute_confusion_matrices(segmenter, stressed)
    positives, negatives = [x for x in matrices if x[1].any()], [x for x in matrices if not x[1].any()]
    low_count = sum(compute_scores(x)["iou"] < LOW_IOU for x in positives)
    false_count = sum(x[0, 1] > FALSE_TONGUE_AREA * x.sum() for x in negatives)
    found_count = sum(
        compute_scores(x)["iou"] > FOUND_IOU for x in compute_confusion_matrices(segmenter, small)
    )
    return (
        f"{compute_scores(np.sum(positives, 0))['miou']:.2f} | {low_count} of {len(positives)} | "
        f"{false_count} of {len(negatives)} | {found_count} of {len(small)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("labels", type=Path, help="the output directory of `recipe.py --stages label`")
    parser.add_argument("models", type=Path, nargs="+")
    arguments = parser.parse_args()
    stressed = list(generate_stress_images(load_validation_samples(arguments.data, arguments.labels)))
    small = list(generate_small_tongue_images(arguments.data))
    print("| Model | mIoU | Under IoU 0.85 | False tongues | Small tongues found |\n|---|---|---|---|---|")
    for model in arguments.models:
        print(f"| {model} | {format_scores(Segmenter(open_model(model)), stressed, small)} |", flush=True)
