"""For each task: where its ground truth is, and how one photo and a whole set are scored."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

import numpy as np

from ..datasets import Sample, find_samples
from ..datasets.class_directories import find_class_samples
from ..datasets.image_pairs import find_image_pairs
from ..datasets.sample import ClassSet
from ..datasets.summary import count_tongue_samples, inspect_tongue_mask
from ..datasets.tree import Layout
from ..errors import TumambaError
from ..images.decoding import load_photo, read_photo
from ..images.preprocessing import convert_channels
from ..tasks import Task
from ..tasks.classification import ClassificationTask
from ..tasks.predictor import Predictor
from ..tasks.restoration import RestorationTask
from ..tasks.segmentation import SegmentationTask, TongueTask
from . import metrics

TaskType = TypeVar("TaskType", bound=Task)
Roots = Sequence[str | Path]


@dataclass(frozen=True, eq=False)
class PhotoScore:
    """One photo's result."""

    sample: Sample
    scores: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)
    """Further columns of the CSV file."""
    pixel_counts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """A tongue model's confusion matrix, or another segmenter's `count_class_pixels`."""
    remarks: Sequence[str] = ()
    """Remarks on its annotation, for the summary."""


class Scorer(ABC, Generic[TaskType]):
    """The evaluation of one task."""

    primary_metric: str
    """The key of the score that ranks models. Higher is better."""
    ranking_keys: tuple[str, ...]
    """The scores that rank photos, most significant first. Lower is worse."""

    def __init__(self, task: TaskType) -> None:
        self.task = task

    @abstractmethod
    def find_samples(self, roots: Roots, layout: Layout | None) -> list[Sample]:
        """Return the samples under `roots`, with this task's ground truth."""

    @abstractmethod
    def score_photo(self, predictor: Predictor, sample: Sample) -> PhotoScore:
        """Run `predictor` on `sample`, and compare the result with the ground truth."""

    @abstractmethod
    def aggregate_scores(self, photos: Sequence[PhotoScore]) -> dict[str, float]:
        """Return the scores of the whole set."""

    def aggregate_class_scores(self, photos: Sequence[PhotoScore]) -> dict[str, dict[str, float]]:
        """Return each metric that is reported by class, as scores by label."""
        return {}

    def count_outcomes(self, photos: Sequence[PhotoScore]) -> dict[str, int]:
        """Return the counts that are reported beside the number of photos."""
        return {}

    def describe_samples(self, samples: Sequence[Sample]) -> list[str]:
        """Return summary lines with each root's number of photos."""
        return [
            f"{root}: {count} photos" for root, count in Counter(sample.root for sample in samples).items()
        ]

    def load_tile(self, predictor: Predictor, sample: Sample) -> tuple[np.ndarray, ...]:
        """Return the image for a contact sheet, and any true and predicted masks."""
        return (load_photo(sample.photo, min_side=320),)


class ClassificationScorer(Scorer[ClassificationTask]):
    primary_metric, ranking_keys = "top1", ("top1", "true_score")

    def find_samples(self, roots: Roots, layout: Layout | None) -> list[Sample]:
        return find_class_samples(
            roots, ClassSet(self.task.class_count, tuple(self.task.info.labels)), layout
        )

    def score_photo(self, predictor: Predictor, sample: Sample) -> PhotoScore:
        if sample.class_index is None:
            raise TumambaError(f"{sample.photo} has no class. Find the samples with find_task_samples.")
        result = predictor(sample.photo)
        rank = metrics.compute_class_rank(result.scores, sample.class_index)
        scores = {"top1": 100.0 * (rank == 1), "top5": 100.0 * (rank <= 5)}
        return PhotoScore(
            sample,
            scores | {"true_score": float(result.scores[sample.class_index])},
            {"true_label": self.task.labels[sample.class_index], "label": result.label},
        )

    def aggregate_scores(self, photos: Sequence[PhotoScore]) -> dict[str, float]:
        return _average_scores(photos, ("top1", "top5"))

    def aggregate_class_scores(self, photos: Sequence[PhotoScore]) -> dict[str, dict[str, float]]:
        by_label: dict[str, list[float]] = {label: [] for label in self.task.labels}
        for photo in photos:
            by_label[photo.details["true_label"]].append(photo.scores["top1"])
        return {"class_top1": {label: fmean(scores) for label, scores in by_label.items() if scores}}


