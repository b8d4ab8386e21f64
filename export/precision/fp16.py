"""Which ops go to fp16."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from .calibration import ChannelKey
from .graph import FP16_MAX, Dataset, Fp16Scope, Op, OpKind, Plan, PrecisionGraph
from .policy import Level, Levels, Policy, get_channel_key
from .quantization import estimate_output_power

# Leaves room for inputs that are larger than the calibration's.
MAX_FP16_PEAK = FP16_MAX / 4
FP16_SAMPLE_COUNT = 8


class Fp16Policy(Policy):
    """fp16 everywhere in the target's scope, except where calibration shows values near its limit."""

    def __init__(self, graph: PrecisionGraph, dataset: Dataset) -> None:
        super().__init__(graph, dataset[:FP16_SAMPLE_COUNT])
        self.owners: dict[Op, Op] = {}
        """The last layer before each op. An op stays in fp32 along with that layer."""
        order = {op: index for index, op in enumerate(graph.ops)}
        for op in graph.ops:
            sources = [self.owners[x] for x in map(self.producers.get, op.inputs) if x in self.owners]
            if op.layer or sources:
                self.owners[op] = op if op.layer else max(sources, key=order.__getitem__)

    def _list_calibrated_tensors(self) -> set[ChannelKey]:
        ops = [] if self.graph.fp16_scope is Fp16Scope.WEIGHTS else self._select_ops(())
        return {get_channel_key(op, tensor) for op in ops for tensor in (*op.inputs, *op.outputs)}

    @cached_property
    def overflowing_ops(self) -> set[Op]:
        """The ops whose weights, inputs or outputs come near fp16's limit."""
        ops = {op for op in self.layers if op.layer and np.abs(op.layer.weight).max() > FP16_MAX}
        if self.graph.fp16_scope is Fp16Scope.WEIGHTS:
            return ops
        tensors = {tensor for (tensor, _), x in self.statistics.items() if x.peak.max() > MAX_FP16_PEAK}
        return ops | {op for op in self._select_ops(()) if tensors.intersection((*op.inputs, *op.outputs))}

    def find_overflowing_layers(self) -> set[Op]:
        return {self.owners[op] for op in self.overflowing_ops if op in self.owners}

    def get_default_levels(self) -> dict[Op, Level]:
        return dict.fromkeys(self.layers, Level.LOW)

    def create_plan(self, levels: Levels, refine: bool = False) -> Plan:
        float_ops = {op for op, level in levels.items() if level > Level.LOW}
        successors = {op for op, owner in self.owners.items() if owner in float_ops}
        float_ops |= successors | self._find_input_ops(float_ops)
        return Plan(fp16_ops=set(self._select_ops(float_ops | self.overflowing_ops)))

    def _find_input_ops(self, layers: Collection[Op]) -> set[Op]:
        """The ops between `layers` and the preceding layers, products or scans, which round their inputs."""
        found, pending = set(), list(layers)
        while pending:
            for op in map(self.producers.get, pending.pop().inputs):
                if op and op not in found and op.kind not in (OpKind.LAYER, OpKind.PRODUCT, OpKind.SCAN):
                    found.add(op)
                    pending.append(op)
        return found

    def estimate_noise(self, op: Op) -> dict[Level, np.ndarray]:
        assert op.layer
        limits, statistics = np.finfo(np.float16), self.get_input_statistics(op)
        rounding = estimate_output_power(op.layer, statistics) * float(limits.eps) ** 2 / 12
        underflow = (1 + statistics.mean_square.sum()) * float(limits.smallest_subnormal) ** 2 / 12
        return {Level.LOW: rounding + underflow}

    def _select_ops(self, excluded_ops: Collection[Op]) -> list[Op]:
        """Outside `ALL_OPS`, fp16 starts only at a layer or product, so it never reaches scans or norms."""
        scope, selected = self.graph.fp16_scope, {}
        for op in self.graph.ops:
            if scope is Fp16Scope.ALL_OPS:
                is_eligible = op.kind is not OpKind.FP32_ONLY
            elif scope is Fp16Scope.LAYERS and op.kind in (OpKind.DATA_MOVEMENT, OpKind.ELEMENTWISE):
                is_eligible = op.inputs and all(self.producers.get(x) in selected for x in op.inputs)
            else:
                is_eligible = op.layer or (scope is Fp16Scope.LAYERS and op.kind is OpKind.PRODUCT)
            if is_eligible and op not in excluded_ops:
                selected[op] = None
        return list(selected)
