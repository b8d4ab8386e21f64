"""Metrics for segmentation, classification and restoration."""

import math

import cv2
import numpy as np

from ..datasets import VOID

MAX_PSNR = 100.0
"""In dB. Identical images score this, because JSON has no infinity and a mean would be lost to one."""
_FLANN_SINGLE_KD_TREE = 4
_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5


def compute_confusion_matrix(predicted: np.ndarray, truth: np.ndarray, class_count: int = 2) -> np.ndarray:
    """Count pixels by true and predicted class.

    Args:
        predicted: Class indices, or booleans.
        truth: Class indices of the same shape. A value of `class_count` or more is void, and not counted.
        class_count: The number of classes.

    Returns:
        int64 counts, indexed [true class, predicted class], which can be summed over photos.
    """
    if class_count > 2:
        pairs = np.minimum(truth, class_count).astype(np.intp) * class_count + predicted
        counts = np.bincount(pairs.ravel(), minlength=class_count**2)
        return counts[: class_count**2].reshape(class_count, class_count)
    predicted = predicted.astype(bool, copy=False)
    rows = []
    for class_index in (0, 1):  # several times faster than bincount
        members = truth == class_index
        positive_count = np.count_nonzero(members & predicted)
        rows.append((np.count_nonzero(members) - positive_count, positive_count))
    return np.array(rows, dtype=np.int64)


def count_class_pixels(confusion: np.ndarray) -> np.ndarray:
    """Reduce a confusion matrix to three rows: each class's correct, true and predicted pixel counts."""
    return np.stack([confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)])


def compute_class_iou(class_counts: np.ndarray) -> dict[int, float]:
    """Return the IoU in % of each class that is true or predicted somewhere, from `count_class_pixels`."""
    correct, true, predicted = class_counts
    unions = true + predicted - correct
    return {int(index): float(100 * correct[index] / unions[index]) for index in np.flatnonzero(unions)}


def compute_class_scores(class_counts: np.ndarray) -> dict[str, float]:
    """Compute the scores of a segmentation with any number of classes.

    Args:
        class_counts: The result of `count_class_pixels`, or a sum of several.

    Returns:
        `miou`, `mpa` (the mean recall of the true classes) and `accuracy`, in %. 100 if every pixel is void.
    """
    correct, true, _ = class_counts
    if not true.any():
        return dict.fromkeys(("miou", "mpa", "accuracy"), 100.0)
    return {
        "miou": float(np.mean(list(compute_class_iou(class_counts).values()))),
        "mpa": float(100 * np.mean(correct[true > 0] / true[true > 0])),
        "accuracy": float(100 * correct.sum() / true.sum()),
    }


def compute_scores(confusion: np.ndarray) -> dict[str, float]:
    """Compute the tongue papers' scores.

    Args:
        confusion: A 2 x 2 confusion matrix.

    Returns:
        Scores in %. `miou` and `mpa` are means over both classes, and `accuracy` covers all pixels. The
        others are the tongue's.
    """
    (tn, fp), (fn, tp) = confusion.tolist()

    def compute_percentage(correct: int, incorrect: int, missed: int = 0) -> float:
        # With a zero denominator, the score is 100 unless there are errors of the other type.
        return 100 * correct / (correct + incorrect) if correct + incorrect else 0.0 if missed else 100.0

    iou, recall = compute_percentage(tp, fp + fn), compute_percentage(tp, fn)
    dice = compute_percentage(2 * tp, fp + fn)
    return {
        "miou": (iou + compute_percentage(tn, fp + fn)) / 2,
        "precision": compute_percentage(tp, fp, missed=fn),
        "recall": recall,
        "f1": dice,
        "mpa": (recall + compute_percentage(tn, fp)) / 2,
        "dice": dice,
        "iou": iou,
        "accuracy": compute_percentage(tp + tn, fp + fn),
    }


