"""Find the plan that passes verification with the fewest layers in float."""

import logging
import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from ...runtimes.bundle.manifest import Precision
from ..targets.base import ArtifactExecutor, Writer
from ..verification.errors import VerificationError
from .graph import Dataset, Op, Plan
from .layers import SourceLayer, find_source_layers, format_names, match_layers, matches_patterns
from .policy import Level
from .quantization import EPSILON, estimate_output_power
from .sensitivity import measure_gains

log = logging.getLogger(__name__)

Result = TypeVar("Result", covariant=True)
Step = tuple[Op, Level]
"""The promotion of a layer to a higher level."""

# The loss to reach on calibration inputs, as a fraction of the limit. The margin is for held-out inputs.
TARGET_LOSS = 0.85
# Attempt n leaves at most HARM_REDUCTION ** n of the failed plan's estimated harm, so that a coarse metric,
# which may see no loss on the calibration inputs, still makes progress.
HARM_REDUCTION = 0.7
# It reduces the harm by at most this further factor, so that one near-tied input cannot force all to float.
MAX_EXTRA_REDUCTION = 1 / 16
MAX_ATTEMPTS = 6
# Float weights are four times the size of int8 weights.
FLOAT_WEIGHT_COST = 4


class Gate(Protocol[Result]):
    def verify(self, path: Path, /) -> Result:
        """Check the artifact on held-out inputs, and raise a VerificationError if it is inaccurate."""
        ...

    def compute_loss(self, executor: ArtifactExecutor, /) -> float:
        """Return the worst error on calibration inputs, as a multiple of its limit."""
        ...


@dataclass(frozen=True)
class PrecisionReport:
    float_layers: list[str]
    """The layers kept in float by `keep_float`, by the search, or because they would overflow."""
    low_precision_share: float
    """The fraction of multiply-adds in low precision. Scans are not counted."""


def write_verified_artifact(
    writer: Writer,
    path: Path,
    precision: Precision,
    calibration: Dataset,
    gate: Gate[Result],
    keep_float: Sequence[str] = (),
    progress: Callable[[str], object] = log.info,
) -> tuple[Result, PrecisionReport | None]:
    """Write an artifact that passes `gate`, keeping layers in float where that is necessary.

    Args:
        writer: The target's writer.
        path: The artifact to create.
        precision: Its precision.
        calibration: At least one model input, unless `precision` is fp32. No test data.
        gate: The accuracy checks.
        keep_float: Names or glob patterns of modules to leave in float.
        progress: Receives a line when the search starts.

    Returns:
        The result of `gate.verify`, and a report unless `precision` is fp32.

    Raises:
        VerificationError: No plan passes. The message names the most harmful layers.
    """
    if precision == "fp32":
        writer.write(path, precision, ())
        return gate.verify(path), None
    return _Search(writer, path, precision, calibration, gate, keep_float).run(progress)


