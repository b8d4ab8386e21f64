"""The output comparison that export and devices share, and a bundle's check tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import TumambaError
from .manifest import Artifact, Manifest, TensorSpec

MAX_TOLERANCE = 0.3
"""Caps every artifact's tolerance. An all-zero output has error 1."""
# Runtimes approximate sigmoid, tanh and erf to about this absolute error, however small the result is.
ABSOLUTE_ALLOWANCE = 3e-7
# Large float32 values are integers through rounding alone.
MAX_DISCRETE_VALUE = 1 << 20
MIN_COUNT_FOR_TIE = 10


def compute_relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Compute the relative L2 error of whole tensors. Use `compute_output_error` to accept a model's outputs.

    Args:
        actual: The tensors under test.
        expected: The reference tensors.

    Returns:
        The maximum over the tensors; infinity for a non-finite value or a shape mismatch.
    """
    errors = []
    for tensor, reference in zip(actual, expected, strict=True):
        if tensor.shape != reference.shape or not (
            np.isfinite(tensor).all() and np.isfinite(reference).all()
        ):
            return math.inf
        reference = reference.astype(np.float64)
        errors.append(
            float(np.linalg.norm(tensor - reference)) / max(float(np.linalg.norm(reference)), 1e-30)
        )
    return max(errors)


def compute_output_error(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], scales: Sequence[np.ndarray] = ()
) -> float:
    """Compare a model's outputs with reference outputs, each output and each channel on its own scale.

    An output's error is the larger of its relative L2 error and, for each index of each axis, the RMS
    difference of that slice divided by the slice's scale. If both tensors contain only integers, the error
    is at most their disagreement rate.

    Args:
        actual: The outputs under test.
        expected: The reference outputs.
        scales: For each output, the slices' scales, ordered by axis and then by index. If empty, slices
            are not compared.

    Returns:
        The maximum over the outputs; infinity for a non-finite value or a shape mismatch.
    """
    if len(actual) != len(expected):
        return math.inf
    errors = []
    for index, (output, reference) in enumerate(zip(actual, expected, strict=True)):
        error = compute_relative_error([output], [reference])
        if 0 < error < math.inf:
            output, reference = output.astype(np.float64), reference.astype(np.float64)
            if scales:
                allowance = ABSOLUTE_ALLOWANCE * min(1.0, math.sqrt(np.square(reference).mean()))
                slice_errors = (compute_slice_rms(output - reference) - allowance) / scales[index]
                error = float(slice_errors.max(initial=error))
            if is_discrete(reference) and is_discrete(output):
                error = min(error, _compute_disagreement(output, reference))
        errors.append(error)
    return max(errors)


def compute_slice_rms(tensor: np.ndarray) -> np.ndarray:
    """Compute the root mean square of every slice that fixes one index of one axis.

    Args:
        tensor: A non-empty array.

    Returns:
        `sum(tensor.shape)` values, ordered by axis and then by index.
    """
    squares, axes = np.square(tensor, dtype=np.float64), range(tensor.ndim)
    means = [squares.mean(tuple(other for other in axes if other != axis)) for axis in axes]
    return np.sqrt(np.concatenate([np.empty(0), *means]))


def is_discrete(tensor: np.ndarray) -> bool:
    """Test whether a tensor could hold class indices, a binary mask or counts.

    Args:
        tensor: An array of any dtype.

    Returns:
        True if every value is an integer of magnitude below MAX_DISCRETE_VALUE.
    """
    return bool(((tensor == np.rint(tensor)) & (np.abs(tensor) < MAX_DISCRETE_VALUE)).all())


def _compute_disagreement(actual: np.ndarray, expected: np.ndarray) -> float:
    """Mismatches for each non-modal expected value, so that an empty mask never agrees with a sparse one."""
    non_modal_count = expected.size - int(np.unique(expected, return_counts=True)[1].max())
    mismatch_count = int(np.count_nonzero(actual != expected))
    if non_modal_count >= MIN_COUNT_FOR_TIE:
        mismatch_count -= 1  # Rounding may resolve one tie either way.
    return mismatch_count / (non_modal_count or expected.size)


@dataclass(frozen=True)
class DeviceCheck:
    """One artifact's check: it passes if `compute_error(runner(*inputs)) <= tolerance`."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    scales: list[np.ndarray]
    tolerance: float

    def compute_error(self, actual: Sequence[np.ndarray]) -> float:
        """Compare a device's outputs with the expected ones.

        Args:
            actual: The device's outputs for `inputs`, in PyTorch's axis order.

        Returns:
            Their `compute_output_error`.
        """
        return compute_output_error(actual, self.outputs, self.scales)


def read_device_check(bundle: Path, manifest: Manifest, artifact: Artifact) -> DeviceCheck:
    """Read everything that is needed to check one artifact on a device.

    Args:
        bundle: The bundle directory.
        manifest: The bundle's manifest.
        artifact: One of `manifest.artifacts`.

    Returns:
        The check, whose tolerance is at most MAX_TOLERANCE.
    """
    check = manifest.check
    scale_specs = [TensorSpec(name=spec.name, shape=(sum(spec.shape),)) for spec in manifest.outputs]
    return DeviceCheck(
        _read_tensors(bundle, check.inputs, manifest.inputs),
        _read_tensors(bundle, artifact.check_outputs or check.outputs, manifest.outputs),
        _read_tensors(bundle, check.scales, scale_specs),
        min(artifact.tolerance, MAX_TOLERANCE),
    )


def read_check(bundle: Path, manifest: Manifest) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Read a bundle's check tensors.

    Args:
        bundle: The bundle directory.
        manifest: The bundle's manifest.

    Returns:
        The check inputs, and PyTorch's outputs for them.
    """
    return (
        _read_tensors(bundle, manifest.check.inputs, manifest.inputs),
        _read_tensors(bundle, manifest.check.outputs, manifest.outputs),
    )


def write_tensors(directory: Path, file_names: Sequence[str], tensors: Sequence[np.ndarray]) -> None:
    """Write tensors in the format of a bundle's check files.

    Args:
        directory: The destination directory.
        file_names: One name for each tensor.
        tensors: Integer tensors are written as int64, and all others as float32.
    """
    for file_name, tensor in zip(file_names, tensors, strict=True):
        (directory / file_name).write_bytes(
            tensor.astype("<i8" if tensor.dtype.kind == "i" else "<f4").tobytes()
        )


def _read_tensors(bundle: Path, file_names: Sequence[str], specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    tensors = []
    for file_name, spec in zip(file_names, specs, strict=False):
        values = np.fromfile(bundle / file_name, np.dtype(spec.dtype).newbyteorder("<"))
        if values.size != math.prod(spec.shape):
            raise TumambaError(
                f"{bundle / file_name} has the wrong size: {values.size} values, expected "
                f"{math.prod(spec.shape)}. Copy or export the bundle again."
            )
        tensors.append(values.reshape(spec.shape))
    return tensors
