"""Image classification."""

import math
from dataclasses import dataclass

import numpy as np

from ..bundle.manifest import ModelInfo
from ..images.decoding import PhotoSource
from .base import ModelFunction, Task


@dataclass(frozen=True, eq=False)
class Classification:
    """One photo's top class."""

    index: int
    label: str
    """The class's name, or its index as text if the model has no labels."""
    score: float
    """The class's probability, in 0..1."""
    scores: np.ndarray
    """Every class's probability."""


class ClassificationTask(Task):
    """The output is (batch, classes): logits or probabilities. A single value is the logit of class 1."""

    output_kinds = ("predictions",)

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape = self.output_shape
        if shape[:1] != self.input_shape[:1] or math.prod(shape[1:]) != max(shape[1:], default=1):
            raise self._create_shape_error("(batch, classes)")
        self.class_count = max(2, math.prod(shape[1:]))
        self.labels = self._get_labels(self.class_count)

    def predict(self, model: ModelFunction, photo: PhotoSource) -> Classification:
        scores = _compute_probabilities(self._run_model(model, *self.preprocess(photo)))
        index = int(scores.argmax())
        return Classification(index, self.labels[index], float(scores[index]), scores)


def _compute_probabilities(output: np.ndarray) -> np.ndarray:
    values = output.astype(np.float64).ravel()
    if len(values) == 1:
        values = np.append(0, values)
    elif values.min() >= 0 and abs(values.sum() - 1) < 0.02:  # The model ends in a softmax.
        return values / values.sum()
    exponentials = np.exp(values - values.max())
    return exponentials / exponentials.sum()