class _Search(Generic[Result]):
    def __init__(
        self,
        writer: Writer,
        path: Path,
        precision: Precision,
        calibration: Dataset,
        gate: Gate[Result],
        keep_float: Sequence[str],
    ) -> None:
        self.writer, self.path, self.gate = writer, path, gate
        self.precision: Precision = precision
        self.policy = policy = writer.create_policy(precision, calibration)
        self.source_layers = find_source_layers(writer.graph)
        self.origins = match_layers(policy.layers, self.source_layers)
        self.forced_ops = [op for op in policy.graph.ops if matches_patterns(self._get_names(op), keep_float)]
        self.default_levels = policy.get_default_levels() | dict.fromkeys(self.forced_ops, Level.FLOAT)
        self.written_steps: list[Step] | None = None

    def run(self, progress: Callable[[str], object]) -> tuple[Result, PrecisionReport]:
        plan = self._write(self.policy.create_plan(self.default_levels))
        try:
            return self.gate.verify(self.path), self._create_report(plan, [])
        except VerificationError as error:
            failure = error
        progress(f"Searching for the layers of {self.path.name} to keep in float")
        harms = self._rank_steps()
        for steps in self._generate_candidates(harms):
            plan = self._write_steps(steps)
            try:
                return self.gate.verify(self.path), self._create_report(plan, steps)
            except VerificationError as error:
                failure = error
        if not harms:
            raise failure
        names = format_names(self._get_names(*(op for op, _ in harms)))
        raise VerificationError(
            f"{failure} Keeping layers in float does not help while any stays in {self.precision}. "
            f"The most harmful layers are: {names}."
        ) from failure

    def _generate_candidates(self, harms: dict[Step, float]) -> Iterator[list[Step]]:
        """Yield ever longer prefixes of the ranked steps, chosen on calibration inputs alone."""
        steps, remaining_harms = list(harms), np.cumsum(list(harms.values())[::-1])[::-1]

        def count_steps(max_harm: float) -> int:
            # The last step is never taken, since it would leave nothing in low precision.
            return min(int((remaining_harms > max_harm).sum()), len(steps) - 1)

        def is_accurate(step_count: int) -> bool:
            self._write_steps(steps[:step_count])
            loss = self.gate.compute_loss(self.writer.load_artifact(self.path, self.precision).executors[0])
            log.debug("%s: loss %.3g after %d of %d steps", self.path.name, loss, step_count, len(steps))
            return loss <= TARGET_LOSS

        if steps and self.precision == "int8":
            yield []  # Refined encodings, with no more layers in float.
        count = 0
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if count >= len(steps) - 1:
                return
            max_harm = remaining_harms[count] * HARM_REDUCTION**attempt
            first = max(count + 1, count_steps(max_harm))
            last = max(first, count_steps(max_harm * MAX_EXTRA_REDUCTION if attempt < MAX_ATTEMPTS else -1))
            count = first + bisect_left(range(first, last), True, key=is_accurate)
            yield steps[:count]

    def _get_names(self, *ops: Op) -> list[str]:
        """Return the distinct names of the user's modules that `ops` come from."""
        names = []
        for op in ops:
            names += [origin[0].name for origin in self.origins.get(op, ()) if origin] or [op.module_name]
        return list(filter(None, dict.fromkeys(names)))

    def _rank_steps(self) -> dict[Step, float]:
        """Return the harm that each step removes, in descending order of that harm for the step's cost."""
        policy, priorities, removed_harms = self.policy, {}, {}
        gains = measure_gains(self.writer.graph, self.source_layers, policy.dataset)
        weight_count = sum(op.layer.weight.size for op in policy.layers if op.layer)
        for op in policy.layers:
            assert op.layer
            gain = self._get_gain(op, gains)
            harms = {level: float((gain * noise).sum()) for level, noise in policy.estimate_noise(op).items()}
            levels = [level for level in sorted(harms) if level >= self.default_levels[op]]
            priority = np.inf
            for level, next_level in zip(levels, [*levels[1:], Level.FLOAT], strict=False):
                # A step costs one layer, plus its share of the arithmetic or of the file.
                size_cost = FLOAT_WEIGHT_COST * op.layer.weight.size / weight_count
                cost = 1 / len(policy.layers) + (size_cost if level else policy.compute_share([op]))
                removed_harms[op, next_level] = harm = max(harms[level] - harms.get(next_level, 0), 0)
                # A layer's second step must not precede its first.
                priorities[op, next_level] = priority = min(priority, harm / cost)
        return {step: removed_harms[step] for step in sorted(priorities, key=lambda x: -priorities[x])}

    def _get_gain(self, op: Op, gains: dict[SourceLayer, np.ndarray]) -> np.ndarray:
        assert op.layer
        # Without a gradient, the harm is the layer's own relative error.
        power = estimate_output_power(op.layer, self.policy.get_input_statistics(op))
        gain = 1 / (power + EPSILON) / len(power)
        norms = np.square(op.layer.get_filters()).sum((1, 2), dtype=float) + EPSILON
        for index, origin in enumerate(self.origins[op]):
            if origin and origin[0] in gains:
                source, row = origin
                # A scale that the converter folded into a filter scales its noise too.
                gain[index] = gains[source][row] * np.square(source.filters[row]).sum() / norms[index]
        return gain

    def _write_steps(self, steps: list[Step]) -> Plan:
        plan = self.policy.create_plan(self.default_levels | dict(steps), refine=True)
        if steps != self.written_steps:
            self._write(plan)
            self.written_steps = steps
        return plan

    def _write(self, plan: Plan) -> Plan:
        if self.path.is_dir():
            shutil.rmtree(self.path)
        self.policy.graph.write(self.path, plan)
        return plan

    def _create_report(self, plan: Plan, steps: list[Step]) -> PrecisionReport:
        float_ops = {*self.forced_ops, *(op for op, _ in steps), *self.policy.find_overflowing_layers()}
        names = self._get_names(*(op for op in self.policy.layers if op in float_ops))
        share = self.policy.compute_share(plan.int8_ops if self.precision == "int8" else plan.fp16_ops)
        return PrecisionReport(names, share)
