"""The time that `eval` spends on one photo's scores, against scikit-learn and SciPy. Needs both.

python benchmarks/evaluation_speed.py
"""

import math

import cv2
import numpy as np
from scipy import ndimage
from sklearn.metrics import confusion_matrix

from tumamba.runtimes.evaluation.metrics import compute_confusion_matrix, compute_edge_scores
from tumamba.runtimes.utils.timing import time_alternately


def compute_tumamba_scores(predicted: np.ndarray, truth: np.ndarray) -> list[float]:
    return [
        *compute_confusion_matrix(predicted, truth).ravel(),
        *compute_edge_scores(predicted, truth).values(),
    ]


def compute_baseline_scores(predicted: np.ndarray, truth: np.ndarray) -> list[float]:
    """The edge scores get the same crop as tumamba's."""
    counts = confusion_matrix(truth.ravel(), predicted.ravel().view(np.uint8), labels=[0, 1])
    (box,) = ndimage.find_objects(truth | predicted)
    masks = predicted[box], truth[box] > 0
    side = 2 * round(0.02 * math.hypot(*truth.shape)) + 1
    a, b = (mask & ~ndimage.minimum_filter(mask, side, mode="constant") for mask in masks)
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in masks]
    distances = [ndimage.distance_transform_edt(~other)[edge] for edge, other in (edges, edges[::-1])]
    return [
        *counts.ravel(),
        100 * (a & b).sum() / (a | b).sum(),
        max(np.percentile(d, 95) for d in distances),
    ]


def measure_size(width: int, height: int) -> str:
    centre, axes = (width // 2, height // 2), (width // 5, height // 3)
    truth = cv2.ellipse(np.zeros((height, width), np.uint8), centre, axes, 0, 0, 360, 1, -1)
    predicted = np.roll(truth, width // 100, axis=1) > 0
    np.testing.assert_allclose(
        compute_tumamba_scores(predicted, truth), compute_baseline_scores(predicted, truth), rtol=1e-5
    )
    calls = [
        lambda: compute_tumamba_scores(predicted, truth),
        lambda: compute_baseline_scores(predicted, truth),
    ]
    tumamba_ms, baseline_ms = map(np.median, time_alternately(calls, 1.0, 3))
    return f"| {width}×{height} | {tumamba_ms:.1f} | {baseline_ms:.1f} | {baseline_ms / tumamba_ms:.1f}× |"


if __name__ == "__main__":
    cv2.setNumThreads(1)
    print("| Photo | tumamba, ms | scikit-learn and SciPy, ms | Ratio |\n|---|---|---|---|")
    print(measure_size(768, 576), measure_size(4032, 3024), sep="\n")
