"""Scoring of a model on a data set."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..bundle.manifest import ModelInfo
from ..datasets import Sample
from ..datasets.summary import summarize_samples
from ..datasets.tree import Layout
from ..errors import TumambaError
from ..tasks import create_task
from ..tasks.predictor import Predictor
from ..utils.workers import map_bounded
from .scorers import PhotoScore, Scorer, create_scorer


@dataclass(frozen=True)
class Evaluation:
    """A model's results on a data set."""

    photos: list[PhotoScore]
    scorer: Scorer

    @property
    def scores(self) -> dict[str, float]:
        """The whole set's scores, by the keys of `eval --json`."""
        return self.scorer.aggregate_scores(self.photos)

    @property
    def class_scores(self) -> dict[str, dict[str, float]]:
        """`class_iou` or `class_top1`, each by label, where the task has them."""
        return self.scorer.aggregate_class_scores(self.photos)

    @property
    def counts(self) -> dict[str, int]:
        """The number of photos and, for a tongue model, of missed and false tongues."""
        return {"photos": len(self.photos)} | self.scorer.count_outcomes(self.photos)

    def summarize_data(self) -> list[str]:
        """Return the summary of the data set, as lines."""
        samples = [photo.sample for photo in self.photos]
        notes = summarize_samples(samples, [photo.remarks for photo in self.photos])
        return self.scorer.describe_samples(samples) + notes

    def worst_first(self) -> list[PhotoScore]:
        """Return the photos' results, lowest score first."""
        return sorted(self.photos, key=lambda photo: [photo.scores[key] for key in self.scorer.ranking_keys])


def find_task_samples(
    info: ModelInfo, roots: Sequence[str | Path], layout: Layout | None = None
) -> list[Sample]:
    """Find the samples that a model can be scored on. Raises NoMasksError if there is no ground truth.

    Args:
        info: The model's interface, which selects masks, class directories or image pairs.
        roots: The data sets' directories.
        layout: The directories of photos and ground truth, if their names do not identify them.

    Returns:
        The samples.
    """
    return create_scorer(create_task(info)).find_samples(roots, layout)


def get_primary_metric(info: ModelInfo) -> str:
    """Return the key of a model's main score: "miou" or "top1" in %, or "psnr" in dB."""
    return create_scorer(create_task(info)).primary_metric


def evaluate(
    predictor: Predictor,
    samples: Sequence[Sample],
    workers: int | None = 1,
    track: Callable[[Iterator[PhotoScore]], Iterable[PhotoScore]] = iter,
) -> Evaluation:
    """Score a model at each photo's own size.

    Args:
        predictor: A `Predictor` of any task, or a `Segmenter`.
        samples: The result of `find_task_samples` or, for a tongue model, of `find_samples`.
        workers: The number of photos to process concurrently. None is one for each core.
        track: Wraps the iterator of results, to show progress.

    Returns:
        The results.
    """
    if not samples:
        raise TumambaError("`samples` is empty. Pass at least one photo with its ground truth.")
    scorer = create_scorer(predictor.task)
    return Evaluation(
        list(track(map_bounded(partial(scorer.score_photo, predictor), samples, workers))), scorer
    )
