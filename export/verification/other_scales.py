"""Check fp32 artifacts for overflow and gross errors at input scales that the user did not state."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from ...runtimes.bundle.check import ABSOLUTE_ALLOWANCE, compute_output_error, compute_slice_rms
from ...runtimes.errors import TumambaError
from ...scan.torch_private import TorchDispatchMode
from ..tasks.inputs import Arrays, InputSet, ModelFunction
from .outputs import SMALL_PROBABILITY, OutputReference, perturb_inputs
from .scales import compute_slice_scales

aten = torch.ops.aten

OTHER_SCALE_TOLERANCE = 1e-3
# Beyond this, a different order of float32 operations may overflow.
MAX_FINITE_VALUE = 1e30
SATURATING_OPS = {aten.sigmoid, aten.sigmoid_, aten.tanh, aten.tanh_, aten.erf, aten.erf_}
GATED_OPS = {aten.silu, aten.silu_, aten.gelu, aten.gelu_, aten.mish, aten.mish_}


class Probe(NamedTuple):
    """A change to PyTorch's computation of the size that a correct runtime may introduce."""

    input_perturbation: float
    activation_error: float
    margin: float
    """The multiple of its effect that an artifact may differ by."""


# One sign of each pair flips any tie.
CONDITIONING_PROBES = (
    Probe(1e-6, 0, 10),
    Probe(0, ABSOLUTE_ALLOWANCE, 10),
    Probe(-1e-6, 0, 10),
    Probe(1e-5, 0, 2),
    Probe(-1e-5, 0, 2),
)


class _ActivationErrorMode(TorchDispatchMode):
    """Adds the absolute error of a runtime's sigmoid, tanh and erf, which large activations amplify."""

    def __init__(self, error: float) -> None:
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in SATURATING_OPS | GATED_OPS:
            return func(*args, **kwargs or {})
        offset = self.error * args[0] if func.overloadpacket in GATED_OPS else self.error
        return func(*args, **kwargs or {}).add_(offset)


class OtherScaleReference:
    """Expected outputs for one input that the model may never see, and on which it may be ill-conditioned.

    Args:
        primary: The reference at the example's scale. A saturated output is judged on its usual scale.
        input_set: One input.
    """

    def __init__(self, primary: OutputReference, input_set: InputSet) -> None:
        self.primary, self.input_set, (self.inputs,) = primary, input_set, input_set.inputs
        self.expected = self._try_reference(self.inputs)
        self.finite_indices = [
            index for index, output in enumerate(self.expected) if (np.abs(output) < MAX_FINITE_VALUE).all()
        ]
        self._probe_outputs: dict[Probe, Arrays] = {}

    def _try_reference(self, inputs: Arrays) -> Arrays:
        try:
            return self.primary.run_reference(*inputs)
        except TumambaError:
            return []  # The model rejects this scale, as one that indexes by its input does.

    def _run_probe(self, probe: Probe) -> Arrays:
        if probe not in self._probe_outputs:
            with _ActivationErrorMode(probe.activation_error) if probe.activation_error else nullcontext():
                inputs = perturb_inputs(self.inputs, probe.input_perturbation)
                self._probe_outputs[probe] = self._try_reference(inputs)
        return self._probe_outputs[probe]

    def _compute_error(self, outputs: Arrays, index: int) -> float:
        actual, expected, usual = outputs[index], self.expected[index], self.primary.expected[0][index]
        if actual.shape != expected.shape or not expected.size or not usual.size:
            return compute_output_error([actual], [expected])
        # The conditioning probes account for noise here, so none is measured.
        scales = compute_slice_scales(expected[None], lambda: np.zeros(expected.shape))
        if usual.shape == expected.shape and (usual_scales := self.primary.scales[index]) is not None:
            scales = np.maximum(scales, usual_scales)
        error = compute_output_error([actual], [expected], [scales])
        usual_rms, rms = (math.sqrt(np.square(x, dtype=np.float64).mean()) for x in (usual, expected))
        if expected.min() >= 0 and expected.max() <= 1:
            usual_rms = max(usual_rms, SMALL_PROBABILITY)
            scales = np.maximum(scales, SMALL_PROBABILITY)
        if rms < usual_rms and math.isfinite(error):
            difference = actual.astype(np.float64) - expected
            whole_error = math.sqrt(np.square(difference).mean()) / usual_rms
            error = min(error, float((compute_slice_rms(difference) / scales).max(initial=whole_error)))
        return error

    def compute_errors(self, run: ModelFunction) -> Sequence[tuple[int, float, float]]:
        """Run an executor, and compare the outputs that are finite in PyTorch.

        Args:
            run: The executor's function.

        Returns:
            For each such output, its index, its error, and its limit given PyTorch's own sensitivity.
        """
        actual, results = run(*self.inputs), []
        for index in self.finite_indices:
            error, limit = self._compute_error(actual, index), OTHER_SCALE_TOLERANCE
            for probe in CONDITIONING_PROBES:
                if error <= limit or not np.isfinite(actual[index]).all():
                    break
                if perturbed := self._run_probe(probe):
                    limit = max(limit, probe.margin * self._compute_error(perturbed, index))
            if math.isfinite(limit):  # Otherwise rounding changes the shape in PyTorch itself.
                results.append((index, error, limit))
        return results