class SegmentationScorer(Scorer[SegmentationTask]):
    primary_metric, ranking_keys = "miou", ("miou", "accuracy")

    def find_samples(self, roots: Roots, layout: Layout | None) -> list[Sample]:
        return find_samples(roots, ClassSet(self.task.class_count, tuple(self.task.info.labels)), layout)

    def score_photo(self, predictor: Predictor, sample: Sample) -> PhotoScore:
        photo = read_photo(sample.photo, predictor.min_side)
        truth, remarks = sample.read_mask(photo)
        return self._score_mask(sample, predictor(photo).mask, truth, remarks)

    def aggregate_scores(self, photos: Sequence[PhotoScore]) -> dict[str, float]:
        return metrics.compute_class_scores(_sum_pixel_counts(photos))

    def aggregate_class_scores(self, photos: Sequence[PhotoScore]) -> dict[str, dict[str, float]]:
        scores = metrics.compute_class_iou(_sum_pixel_counts(photos))
        return {"class_iou": {self.task.labels[index]: score for index, score in scores.items()}}

    def load_tile(self, predictor: Predictor, sample: Sample) -> tuple[np.ndarray, ...]:
        rgb, truth = sample.load()
        return rgb, truth * (truth < self.task.class_count), predictor(sample.photo).mask

    def _score_mask(
        self, sample: Sample, mask: np.ndarray, truth: np.ndarray, remarks: list[str]
    ) -> PhotoScore:
        counts = metrics.count_class_pixels(
            metrics.compute_confusion_matrix(mask, truth, self.task.class_count)
        )
        return PhotoScore(sample, metrics.compute_class_scores(counts), {}, counts, remarks)


class TongueScorer(SegmentationScorer):
    ranking_keys = ("iou", "accuracy")

    def find_samples(self, roots: Roots, layout: Layout | None) -> list[Sample]:
        return find_samples(roots, None, layout)

    def aggregate_scores(self, photos: Sequence[PhotoScore]) -> dict[str, float]:
        with_tongue = [photo for photo in photos if photo.details["has_tongue"]]
        edge_scores = _average_scores(with_tongue, ("boundary_iou", "hd95")) if with_tongue else {}
        return metrics.compute_scores(_sum_pixel_counts(photos)) | edge_scores

    def aggregate_class_scores(self, photos: Sequence[PhotoScore]) -> dict[str, dict[str, float]]:
        return {}

    def count_outcomes(self, photos: Sequence[PhotoScore]) -> dict[str, int]:
        counts = Counter((photo.details["has_tongue"], photo.details["found_tongue"]) for photo in photos)
        return {
            "photos_with_tongue": counts[1, 1] + counts[1, 0],
            "missed_tongues": counts[1, 0],
            "false_tongues": counts[0, 1],
        }

    def describe_samples(self, samples: Sequence[Sample]) -> list[str]:
        return count_tongue_samples(samples)

    def _score_mask(
        self, sample: Sample, mask: np.ndarray, truth: np.ndarray, remarks: list[str]
    ) -> PhotoScore:
        confusion = metrics.compute_confusion_matrix(mask, truth)
        return PhotoScore(
            sample,
            metrics.compute_scores(confusion) | metrics.compute_edge_scores(mask, truth),
            {"has_tongue": int(confusion[1].any()), "found_tongue": int(confusion[:, 1].any())},
            confusion,
            remarks + inspect_tongue_mask(sample, truth),
        )


class RestorationScorer(Scorer[RestorationTask]):
    primary_metric, ranking_keys = "psnr", ("psnr",)

    def find_samples(self, roots: Roots, layout: Layout | None) -> list[Sample]:
        return find_image_pairs(roots, self.task.scale, layout)

    def score_photo(self, predictor: Predictor, sample: Sample) -> PhotoScore:
        if sample.target is None:
            raise TumambaError(f"{sample.photo} has no target. Find the samples with find_task_samples.")
        image = np.atleast_3d(predictor(sample.photo).image)
        target = convert_channels(load_photo(sample.target), image.shape[2])[
            : image.shape[0], : image.shape[1]
        ]
        scores = {"psnr": metrics.compute_psnr(image, target), "ssim": metrics.compute_ssim(image, target)}
        return PhotoScore(sample, scores)

    def aggregate_scores(self, photos: Sequence[PhotoScore]) -> dict[str, float]:
        return _average_scores(photos, ("psnr", "ssim"))

    def load_tile(self, predictor: Predictor, sample: Sample) -> tuple[np.ndarray, ...]:
        image = np.atleast_3d(predictor(sample.photo).image)
        return (np.broadcast_to(image, (*image.shape[:2], 3)),)


_SCORERS: dict[type[Task], type[Scorer]] = {
    ClassificationTask: ClassificationScorer,
    SegmentationTask: SegmentationScorer,
    TongueTask: TongueScorer,
    RestorationTask: RestorationScorer,
}


def create_scorer(task: Task) -> Scorer:
    """Return the scorer of `task`."""
    return _SCORERS[type(task)](task)


def _average_scores(photos: Sequence[PhotoScore], keys: Sequence[str]) -> dict[str, float]:
    return {key: fmean(photo.scores[key] for photo in photos) for key in keys}


def _sum_pixel_counts(photos: Sequence[PhotoScore]) -> np.ndarray:
    return np.sum([photo.pixel_counts for photo in photos], axis=0)
