"""The scale on which each slice of an output is judged.

No axis is known to hold the channels, so every index of every axis is a slice. A slice's scale starts as its
own RMS. It is raised only where a small value does not indicate a small unit of measure.
"""

from collections.abc import Callable

import numpy as np

from ...runtimes.bundle.check import compute_slice_rms

# A slice of at least this fraction of the output's RMS also counts in the output's L2 error. Its own limit is
# wider, because rounding errors concentrate in some rows or channels of a correct file.
VISIBLE_FRACTION = 1 / 8
VISIBLE_MARGIN = 4
# The RMS of fewer elements may be small by chance, like one logit among a thousand.
MIN_SLICE_SIZE = 16
MIN_GAP_RATIO = 8
MAX_GAP_PROBABILITY = 1e-4
# A slice with this fraction of exact zeros is a unit that is switched off.
INACTIVE_FRACTION = 0.9
# Relative float32 noise up to which a slice counts as well-conditioned, and from which it is only noise.
MAX_RELATIVE_NOISE = 1e-5
CANCELLATION_NOISE = 1e-2


def compute_slice_scales(outputs: np.ndarray, measure_noise: Callable[[], np.ndarray]) -> np.ndarray:
    """Compute the `scales` of `compute_output_error` for one output.

    Args:
        outputs: PyTorch's output for several inputs, stacked along a new first axis.
        measure_noise: Returns the change of one output under an input perturbation of float32 rounding size.
            It is called only if a slice is much smaller than the output.

    Returns:
        A positive scale for each slice of `outputs[0]`, ordered by axis and then by index.
    """
    outputs = outputs.astype(np.float64)
    overall = float(np.sqrt(np.square(outputs).mean())) or 1.0
    per_axis = [_compute_axis_scales(outputs, axis, overall) for axis in range(1, outputs.ndim)]
    scales = np.concatenate([np.empty(0), *per_axis])
    if (scales < VISIBLE_FRACTION * overall).any():
        noise = np.nan_to_num(compute_slice_rms(measure_noise()), nan=0, posinf=0)
        floor = np.where(noise > CANCELLATION_NOISE * scales, overall, noise / MAX_RELATIVE_NOISE)
        scales = np.maximum(scales, np.minimum(floor, overall))
    return np.where(scales < VISIBLE_FRACTION * overall, scales, VISIBLE_MARGIN * scales)


def _compute_axis_scales(outputs: np.ndarray, axis: int, overall: float) -> np.ndarray:
    other_axes = tuple(other for other in range(outputs.ndim) if other != axis)
    rms = np.sqrt(np.square(outputs).mean(other_axes))
    scales = rms if outputs[0].size >= MIN_SLICE_SIZE * len(rms) else _cluster_by_gaps(rms)
    zero_fraction = (outputs == 0).mean(other_axes)
    is_probability = (outputs.min(other_axes) >= 0) & (outputs.max(other_axes) <= 1)
    # Probabilities share a unit, and so do rectified values: one that is near zero is only inactive.
    floors = [
        _compute_group_floor(rms, is_member, overall) for is_member in (is_probability, zero_fraction > 0)
    ]
    return np.stack([scales, *floors, (zero_fraction >= INACTIVE_FRACTION) * overall]).max(0)


def _compute_group_floor(rms: np.ndarray, is_member: np.ndarray, overall: float) -> np.ndarray:
    largest = float(rms[is_member].max(initial=0))
    return is_member * (largest if largest >= VISIBLE_FRACTION * overall else largest / VISIBLE_MARGIN)


def _cluster_by_gaps(magnitudes: np.ndarray) -> np.ndarray:
    """Raise each magnitude to the largest of its cluster. Only a gap too wide for chance ends a cluster."""
    ascending = np.unique(magnitudes[magnitudes > 0])
    if not len(ascending):
        return magnitudes
    # Among draws from one distribution, the k smallest lie r times below the rest with probability r ** -k.
    log_gaps = np.diff(np.log(ascending))
    counts_below = np.searchsorted(np.sort(magnitudes[magnitudes > 0]), ascending[:-1], side="right")
    is_boundary = (log_gaps >= np.log(MIN_GAP_RATIO)) & (
        counts_below * log_gaps >= -np.log(MAX_GAP_PROBABILITY)
    )
    maxima = ascending[np.append(is_boundary, True)]
    return maxima[np.searchsorted(maxima, magnitudes)]