def compute_edge_scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Compute the boundary scores of one binary mask.

    Args:
        predicted: bool, (height, width).
        truth: 0, 1 and VOID, of the same shape.

    Returns:
        `boundary_iou` in % and `hd95` in pixels. Empty if `truth` has no foreground.
    """
    foreground = truth == 1
    if not foreground.any():
        return {}
    diagonal = math.hypot(*truth.shape)
    if not predicted.any():
        return {"boundary_iou": 0.0, "hd95": diagonal}
    foreground |= predicted & (truth == VOID)  # A boundary anywhere in the void is correct.
    left, top, width, height = cv2.boundingRect((predicted | foreground).view(np.uint8))
    masks = [
        mask[top : top + height, left : left + width].astype(np.uint8) for mask in (predicted, foreground)
    ]

    depth = max(1, round(0.02 * diagonal))
    predicted_band, true_band = (
        _extract_band(mask, np.ones((2 * depth + 1,) * 2, np.uint8)) for mask in masks
    )
    edges = [_extract_band(mask, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) for mask in masks]
    points = [cv2.findNonZero(edge.view(np.uint8)).reshape(-1, 2).astype(np.float32) for edge in edges]
    distances = [_compute_nearest_distances(*points), _compute_nearest_distances(*points[::-1])]
    intersection, union = map(np.count_nonzero, (predicted_band & true_band, predicted_band | true_band))
    return {
        "boundary_iou": float(100 * intersection / union),
        "hd95": max(float(np.percentile(directed, 95)) for directed in distances),
    }


def compute_class_rank(scores: np.ndarray, class_index: int) -> int:
    """Return a class's position in descending `scores`, from 1. As in argmax, the lower index wins a tie."""
    score = scores[class_index]
    return 1 + int(np.count_nonzero(scores > score) + np.count_nonzero(scores[:class_index] == score))


def compute_psnr(actual: np.ndarray, expected: np.ndarray, data_range: float = 255) -> float:
    """Compute the peak signal-to-noise ratio over all channels.

    Args:
        actual: An image.
        expected: The reference image, of the same shape.
        data_range: The difference between white and black.

    Returns:
        The ratio in dB, at most MAX_PSNR.
    """
    error = float(np.square(np.subtract(actual, expected, dtype=np.float32)).mean(dtype=np.float64))
    return min(MAX_PSNR, 10 * math.log10(data_range**2 / error)) if error else MAX_PSNR


def compute_ssim(actual: np.ndarray, expected: np.ndarray) -> float:
    """Compute the structural similarity of Wang et al. (2004), with an 11 x 11 Gaussian window of sigma 1.5.

    Args:
        actual: uint8, (height, width) or (height, width, channels).
        expected: The reference image, of the same shape.

    Returns:
        The mean over channels and over windows that lie inside the image, at most 1.
    """

    def blur_plane(plane: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(plane, (_SSIM_WINDOW, _SSIM_WINDOW), _SSIM_SIGMA)

    margin = min(_SSIM_WINDOW // 2, (min(actual.shape[:2]) - 1) // 2)
    interior = slice(margin, actual.shape[0] - margin), slice(margin, actual.shape[1] - margin)
    c1, c2, means = (0.01 * 255) ** 2, (0.03 * 255) ** 2, []
    for channel in range(np.atleast_3d(actual).shape[2]):
        x, y = (np.atleast_3d(image)[..., channel].astype(np.float32) for image in (actual, expected))
        mean_x, mean_y = blur_plane(x), blur_plane(y)
        product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
        luminance = (2 * product + c1) / (squares + c1)
        structure = (2 * (blur_plane(x * y) - product) + c2) / (blur_plane(x * x + y * y) - squares + c2)
        means.append((luminance * structure)[interior].mean(dtype=np.float64))
    return float(np.mean(means))


def _extract_band(mask: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return mask > cv2.erode(mask, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))


def _compute_nearest_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Exact, and several times faster than a distance transform, which visits every pixel."""
    tree = cv2.flann.Index(points, {"algorithm": _FLANN_SINGLE_KD_TREE})
    return np.sqrt(tree.knnSearch(queries, 1, params={"checks": -1, "eps": 0.0})[1].ravel())
