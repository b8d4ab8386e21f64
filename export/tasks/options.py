"""Validate what the user states about a model, and select its task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_args

import msgspec
from torch import nn

from ...models import TongueNet
from ...models.torch_runner import get_model_info
from ...runtimes.bundle.manifest import (
    Fit,
    Interpolation,
    ModelInfo,
    Normalization,
    Preprocessing,
    TensorSpec,
)
from ...runtimes.datasets import read_labels
from ...runtimes.errors import TumambaError, format_parameter
from .classification import ClassificationTask
from .restoration import RestorationTask
from .segmentation import SegmentationTask
from .tensors import USUAL_PIXEL_RANGES, TensorTask, create_range_error, is_image_input
from .tongue import TongueTask

TASK_CLASSES: dict[str, type[TensorTask]] = {
    "tensors": TensorTask,
    "classification": ClassificationTask,
    "segmentation": SegmentationTask,
    "restoration": RestorationTask,
}
RESIZE_OPTIONS = ("fit", "crop_fraction", "interpolation")
# A restored image is read in the input's pixel range, which normalization would make ambiguous.
UNUSED_OPTIONS = {"tensors": ("labels",), "restoration": ("labels", "mean", "std", *RESIZE_OPTIONS)}


@dataclass(frozen=True)
class TaskOptions:
    """The arguments of `export_model` that describe the model's input and output. None means not stated."""

    task: str | None = None
    labels: Sequence[str] | str | Path | None = None
    fit: str | None = None
    crop_fraction: float | None = None
    interpolation: str | None = None
    pixel_range: Sequence[float] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def list_stated_names(self) -> list[str]:
        """Return the names of the options that are not None."""
        return [option.name for option in fields(self) if getattr(self, option.name) is not None]


def validate_model(module: nn.Module, inputs: list[TensorSpec], options: TaskOptions) -> None:
    """Reject inputs and options that contradict what a built-in network says of itself.

    Args:
        module: The model.
        inputs: The example inputs' specifications.
        options: The stated options.
    """
    if not isinstance(module, TongueNet):
        return
    names = options.list_stated_names()
    if tuple(options.pixel_range or ()) == (0, 255):
        names.remove("pixel_range")
    if names:
        parameters = ", ".join(map(format_parameter, names))
        raise TumambaError(f"A tongue model defines its own task and preprocessing. Remove {parameters}.")
    actual, expected = (
        [f"{spec.dtype} {spec.shape}" for spec in specs] for specs in (inputs, get_model_info(module).inputs)
    )
    if actual != expected:
        raise TumambaError(f"This model takes one input of {expected[0]}, not {', '.join(actual)}.")


def create_normalization(options: TaskOptions, first_input: TensorSpec) -> Normalization | None:
    """Validate `mean` and `std`.

    Args:
        options: The stated options.
        first_input: The input that is normalized.

    Returns:
        None if neither is stated.
    """
    if options.mean is None and options.std is None:
        return None
    mean = [0.0] if options.mean is None else [*map(float, options.mean)]
    std = [1.0] if options.std is None else [*map(float, options.std)]
    names = f"{format_parameter('mean')} and {format_parameter('std')}"
    if first_input.dtype != "float32":
        raise TumambaError(f"{names} need a float32 first input, not {first_input.dtype}.")
    channel_count = first_input.shape[1] if len(first_input.shape) > 1 else 1
    if {len(mean), len(std)} - {1, channel_count} or min(std) <= 0 or not math.isfinite(sum(mean + std)):
        raise TumambaError(f"{names} each take 1 or {channel_count} values, and std must be positive.")
    return Normalization(mean=mean, std=std)


def create_task(
    module: nn.Module, info: ModelInfo, options: TaskOptions, max_drop: float | None
) -> TensorTask:
    """Select the task of a model.

    Args:
        module: The model.
        info: Its interface as plain tensors.
        options: The stated options.
        max_drop: The allowed loss on the task's metric, or None for the task's default.

    Returns:
        The task, whose `info` includes the preprocessing.
    """
    if isinstance(module, TongueNet):
        return TongueTask(get_model_info(module), max_drop)
    task_name = options.task or "tensors"
    if task_name not in TASK_CLASSES:
        choices = ", ".join(TASK_CLASSES)
        raise TumambaError(f"Unknown {format_parameter('task', task_name)}. Choose from {choices}.")
    for name in options.list_stated_names():
        if name in UNUSED_OPTIONS.get(task_name, ()):
            raise TumambaError(
                f"{format_parameter(name)} does not apply to {format_parameter('task', task_name)}."
            )
    info = msgspec.structs.replace(
        info, task=task_name, labels=_read_labels(options), preprocessing=_create_preprocessing(info, options)
    )
    return TASK_CLASSES[task_name](info, max_drop)


def _read_labels(options: TaskOptions) -> list[str]:
    if isinstance(options.labels, str | Path):
        return read_labels(Path(options.labels))
    return [*map(str, options.labels or ())]


def _create_preprocessing(info: ModelInfo, options: TaskOptions) -> Preprocessing | None:
    resize_options = {
        name: getattr(options, name) for name in RESIZE_OPTIONS if name in options.list_stated_names()
    }
    pixel_range = _get_pixel_range(info, options)
    if pixel_range is None:
        if options.task not in (None, "tensors") or resize_options:
            raise create_range_error(f"{format_parameter(next(iter(resize_options), 'task'))} needs")
        return None
    if options.crop_fraction is not None and options.fit != "crop":
        raise TumambaError(f"{format_parameter('crop_fraction')} needs {format_parameter('fit', 'crop')}.")
    for name, choices in (("fit", get_args(Fit)), ("interpolation", get_args(Interpolation))):
        if resize_options.get(name, choices[0]) not in choices:
            value = format_parameter(name, resize_options[name])
            raise TumambaError(f"Unknown {value}. Choose from {', '.join(choices)}.")
    if not 0 < resize_options.get("crop_fraction", 1) <= 1:
        raise TumambaError(f"{format_parameter('crop_fraction')} must be above 0 and at most 1.")
    return Preprocessing(pixel_range=pixel_range, **resize_options)


def _get_pixel_range(info: ModelInfo, options: TaskOptions) -> tuple[float, float] | None:
    if options.pixel_range is not None:
        values = [*map(float, options.pixel_range)]
        if len(values) != 2 or values[0] == values[1] or not math.isfinite(sum(values)):
            raise TumambaError(
                f"Invalid {format_parameter('pixel_range', options.pixel_range)}: expected the values of "
                "black and white, such as 0,1 or 0,255."
            )
        if info.inputs[0].dtype != "float32":
            raise TumambaError(f"{format_parameter('pixel_range')} needs a float32 first input.")
        return values[0], values[1]
    if info.normalization and is_image_input(info.inputs[:1]):
        return USUAL_PIXEL_RANGES[max(*info.normalization.mean, *info.normalization.std) > 1]
    return None
