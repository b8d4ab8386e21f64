"""PyTorch's outputs for a set of inputs, and the comparison of an artifact's outputs with them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from ...runtimes.bundle.check import ABSOLUTE_ALLOWANCE, compute_output_error, compute_slice_rms
from ...runtimes.errors import TumambaError
from ..graph.dynamic_axes import resize_tensor
from ..tasks.inputs import Arrays, InputSet, ModelFunction
from .scales import MIN_SLICE_SIZE, compute_slice_scales

Shapes = Sequence[tuple[int, ...]]

ROUNDING_PERTURBATION = 2e-7
SMALL_PROBABILITY = 1e-2


def perturb_inputs(inputs: Arrays, magnitude: float) -> Arrays:
    """Multiply each float element of `inputs` by 1 + `magnitude` * a seeded normal value."""
    rng = np.random.default_rng(0)
    return [
        np.asarray(x * (1 + magnitude * rng.standard_normal(x.shape)), x.dtype) if x.dtype.kind == "f" else x
        for x in inputs
    ]


class OutputReference:
    """Expected outputs for inputs that the model is meant to take. Channels are pooled over the inputs.

    Args:
        run_reference: The model in PyTorch.
        input_set: The inputs.
    """

    def __init__(self, run_reference: ModelFunction, input_set: InputSet) -> None:
        self.run_reference, self.input_set = run_reference, input_set
        self._resized: dict[object, OutputReference] = {}
        self.expected = [run_reference(*arrays) for arrays in input_set.inputs]
        if not all(np.isfinite(output).all() for outputs in self.expected for output in outputs):
            raise TumambaError(
                f"The model returns NaN or infinity in PyTorch itself, on {input_set}. Check its weights and "
                "its input range."
            )

    def resize_inputs(self, shapes: Shapes, count: int) -> "OutputReference":
        """Return the reference for the first `count` inputs, tiled or cropped to `shapes`. It is cached."""
        if (key := (tuple(shapes), count)) not in self._resized:
            inputs: list[Arrays] = [
                [
                    x if x.shape == shape else resize_tensor(torch.from_numpy(x), shape).numpy()
                    for x, shape in zip(arrays, shapes, strict=True)
                ]
                for arrays in self.input_set.inputs[:count]
            ]
            kind = f"{self.input_set.kind}, at {'x'.join(map(str, shapes[0]))}"
            self._resized[key] = OutputReference(self.run_reference, InputSet(kind, inputs))
        return self._resized[key]

    @cached_property
    def _perturbed_outputs(self) -> Arrays:
        return self.run_reference(*perturb_inputs(self.input_set.inputs[0], ROUNDING_PERTURBATION))

    @cached_property
    def scales(self) -> list[np.ndarray | None]:
        """Each output's slice scales. None for an output that is empty or whose shape depends on the data."""
        return [self._compute_scales(index) for index in range(len(self.expected[0]))]

    def _compute_scales(self, index: int) -> np.ndarray | None:
        column = [outputs[index] for outputs in self.expected]
        if not column[0].size or len({output.shape for output in column}) > 1:
            return None

        def measure_noise() -> np.ndarray:
            perturbed = self._perturbed_outputs[index]
            return (perturbed if perturbed.shape == column[0].shape else column[0]) - column[0]

        return compute_slice_scales(np.stack(column), measure_noise)

    def get_check_scales(self) -> list[np.ndarray]:
        """Return the scales for the first input alone, as a bundle stores them."""
        return [
            np.full(sum(output.shape), np.inf, np.float32)
            if scales is None
            else np.maximum(scales, compute_slice_rms(output)).clip(1e-30).astype(np.float32)
            for scales, output in zip(self.scales, self.expected[0], strict=True)
        ]

    def compute_errors(self, run: ModelFunction) -> list[float]:
        """Run an executor on every input.

        Args:
            run: The executor's function.

        Returns:
            The error of each output.
        """
        actual = [run(*arrays) for arrays in self.input_set.inputs]
        columns = zip(zip(*actual, strict=True), zip(*self.expected, strict=True), self.scales, strict=True)
        return [_compute_pooled_error(*column) for column in columns]


def _compute_pooled_error(actual: Arrays, expected: Arrays, scales: np.ndarray | None) -> float:
    if scales is None or any(x.shape != expected[0].shape for x in actual):
        return compute_output_error(actual, expected)
    stacked, actual_stack = np.stack(expected), np.stack(actual)
    if stacked.min() >= 0 and stacked.max() <= 1:
        # A trained model's probabilities on noise may all be too small for a runtime's sigmoid to resolve.
        is_unresolved = (np.abs(actual_stack - stacked) <= ABSOLUTE_ALLOWANCE) & (stacked < SMALL_PROBABILITY)
        actual_stack = np.where(is_unresolved, stacked, actual_stack)
    # The stacking axis has one slice for each input, which keeps a single bad input visible.
    input_scales = compute_slice_rms(stacked.reshape(len(stacked), -1))[: len(stacked)]
    floor = 0 if expected[0].size >= MIN_SLICE_SIZE else input_scales.max()
    input_scales = np.where(input_scales > floor, input_scales, input_scales.max() or 1)
    return compute_output_error([actual_stack], [stacked], [np.concatenate([input_scales, scales])])
