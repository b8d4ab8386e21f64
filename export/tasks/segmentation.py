"""Semantic segmentation, gated by mIoU."""

from collections.abc import Sequence

import numpy as np

from .gate import MetricGate
from .photos import PhotoTask

# The IoU of a class with fewer pixels than this fraction depends on a few near-tied pixels.
MIN_CLASS_FRACTION = 1e-3


class SegmentationGate(MetricGate):
    metric = "mIoU"
    scores_masks = True
    default_max_drop = 1.0
    min_agreement_with_labels = 90.0

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        scores = output[0].reshape(-1, *output.shape[-2:])
        if len(scores) > 1 or output.dtype.kind == "i":
            return (scores.argmax(0) if len(scores) > 1 else scores[0]).astype(np.uint16)
        is_probability = scores.min() >= 0 and scores.max() <= 1
        return (scores[0] > 0.5 * is_probability).astype(np.uint16)

    def compute_agreement(self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
        class_count = 1 + max(int(mask.max()) for mask in (*actual, *expected))
        intersections, unions = np.zeros((2, class_count))
        for mask, reference in zip(actual, expected, strict=True):
            counts = [
                np.bincount(x.ravel(), minlength=class_count)
                for x in (mask, reference, mask[mask == reference])
            ]
            intersections += counts[2]
            unions += counts[0] + counts[1] - counts[2]
        is_counted = unions >= MIN_CLASS_FRACTION * unions.max()
        return float(100 * (intersections[is_counted] / unions[is_counted]).mean())


class SegmentationTask(PhotoTask):
    evaluation_count = 100
    gate_class = SegmentationGate
