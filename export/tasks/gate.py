"""The accuracy gate of a task that has a metric."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from ...runtimes import Predictor
from ...runtimes.bundle.manifest import ModelInfo, Score
from ...runtimes.errors import format_parameter
from ...runtimes.evaluation import evaluate, get_primary_metric
from ...runtimes.runner import Runner
from .inputs import Arrays, InputSet, ModelFunction


@dataclass(frozen=True)
class Criterion:
    """One measured condition on an artifact."""

    loss: float
    """A multiple of the limit: the artifact passes at 1 or less."""
    failure_message: str


@dataclass(frozen=True)
class GateResult:
    criteria: list[Criterion]
    score: Score
    miou: float | None = None
    """The artifact's `Artifact.miou`."""
    mask_agreement: float | None = None


class FunctionRunner(Runner):
    """Adapts the function `run` of the model described by `info` to the interface of a runner."""

    backend = runtime = ""

    def __init__(self, info: ModelInfo, run: ModelFunction) -> None:
        self.info, self.run = info, run

    def infer(self, inputs: list[np.ndarray]) -> Arrays:
        return self.run(*map(np.ascontiguousarray, inputs))


class MetricGate(ABC):
    """Compares artifacts with PyTorch by the task's metric. PyTorch's results are computed once.

    Args:
        info: The model's interface.
        run_reference: The model in PyTorch.
        input_set: Real inputs, with or without ground truth.
        max_drop: The allowed loss on the metric, or None for `default_max_drop`.
    """

    metric: ClassVar[str]
    scores_masks: ClassVar[bool] = False
    """Whether the metric is mIoU, which the manifest also stores under `miou` and `mask_agreement`."""
    default_max_drop: ClassVar[float]
    min_agreement_with_labels: ClassVar[float]
    """A weak model's score can survive wrong outputs, so agreement is required beside it."""
    non_native_count: ClassVar[int] = 4
    """Op-by-op evaluation is too slow for every input."""

    def __init__(
        self, info: ModelInfo, run_reference: ModelFunction, input_set: InputSet, max_drop: float | None
    ) -> None:
        self.info, self.run_reference, self.input_set = info, run_reference, input_set
        self.max_drop = self.default_max_drop if max_drop is None else max_drop

    def compute_score(self, run: ModelFunction) -> float:
        """Return the metric of `run` against the ground truth of `input_set.samples`."""
        evaluation = evaluate(Predictor(FunctionRunner(self.info, run)), self.input_set.samples)
        return evaluation.scores[get_primary_metric(self.info)]

    @abstractmethod
    def decode_output(self, output: np.ndarray) -> np.ndarray:
        """Reduce the model's first output to what `compute_agreement` compares, such as class indices."""

    @abstractmethod
    def compute_agreement(self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
        """Return the metric of the decoded outputs `actual`, with PyTorch's as the ground truth."""

    def adapt_to_search(self) -> None:  # noqa: B027
        """Adjust the limits to guide a search on few inputs. Never call it on the gate of a file."""

    def get_min_agreement(self) -> float:
        """Return the required agreement where no score is computed. It implies a loss within `max_drop`."""
        return 100 - self.max_drop

    def compute_agreement_loss(self, agreement: float, minimum: float) -> float:
        """Return the shortfall of `agreement` from perfect, as a multiple of the shortfall of `minimum`."""
        return _divide_by_limit(100 - agreement, 100 - minimum)

    @cached_property
    def reference_score(self) -> float | None:
        """PyTorch's score, if there is ground truth."""
        return self.compute_score(self.run_reference) if self.input_set.samples else None

    @cached_property
    def _expected(self) -> list[np.ndarray]:
        return [self.decode_output(self.run_reference(*arrays)[0]) for arrays in self.input_set.inputs]

    def measure(self, run: ModelFunction, is_native: bool, require_agreement: bool) -> GateResult:
        """Measure one executor of an artifact.

        Args:
            run: The executor's function.
            is_native: Whether it is fast enough to run on every input.
            require_agreement: Whether agreement is a criterion, because output error is not.

        Returns:
            The criteria, and the score against ground truth or else the agreement with PyTorch.
        """
        criteria, score, agreement, input_set = [], None, None, self.input_set
        if is_native and (reference := self.reference_score) is not None:
            value = self.compute_score(run)
            message = (
                f"It scores {value:.2f} {self.metric} against PyTorch's {reference:.2f} on {input_set}, "
                f"which loses more than {format_parameter('max_drop', self.max_drop)}."
            )
            criteria.append(Criterion(_divide_by_limit(reference - value, self.max_drop), message))
            score = self._create_score(self.metric, value, reference, input_set)
        if score is None or require_agreement:
            input_set = input_set if is_native else input_set.truncate(self.non_native_count)
            actual = [self.decode_output(run(*arrays)[0]) for arrays in input_set.inputs]
            agreement = self.compute_agreement(actual, self._expected[: len(actual)])
            minimum = self.min_agreement_with_labels if score else self.get_min_agreement()
            message = (
                f"It agrees with PyTorch at {agreement:.2f} {self.metric} on {input_set}, expected at least "
                f"{minimum:g}."
            )
            if require_agreement:
                criteria.append(Criterion(self.compute_agreement_loss(agreement, minimum), message))
            score = score or self._create_score(f"{self.metric} agreement", agreement, None, input_set)
        if not self.scores_masks:
            return GateResult(criteria, score)
        miou = None if score.reference is None else score.value
        return GateResult(criteria, score, miou, agreement if require_agreement else None)

    @staticmethod
    def _create_score(metric: str, value: float, reference: float | None, input_set: InputSet) -> Score:
        count, held_out = len(input_set.inputs), input_set.is_held_out
        return Score(metric=metric, value=value, reference=reference, sample_count=count, held_out=held_out)


def _divide_by_limit(value: float, limit: float) -> float:
    """`value / limit`, extended to limits of zero or less so that it exceeds 1 exactly if `value > limit`."""
    return 1 + round(value - limit, 9) / max(limit, 0.01)
