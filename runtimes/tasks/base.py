"""The base class of the task objects."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..bundle.manifest import ModelInfo, Preprocessing
from ..errors import TumambaError, format_parameter
from ..images.decoding import PhotoSource
from ..images.preprocessing import compute_min_side, preprocess_photo, validate_image_shape

ModelFunction = Callable[[np.ndarray], Sequence[np.ndarray]]


class Task(ABC):
    """The steps before and after a model that takes one photo. Only the model's first output is used."""

    output_kinds: tuple[str, ...]
    """What `predict` writes by default."""

    def __init__(self, info: ModelInfo, preprocessing: Preprocessing | None = None) -> None:
        preprocessing = preprocessing or info.preprocessing
        if preprocessing is None:
            raise TumambaError(
                f"{info.name} records no preprocessing. Export it with {format_parameter('pixel_range')}."
            )
        if len(info.inputs) != 1:
            raise TumambaError(
                f"A {info.task} model takes one input, but {info.name} takes {len(info.inputs)}."
            )
        self.info, self.preprocessing = info, preprocessing
        self.input_shape, self.output_shape = info.inputs[0].shape, info.outputs[0].shape
        validate_image_shape(self.input_shape)
        self.input_size = self.input_shape[3], self.input_shape[2]
        self.min_side = compute_min_side(self.input_shape, preprocessing)
        """The `min_side` to decode photos with."""

    def preprocess(self, photo: PhotoSource) -> list[np.ndarray]:
        """Convert a photo to the model's inputs.

        Args:
            photo: A path, a file's bytes, a PIL image, or a uint8 RGB array.

        Returns:
            One float32 array.
        """
        return [preprocess_photo(photo, self.input_shape, self.preprocessing)]

    @abstractmethod
    def predict(self, model: ModelFunction, photo: PhotoSource) -> Any:
        """Run a model on a photo.

        Args:
            model: A runner for the model of `info`.
            photo: A path, a file's bytes, a PIL image, or a uint8 RGB array.

        Returns:
            The task's result.
        """

    def _run_model(self, model: ModelFunction, tensor: np.ndarray) -> np.ndarray:
        """The first batch item of the first output."""
        output = np.asarray(model(tensor)[0][0])
        if not np.isfinite(output).all():  # NaN would be read as class 0, or as no tongue
            raise TumambaError(f"{self.info.name} returned NaN or infinite values. Use its fp32 artifact.")
        return output

    def _create_shape_error(self, expected: str) -> TumambaError:
        return TumambaError(
            f"The first output of a {self.info.task} model must have shape {expected}, but {self.info.name} "
            f"returns {self.output_shape} for an input of {self.input_shape}."
        )

    def _get_labels(self, class_count: int) -> list[str]:
        if self.info.labels and len(self.info.labels) != class_count:
            raise TumambaError(
                f"{self.info.name} has {class_count} classes, but {format_parameter('labels')} has "
                f"{len(self.info.labels)} names. List one for each class, including any background class."
            )
        return self.info.labels or [str(index) for index in range(class_count)]
