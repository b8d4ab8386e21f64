"""Compare saved artifacts with PyTorch: each scan alone, the model's outputs, then the task's metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import fx

from ...runtimes.bundle.manifest import Artifact, Precision, ScanCheck, Verification, compute_fingerprint
from ...runtimes.runner import Target
from ...runtimes.utils.timing import sample_latencies, summarize_latencies
from ..targets.base import ArtifactExecutor, Writer
from ..tasks.gate import Criterion, GateResult
from ..tasks.inputs import Arrays, InputSet, ModelFunction, TaskData
from ..tasks.tensors import TensorTask
from .device_check import CheckTensors
from .errors import VerificationError
from .other_scales import OtherScaleReference
from .outputs import OutputReference, Shapes
from .scan_probe import ScanProbe

OUTPUT_TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "int8": 1e-1}
REAL_INPUT_COUNT = {"fp32": 4, "fp16": 4, "int8": 8}
SEARCH_INPUT_COUNT = 32
MAX_TIE_BREAK_LOSS = 0.5
LATENCY_SECONDS = 0.3


@dataclass(frozen=True)
class Measurement:
    """One executor's results."""

    criteria: list[Criterion]
    error: float
    inputs: list[str]
    gate_result: GateResult | None


class RealInputs:
    """One part of the user's data, with PyTorch's results computed on first use."""

    def __init__(self, task: TensorTask, run_reference: ModelFunction, input_set: InputSet) -> None:
        self.run_reference, self.input_set = run_reference, input_set
        self.gate = task.create_gate(run_reference, input_set)
        self._references: dict[int, OutputReference] = {}

    def get_reference(self, count: int) -> OutputReference:
        """Return PyTorch's outputs for the first `count` inputs."""
        if count not in self._references:
            self._references[count] = OutputReference(self.run_reference, self.input_set.truncate(count))
        return self._references[count]


class Verifier:
    """One model's expected results, shared by all its artifacts.

    Args:
        task: The model's task.
        run_reference: The model in PyTorch.
        graph: Its captured graph.
        example: The traced input.
        check: The bundle's check tensors, with the synthetic inputs that they come from.
        data: The user's inputs, if any.
        check_shapes: For dynamic axes, other sizes to verify at, as one shape for each input.
    """

    def __init__(
        self,
        task: TensorTask,
        run_reference: ModelFunction,
        graph: fx.GraphModule,
        example: Arrays,
        check: CheckTensors,
        data: TaskData | None,
        check_shapes: Sequence[Shapes] = (),
    ) -> None:
        self.task, self.example, self.check = task, example, check
        self.check_shapes = check_shapes
        self.calibration_inputs = data.calibration.inputs if data else check.reference.input_set.inputs
        self.evaluation = self.search = None
        if data:
            self.evaluation = RealInputs(task, run_reference, data.evaluation)
            self.search = RealInputs(task, run_reference, data.calibration.truncate(SEARCH_INPUT_COUNT))
            if self.search.gate:
                self.search.gate.adapt_to_search()
        self.scan_probe = ScanProbe(graph, (data.evaluation if data else check.reference.input_set).inputs[0])

    @property
    def reference_miou(self) -> float | None:
        """PyTorch's mIoU on the evaluation photos, if that is the task's metric."""
        gate = self.evaluation and self.evaluation.gate
        return gate.reference_score if gate and gate.scores_masks else None

    @cached_property
    def _other_scales(self) -> list[OtherScaleReference]:
        input_sets = self.task.generate_other_scales(self.example)
        references = [OtherScaleReference(self.check.reference, input_set) for input_set in input_sets]
        return [reference for reference in references if reference.finite_indices]

    def measure(
        self,
        executor: ArtifactExecutor,
        precision: Precision,
        real: RealInputs | None,
        use_metric: bool = True,
    ) -> Measurement:
        """Run one executor on every input set that applies to its precision.

        Args:
            executor: An executor of the artifact.
            precision: The artifact's precision.
            real: `evaluation` for verification, or `search` to choose layers.
            use_metric: Whether to score a float artifact. An int8 artifact is always scored.

        Returns:
            The criteria, and the figures for the manifest.
        """
        is_int8, gate = precision == "int8", real.gate if real else None
        compute_precision = precision if is_int8 else executor.precision or precision
        tolerance = OUTPUT_TOLERANCE[compute_precision]
        # Synthetic inputs lie outside the ranges that int8 is calibrated for.
        references = [] if is_int8 else [self.check.reference]
        references += [real.get_reference(REAL_INPUT_COUNT[precision])] if real else []
        # A single input is too few for the error of an int8 file.
        count = REAL_INPUT_COUNT["fp32"] if is_int8 else 1
        references += [references[0].resize_inputs(shapes, count) for shapes in self.check_shapes]

        criteria, max_error, input_sets = [], 0.0, []
        for reference in references:
            for index, error in enumerate(reference.compute_errors(executor.run)):
                # The metric judges the first int8 output, which need only be finite.
                limit = math.inf if is_int8 and gate and index == 0 else tolerance
                criteria.append(self._create_criterion(executor, index, error, limit, reference.input_set))
                max_error = max(max_error, error)
            input_sets.append(reference.input_set)
        for other in self._other_scales if compute_precision == "fp32" else ():
            for index, error, limit in other.compute_errors(executor.run):
                criteria.append(self._create_criterion(executor, index, error, limit, other.input_set))
            input_sets.append(other.input_set)

        gate_result = None
        if gate and (is_int8 or use_metric) and math.isfinite(max_error):
            gate_result = gate.measure(executor.run, executor.is_native, require_agreement=is_int8)
            criteria += gate_result.criteria
        return Measurement(criteria, max_error, [*map(str, input_sets)], gate_result)

    def _create_criterion(
        self, executor: ArtifactExecutor, index: int, error: float, limit: float, input_set: InputSet
    ) -> Criterion:
        name = self.task.info.outputs[index].name
        cause = f"{name!r} has relative error {error:.1e} in its worst channel, limit {limit:.0e},"
        if not math.isfinite(error):
            cause = f"{name!r} has NaN, infinity or another shape"
        message = f"The output is wrong on {executor.runtime}: {cause} on {input_set}."
        return Criterion(error / limit if math.isfinite(error) else math.inf, message)


