"""The task of a model with plain tensors, and the base class of every other task."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import fx

from ...runtimes.bundle.manifest import ModelInfo, TensorSpec
from ...runtimes.datasets import Sample, find_unlabeled_samples
from ...runtimes.errors import NoMasksError, TumambaError, format_parameter
from ...runtimes.images.decoding import find_photos
from ...runtimes.images.preprocessing import preprocess_photo
from ...runtimes.splits import split_for_calibration
from .gate import MetricGate
from .inputs import CALIBRATION_COUNT, Arrays, InputSet, ModelFunction, TaskData, load_array_files
from .synthetic import generate_image, generate_noise_like

USUAL_PIXEL_RANGES = ((0.0, 1.0), (0.0, 255.0))
EVALUATION_KINDS = {
    True: "held-out photos",
    None: "photos not used for calibration",
    False: "training or calibration photos",
}


def is_image_input(specs: list[TensorSpec]) -> bool:
    """Return whether `specs` is a single float input of shape (batch, 1 or 3, height, width)."""
    first, *others = specs
    return not others and first.dtype == "float32" and len(first.shape) == 4 and first.shape[1] in (1, 3)


def create_range_error(subject: str) -> TumambaError:
    """Return the error for an unstated pixel range. `subject` says what needs it, and ends in the verb."""
    return TumambaError(
        f"{subject} the model's input range. Pass {format_parameter('pixel_range', (0, 1))} or "
        f"{format_parameter('pixel_range', (0, 255))}, or the {format_parameter('mean')} and "
        f"{format_parameter('std')} used in training."
    )


class TensorTask:
    """Supplies the inputs that an export is verified and calibrated on, and its accuracy gate.

    Args:
        info: The model's interface.
        max_drop: The allowed loss on the task's metric, or None for the task's default.
    """

    evaluation_count: ClassVar[int] = 8

    def __init__(self, info: ModelInfo, max_drop: float | None = None) -> None:
        self.info, self.max_drop = info, max_drop

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        """The stated values of black and white in the first input."""
        return self.info.preprocessing.pixel_range if self.info.preprocessing else None

    def generate_inputs(self, example: Arrays, seed: int = 0) -> InputSet:
        """Generate inputs in the stated range, or else in the range of the example.

        Args:
            example: The traced input.
            seed: Selects the values.

        Returns:
            Inputs that differ from `example`. The first becomes the bundle's check input.
        """
        rng = np.random.default_rng(seed)
        inputs = [[generate_noise_like(array, rng) for array in example] for _ in range(2)]
        if self.pixel_range is None:
            return InputSet("noise distributed like the example input", [*inputs])
        for index, arrays in enumerate(inputs):
            arrays[0] = generate_image(arrays[0].shape, self.pixel_range, rng, smooth=index == 0)
        return InputSet("noise in {:g}..{:g}".format(*self.pixel_range), [*inputs])

    def generate_other_scales(self, example: Arrays) -> list[InputSet]:
        """Generate an input at each usual scale that the model might take, unless its range is stated.

        Args:
            example: The traced input.

        Returns:
            One set for each scale other than the example's.
        """
        floats = [array for array in example if array.dtype.kind == "f"]
        if self.pixel_range or not floats:
            return []
        rng, low, high = np.random.default_rng(1), floats[0].min(), floats[0].max()
        scales = {
            f"noise in 0..{white:g}": [generate_image(x.shape, (0, white), rng, False) for x in example]
            for _, white in USUAL_PIXEL_RANGES
            if not (low >= 0 and white / 2 < high <= white)
        }
        if (low >= 0 and high > low) or not 0.5 < (floats[0].std() or 1) < 2:
            scales["unit normal noise"] = [rng.standard_normal(x.shape, np.float32) for x in example]
        return [
            InputSet(
                kind, [[new if x.dtype.kind == "f" else x for new, x in zip(arrays, example, strict=True)]]
            )
            for kind, arrays in scales.items()
        ]

    def load_data(self, directory: Path) -> TaskData:
        """Load the user's NumPy files or, if there are none, photos.

        Args:
            directory: The `data` argument of the export.

        Returns:
            The calibration and evaluation inputs.
        """
        if array_paths := sorted(directory.rglob("[!.]*.np[yz]")):
            return load_array_files(array_paths, self.info.inputs, self.evaluation_count)
        return self.load_photos(directory)

    def load_photos(self, directory: Path) -> TaskData:
        """Divide the photos under `directory` by the shared split rule, and preprocess them."""
        if not find_photos([directory]):
            raise TumambaError(
                f"{directory} has no photos or .npy files. Pass real inputs as {format_parameter('data')}."
            )
        if not is_image_input(self.info.inputs):
            raise TumambaError(
                "Photos need a model with one input of shape (batch, 1 or 3, height, width), and this one "
                f"takes {[spec.shape for spec in self.info.inputs]}. Pass .npy files instead."
            )
        if self.pixel_range is None:
            raise create_range_error(f"The photos in {directory} need")
        try:
            samples, has_ground_truth = self.find_samples(directory), True
        except NoMasksError:
            samples, has_ground_truth = find_unlabeled_samples([directory]), False
        split = split_for_calibration(samples, self.info.training_digests, CALIBRATION_COUNT)
        evaluation = split.evaluation[: self.evaluation_count]
        is_held_out = split.is_held_out if set(evaluation).isdisjoint(split.calibration) else False
        suffix = " in {:g}..{:g}".format(*self.pixel_range)

        def load_part(kind: str, part: list[Sample], is_held_out: bool | None) -> InputSet:
            inputs = [self.preprocess_photo(sample.photo) for sample in part]
            return InputSet(kind + suffix, inputs, part if has_ground_truth else [], is_held_out)

        return TaskData(
            load_part("calibration photos", split.calibration, False),
            load_part(EVALUATION_KINDS[is_held_out], evaluation, is_held_out),
        )

    def find_samples(self, directory: Path) -> list[Sample]:
        """Find the photos under `directory` with their ground truth. Raises NoMasksError if there is none."""
        raise NoMasksError("A model of plain tensors has no ground truth.")

    def preprocess_photo(self, path: Path) -> Arrays:
        """Convert the photo at `path` to the model's input."""
        assert self.info.preprocessing
        return [preprocess_photo(path, self.info.inputs[0].shape, self.info.preprocessing)]

    def validate_graph(self, graph: fx.GraphModule) -> None:
        """Raise TumambaError if the task's postprocessing would misread the outputs of the captured graph."""

    def create_gate(self, run_reference: ModelFunction, input_set: InputSet) -> MetricGate | None:
        """Create the accuracy gate for a set of real inputs.

        Args:
            run_reference: The model in PyTorch.
            input_set: One part of the result of `load_data`.

        Returns:
            None if the task has no metric, so that output error alone decides.
        """
        return None
