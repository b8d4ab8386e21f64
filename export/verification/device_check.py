"""Choose a bundle's check tensors, and each artifact's tolerance on them."""

import math
from pathlib import Path

import numpy as np

from ...runtimes.bundle.check import (
    ABSOLUTE_ALLOWANCE,
    MAX_TOLERANCE,
    DeviceCheck,
    compute_output_error,
    write_tensors,
)
from ...runtimes.bundle.manifest import Check
from ..tasks.inputs import Arrays, ModelFunction
from ..tasks.tensors import TensorTask
from .errors import VerificationError
from .outputs import OutputReference

MAX_SEED_COUNT = 8
# Another device rounds differently, so it may be this many times further from PyTorch.
DEVICE_MARGIN = 2


def _has_signal(outputs: Arrays) -> bool:
    """Whether any value is distinguishable from zero, or from a sigmoid that has saturated at zero."""
    return any(((output < 0) | (output > ABSOLUTE_ALLOWANCE)).any() for output in outputs)


class CheckTensors:
    """The synthetic input that devices run, and PyTorch's outputs for it.

    Args:
        task: The model's task.
        run_reference: The model in PyTorch.
        example: The traced input.
        existing: The check of the artifacts that stay in the bundle. Their tolerances depend on its tensors.
    """

    def __init__(
        self, task: TensorTask, run_reference: ModelFunction, example: Arrays, existing: DeviceCheck | None
    ) -> None:
        self.notes: list[str] = []
        for seed in range(MAX_SEED_COUNT):
            self.reference = OutputReference(run_reference, task.generate_inputs(example, seed))
            if existing or _has_signal(self.reference.expected[0]):
                break
        if existing:
            self.inputs, self.outputs, self.scales = existing.inputs, existing.outputs, existing.scales
        else:
            self.inputs, self.outputs = self.reference.input_set.inputs[0], self.reference.expected[0]
            self.scales = self.reference.get_check_scales()
        if not _has_signal(self.outputs):
            self.notes.append(
                "PyTorch's outputs for the check input are near zero, so a device check is weak."
            )

    def write(self, directory: Path) -> Check:
        """Write the tensors into `directory`, and return their manifest entry."""
        groups = {"input": self.inputs, "output": self.outputs, "scale": self.scales}
        names = {kind: [f"check.{kind}{i}.bin" for i in range(len(group))] for kind, group in groups.items()}
        for kind, group in groups.items():
            write_tensors(directory, names[kind], group)
        return Check(inputs=names["input"], outputs=names["output"], scales=names["scale"])

    def calibrate_tolerance(
        self, run: ModelFunction, tolerance: float, path: Path
    ) -> tuple[float, list[str]]:
        """Find a tolerance that a verified artifact meets, and that zeros and constants do not.

        Args:
            run: The artifact's executor.
            tolerance: The output tolerance of its precision.
            path: The artifact. If no such tolerance exists for PyTorch's outputs, because the check input is
                outside its calibrated ranges, its own outputs are written beside it.

        Returns:
            `Artifact.tolerance` and `Artifact.check_outputs`.
        """
        actual = run(*self.inputs)
        error = compute_output_error(actual, self.outputs, self.scales)
        if DEVICE_MARGIN * error <= MAX_TOLERANCE:
            return max(self._bound_tolerance(tolerance, self.outputs), DEVICE_MARGIN * error), []
        if not math.isfinite(error) or (_has_signal(self.outputs) and not _has_signal(actual)):
            raise VerificationError("The output is wrong on the check input: it is all zeros or not finite.")
        file_names = [f"check.{path.name}.output{index}.bin" for index in range(len(actual))]
        write_tensors(path.parent, file_names, actual)
        return self._bound_tolerance(DEVICE_MARGIN * tolerance, actual), file_names

    def _bound_tolerance(self, tolerance: float, expected: Arrays) -> float:
        """If an offset dominates the outputs, a constant is within the usual tolerance of them."""
        constants = [np.full(output.shape, output.mean() if output.size else 0) for output in expected]
        constant_error = compute_output_error(constants, expected, self.scales)
        return min(tolerance, max(constant_error / 2, tolerance / 10))
