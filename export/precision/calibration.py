"""Activation statistics, collected by running a target's fp32 model."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from .graph import Dataset, PrecisionGraph, TensorId

ChannelKey = tuple[TensorId, int | None]
"""A tensor and its channel axis. None treats the whole tensor as one channel."""


@dataclass
class ChannelStatistics:
    """One value for each channel. The range from `minimum` to `maximum` always includes zero."""

    shape: tuple[int, ...]
    axis: int | None
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray
    count: int = 0
    """The number of values seen in each channel."""

    @property
    def peak(self) -> np.ndarray:
        return np.maximum(-self.minimum, self.maximum)

    def broadcast(self, values: np.ndarray) -> np.ndarray:
        """Return one value for each channel in a shape that broadcasts against the tensor."""
        shape = [1] * len(self.shape)
        shape[self.axis or 0] = -1
        return values.astype(np.float32).reshape(shape)


def collect_statistics(
    graph: PrecisionGraph, keys: Collection[ChannelKey], dataset: Dataset
) -> dict[ChannelKey, ChannelStatistics]:
    """Measure tensors over a data set.

    Args:
        graph: The model to run.
        keys: The tensors to measure, each with its channel axis.
        dataset: The calibration inputs.

    Returns:
        The statistics of each key, or an empty dict if `dataset` is empty.
    """
    axes_by_tensor: dict[TensorId, list[int | None]] = defaultdict(list)
    for tensor, axis in keys:
        axes_by_tensor[tensor].append(axis)
    statistics: dict[ChannelKey, ChannelStatistics] = {}
    for tensor, value in graph.trace(axes_by_tensor, dataset) if keys and dataset else ():
        for axis in axes_by_tensor[tensor]:
            rows = value.reshape(1, -1) if axis is None else np.moveaxis(value, axis, 0)
            other_axes = tuple(range(1, rows.ndim))
            if (tensor, axis) not in statistics:
                minimum, maximum, mean, mean_square = np.zeros((4, len(rows)))
                statistics[tensor, axis] = ChannelStatistics(
                    value.shape, axis, minimum, maximum, mean, mean_square
                )
            total = statistics[tensor, axis]
            total.minimum = np.fmin(total.minimum, rows.min(other_axes, initial=0))
            total.maximum = np.fmax(total.maximum, rows.max(other_axes, initial=0))
            total.count += value.size // len(rows)
            if axis is not None:
                total.mean += rows.mean(other_axes) / len(dataset)
                total.mean_square += np.square(rows).mean(other_axes) / len(dataset)
    return statistics


def measure_clipping_errors(
    graph: PrecisionGraph,
    candidates: Mapping[object, tuple[TensorId, np.ndarray | float, np.ndarray]],
    dataset: Dataset,
) -> dict[object, np.ndarray]:
    """Measure what clipping tensors at several bounds would cost.

    Args:
        graph: The model to run.
        candidates: For any key: a tensor, a divisor that broadcasts against it, and the bounds to try.
        dataset: The calibration inputs.

    Returns:
        For each key, the mean squared error of clipping the divided tensor at each bound.
    """
    keys_by_tensor: dict[TensorId, list[object]] = defaultdict(list)
    for key, (tensor, _, _) in candidates.items():
        keys_by_tensor[tensor].append(key)
    errors = {key: np.zeros(len(bounds)) for key, (_, _, bounds) in candidates.items()}
    for tensor, value in graph.trace(keys_by_tensor, dataset) if candidates else ():
        for key in keys_by_tensor[tensor]:
            _, divisor, bounds = candidates[key]
            magnitudes = np.abs(value / divisor)
            excess = (magnitudes[magnitudes > bounds.min()] - bounds[:, None].astype(np.float32)).clip(0)
            errors[key] += np.square(excess).sum(1) / value.size / len(dataset)
    return errors