@dataclass(frozen=True)
class ArtifactGate:
    """Verifies the candidate files of one target and precision."""

    verifier: Verifier
    writer: Writer
    target: Target
    precision: Precision
    scans: list[ScanCheck]

    def compute_loss(self, executor: ArtifactExecutor) -> float:
        """Apply the criteria of `verify` to calibration inputs, so that a search never sees held-out ones.

        Args:
            executor: A candidate's executor.

        Returns:
            The worst criterion as a multiple of its limit. The candidate passes at 1 or less.
        """
        measurement = self.verifier.measure(executor, self.precision, self.verifier.search)
        # A metric on few inputs ties between candidates. The output error orders them, but never fails.
        return max(min(measurement.error, MAX_TIE_BREAK_LOSS), *(x.loss for x in measurement.criteria))

    def verify(self, path: Path) -> Artifact:
        """Load a saved artifact and check each of its executors.

        Args:
            path: The artifact.

        Returns:
            Its manifest entry.

        Raises:
            VerificationError: An executor's results are outside a limit.
        """
        loaded = self.writer.load_artifact(path, self.precision)
        main, *others = loaded.executors
        measurement = self._require_passing(main, use_metric=True)
        notes = [
            f"{other.method.value} on {other.runtime}: "
            f"error {self._require_passing(other, use_metric=False).error:.1e}"
            for other in others
        ]
        check, result = self.verifier.check, measurement.gate_result
        tolerance, check_outputs = check.calibrate_tolerance(main.run, OUTPUT_TOLERANCE[self.precision], path)
        size_bytes, sha256 = compute_fingerprint(path)
        artifact = Artifact(
            file=path.name,
            target=self.target.name,
            precision=self.precision,
            layout=self.target.layout,
            size_bytes=size_bytes,
            sha256=sha256,
            min_runtime=self.writer.get_min_runtime(path),
            tolerance=tolerance,
            gpu_unsupported_ops=loaded.gpu_unsupported_ops,
            check_outputs=check_outputs,
            score=result and result.score,
            miou=result and result.miou,
            verification=Verification(
                method=main.method.value,
                runtime=main.runtime,
                oracle=self.verifier.scan_probe.oracle_name,
                error=measurement.error,
                scans=self.scans,
                mask_agreement=result and result.mask_agreement,
                notes=notes + loaded.notes + check.notes,
                inputs=measurement.inputs,
            ),
        )
        if main.is_native:
            # The checks above were the warm-up.
            times = sample_latencies(lambda: main.run(*check.inputs), LATENCY_SECONDS)
            artifact.latency = summarize_latencies(np.array(times))
        return artifact

    def _require_passing(self, executor: ArtifactExecutor, use_metric: bool) -> Measurement:
        measurement = self.verifier.measure(executor, self.precision, self.verifier.evaluation, use_metric)
        for criterion in measurement.criteria:
            if not criterion.loss <= 1:
                raise VerificationError(criterion.failure_message)
        return measurement
