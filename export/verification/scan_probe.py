"""Check each scan alone, as the target lowers and runs it.

A whole-model comparison misses a broken scan: with initial weights it is under 1% of its block's output.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from ...runtimes.bundle.check import compute_relative_error
from ...runtimes.bundle.manifest import OracleName, Precision, ScanCheck
from ...runtimes.runner import Target
from ...scan.cases import HARD_STEPS, ScanInputs, generate_chunk_scan_inputs, generate_scan_inputs
from ...scan.chunk_op import chunk_scan_op
from ...scan.lowerings import CHUNK_SCAN_LOWERING
from ...scan.op import scan_op
from ...scan.oracle import compute_reference_output, get_oracle_name, load_recorded_cases
from ...scan.reference import compute_reference_chunk_scan
from ...scan.shape import ScanShape
from ..graph.capture import capture_graph, describe_graph
from ..graph.nodes import CHUNK_SCAN, SCAN, get_module_name
from ..targets.base import Arrays, ArtifactExecutor, Writer
from .errors import VerificationError

SCAN_TOLERANCE = {"fp32": 1e-5, "fp16": 5e-3}
RECORDED_CASE_NAME = "recorded kernel outputs"


class ScanSignature(NamedTuple):
    """Scans with equal signatures are lowered alike, so they share one node of the probe."""

    is_chunk_scan: bool
    input_shapes: tuple[torch.Size, ...]
    result_count: int
    """2 if the final state is compared too."""


@dataclass(frozen=True)
class ScanCase:
    module_name: str | None
    """The module that receives these inputs. None for a seeded case, which applies to its whole signature."""
    inputs: ScanInputs
    expected: list[Tensor]


def _create_case(module_name: str | None, signature: ScanSignature, inputs: ScanInputs) -> ScanCase:
    if not signature.is_chunk_scan:
        return ScanCase(module_name, inputs, [compute_reference_output(inputs)])
    results = compute_reference_chunk_scan(*inputs)[: signature.result_count]
    return ScanCase(module_name, inputs, [result.float() for result in results])


def _generate_inputs(signature: ScanSignature, case: ScanCase, seed: int) -> ScanInputs:
    if signature.is_chunk_scan:
        return generate_chunk_scan_inputs(signature.input_shapes, HARD_STEPS[seed], seed)
    return generate_scan_inputs(_get_shape(case), HARD_STEPS[seed], seed)


def _get_shape(case: ScanCase) -> ScanShape:
    return ScanShape.from_tensors(case.inputs[0], case.inputs[3])


class _ParallelScans(nn.Module):
    def __init__(self, signatures: list[ScanSignature]) -> None:
        super().__init__()
        self.signatures = signatures

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        remaining, results = iter(inputs), []
        for signature in self.signatures:
            op = chunk_scan_op if signature.is_chunk_scan else scan_op
            results += op(*islice(remaining, len(signature.input_shapes)))[: signature.result_count]
        return tuple(results)


class _CaseCollector(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.cases: dict[ScanSignature, list[ScanCase]] = defaultdict(list)

    def run_node(self, n: fx.Node) -> Any:
        if n.target in (SCAN, CHUNK_SCAN):
            inputs = tuple(x for x in self.fetch_args_kwargs_from_env(n)[0] if x is not None)
            is_chunk_scan, uses_state = n.target is CHUNK_SCAN, any(user.args[1] == 1 for user in n.users)
            result_count = 2 if is_chunk_scan and uses_state else 1
            signature = ScanSignature(is_chunk_scan, tuple(x.shape for x in inputs), result_count)
            case = _create_case(get_module_name(n), signature, inputs)
            self.cases[signature].append(case)
            if is_chunk_scan or not uses_state:  # The reference's results replace a second scan.
                return [result.contiguous() for result in case.expected]
        return super().run_node(n)


class ScanProbe:
    """One scan of each signature in a model, side by side in a graph that any writer can convert.

    Args:
        graph: The model's captured graph.
        inputs: A model input, from which each scan's real inputs are recorded.
    """

    def __init__(self, graph: fx.GraphModule, inputs: Arrays) -> None:
        collector = _CaseCollector(graph)
        if any(node.target in (SCAN, CHUNK_SCAN) for node in graph.graph.nodes):
            collector.run(*map(torch.from_numpy, inputs))
        self.cases = collector.cases
        if not all(signature.is_chunk_scan for signature in self.cases):
            for recorded_inputs, expected in load_recorded_cases():
                signature = ScanSignature(False, tuple(x.shape for x in recorded_inputs), 1)
                self.cases[signature].append(ScanCase(RECORDED_CASE_NAME, recorded_inputs, [expected]))
        for signature, cases in self.cases.items():
            for seed in range(len(HARD_STEPS)):
                cases.append(_create_case(None, signature, _generate_inputs(signature, cases[0], seed)))
        self._writers: dict[type[Writer], Writer] = {}
        self._checks: dict[tuple[str, Precision], list[ScanCheck]] = {}

    @property
    def oracle_name(self) -> OracleName:
        """The source of the expected results. Mamba-2 scans are compared with the float64 loop alone."""
        is_loop_only = self.cases and all(signature.is_chunk_scan for signature in self.cases)
        return "reference loop" if is_loop_only else get_oracle_name()

    @cached_property
    def graph(self) -> fx.GraphModule:
        inputs = [x for cases in self.cases.values() for x in cases[-1].inputs]
        return capture_graph(_ParallelScans(list(self.cases)), inputs)

    def verify(self, writer: Writer, target: Target, precision: Precision) -> list[ScanCheck]:
        """Convert the scans as `writer` does, and check them on each of the target's executors.

        Args:
            writer: The model's writer.
            target: Its target.
            precision: The precision of the model's artifact.

        Returns:
            The manifest entries, from the first executor.

        Raises:
            VerificationError: A scan is outside SCAN_TOLERANCE.
        """
        precision = writer.int8_scan_precision if precision == "int8" else precision
        if self.cases and (target.name, precision) not in self._checks:
            if (writer_class := type(writer)) not in self._writers:
                info = describe_graph(self.graph)
                self._writers[writer_class] = writer_class(self.graph, info, writer.forced_lowering)
            with TemporaryDirectory() as directory:
                path = Path(directory, "scans" + target.suffix)
                self._writers[writer_class].write(path, precision, [])
                executors = self._writers[writer_class].load_artifact(path, precision).executors
                checks = [self._verify_executor(executor, writer, precision) for executor in executors]
            self._checks[target.name, precision] = checks[0]
        return self._checks.get((target.name, precision), [])

    def _verify_executor(
        self, executor: ArtifactExecutor, writer: Writer, precision: Precision
    ) -> list[ScanCheck]:
        checks, tolerance = [], SCAN_TOLERANCE[executor.precision or precision]
        for (module_name, signature), error in self._compute_errors(executor).items():
            shape = _get_shape(self.cases[signature][0])
            lowering = CHUNK_SCAN_LOWERING if signature.is_chunk_scan else writer.get_lowering(shape)
            if not error <= tolerance:
                raise VerificationError(
                    f"The scan in {module_name}, lowered as {lowering}, is wrong on {executor.runtime}: "
                    f"relative error {error:.1e}, limit {tolerance:.0e}."
                )
            if module_name != RECORDED_CASE_NAME:
                checks.append(ScanCheck(module=module_name, shape=shape, lowering=lowering, error=error))
        return checks

    def _compute_errors(self, executor: ArtifactExecutor) -> dict[tuple[str, ScanSignature], float]:
        """Each scan's maximum error, by module name and signature."""
        errors: dict[tuple[str | None, ScanSignature], float] = defaultdict(float)
        for index in range(max(map(len, self.cases.values()))):
            batch = [cases[index % len(cases)] for cases in self.cases.values()]
            outputs = iter(executor.run(*(np.ascontiguousarray(x) for case in batch for x in case.inputs)))
            for signature, case in zip(self.cases, batch, strict=True):
                actual = list(islice(outputs, signature.result_count))
                if index < len(self.cases[signature]):
                    error = compute_relative_error(actual, [result.numpy() for result in case.expected])
                    errors[case.module_name, signature] = max(error, errors[case.module_name, signature])
        return {
            (module_name, signature): max(error, errors[None, signature])
            for (module_name, signature), error in errors.items()
            if module_name is not None
        }
