"""Sets of model inputs, and the loading of NumPy files into them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ...runtimes.bundle.manifest import TensorSpec
from ...runtimes.datasets import Sample
from ...runtimes.errors import TumambaError

Arrays = Sequence[np.ndarray]
ModelFunction = Callable[..., Arrays]

CALIBRATION_COUNT = 64


@dataclass(frozen=True)
class InputSet:
    """Inputs of one kind. Each has one array for each input of the model."""

    kind: str
    """Follows the count in the manifest, such as "held-out photos in 0..255"."""
    inputs: list[Arrays]
    samples: list[Sample] = field(default_factory=list)
    """The sample behind each input, if the data set has ground truth."""
    is_held_out: bool | None = False
    """Whether the model was neither trained nor calibrated on them. None if its training set is unknown."""

    def __str__(self) -> str:
        return f"{self.kind} ({len(self.inputs)})"

    def truncate(self, count: int) -> "InputSet":
        """Return the first `count` inputs."""
        return InputSet(self.kind, self.inputs[:count], self.samples[:count], self.is_held_out)


@dataclass(frozen=True)
class TaskData:
    """The user's data, divided."""

    calibration: InputSet
    evaluation: InputSet


def load_array_files(paths: Sequence[Path], specs: Sequence[TensorSpec], evaluation_count: int) -> TaskData:
    """Shuffle NumPy files and divide them, three quarters for calibration.

    Args:
        paths: .npy files of one input each, or .npz files with the model's inputs in order.
        specs: The model's inputs.
        evaluation_count: The maximum number of evaluation inputs.

    Returns:
        Both parts. They overlap only if there is one file.
    """
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths)).tolist()]
    boundary = min(CALIBRATION_COUNT, max(1, len(paths) * 3 // 4))
    inputs = [_load_arrays(path, specs) for path in paths[: boundary + evaluation_count]]
    calibration = InputSet("calibration arrays", inputs[:boundary])
    if len(inputs) == boundary:
        return TaskData(calibration, calibration)
    return TaskData(calibration, InputSet("arrays not used for calibration", inputs[boundary:], [], None))


def _load_arrays(path: Path, specs: Sequence[TensorSpec]) -> Arrays:
    try:
        loaded = np.load(path)
        arrays = [loaded] if isinstance(loaded, np.ndarray) else list(loaded.values())
    except (ValueError, EOFError, BadZipFile) as error:
        raise TumambaError(f"{path} is not a NumPy array file ({error}). Save it again.") from error
    if len(arrays) != len(specs) or any(
        array.shape not in (spec.shape, spec.shape[1:]) for array, spec in zip(arrays, specs, strict=True)
    ):
        raise TumambaError(
            f"{path} has shapes {[array.shape for array in arrays]}, expected "
            f"{[spec.shape for spec in specs]}. Save one input in each .npy, or all in order in each .npz."
        )
    inputs = []
    for array, spec in zip(arrays, specs, strict=True):
        if array.dtype.kind not in ("biu" if spec.dtype == "int64" else "biuf"):
            raise TumambaError(f"{path} has dtype {array.dtype} for {spec.name!r}, expected {spec.dtype}.")
        if not np.isfinite(array).all():
            raise TumambaError(f"{path} contains NaN or infinity. Remove it or save it again.")
        inputs.append(np.broadcast_to(array, spec.shape).astype(spec.dtype, order="C"))
    return inputs
