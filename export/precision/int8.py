"""Which ops go to int8, and with which encodings."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from . import quantization
from .calibration import ChannelKey, measure_clipping_errors
from .fp16 import Fp16Policy
from .graph import Dataset, Fp16Scope, Int8Op, Op, OpKind, Plan, PrecisionGraph, Quantization
from .policy import Level, Levels, Policy, get_channel_key

# The share of multiply-adds that the default int8 plan may leave in float as a precaution.
MAX_DEFAULT_FLOAT_SHARE = 0.25
# Below this, int8 storage saves too little to be worth its rounding error.
MIN_STORED_WEIGHT_COUNT = 2048
CLIPPING_RATIOS = np.array([1.0, 0.8, 0.65, 0.5, 0.4, 0.3, 0.2])
CLIPPING_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class _Refinement:
    """A layer's own encodings. None stands for the tensor's plain encoding."""

    input: Quantization | None
    output: Quantization | None
    clipping_error: float


class Int8Policy(Policy):
    """Static int8 for layers, and for the ops between them whose inputs are already int8."""

    def __init__(self, graph: PrecisionGraph, dataset: Dataset) -> None:
        super().__init__(graph, dataset)
        self.format = graph.int8_format
        self.fp16_policy = Fp16Policy(graph, dataset) if graph.fp16_scope is Fp16Scope.ALL_OPS else None

    def _list_calibrated_tensors(self) -> set[ChannelKey]:
        ops = self._select_ops(dict.fromkeys(self.layers, Level.LOW), refine=False)
        return {get_channel_key(op, op.outputs[0]) for op in ops}

    @cached_property
    def _sensitive_ops(self) -> set[Op]:
        """The ops that lead to a scan or a model output, back to the nearest layer on each path."""
        tensors, ops = set(self.graph.outputs), set()
        for op in reversed(self.graph.ops):
            if op.kind is OpKind.SCAN or tensors.intersection(op.outputs):
                ops.add(op)
                tensors.update(() if op.layer else op.inputs)
        return ops

    def find_overflowing_layers(self) -> set[Op]:
        return self.fp16_policy.find_overflowing_layers() if self.fp16_policy else set()

    def get_default_levels(self) -> dict[Op, Level]:
        """A scan's projections, the last layer and narrow layers stay in float, the cheapest first."""
        levels = {op: Level.LOW if op.supports_int8 else Level.LOW_WEIGHTS for op in self.layers}
        candidates = [op for op in self.layers if op in self._sensitive_ops or self._is_narrow(op)]
        float_ops: list[Op] = []
        get_cost = self.multiply_adds.__getitem__
        for _, equal_ops in groupby(sorted(candidates, key=get_cost), get_cost):
            float_ops += equal_ops
            if self.compute_share(float_ops) <= MAX_DEFAULT_FLOAT_SHARE:
                levels |= dict.fromkeys(float_ops, Level.LOW_WEIGHTS)
        return levels

    def _is_narrow(self, op: Op) -> bool:
        assert op.layer
        output_channels, group_channels, _ = op.layer.get_filters().shape
        return min(output_channels, group_channels * op.layer.groups) < self.format.min_channels

    def _stores_int8_weights(self, op: Op) -> bool:
        assert op.layer
        return self.format.stores_int8_weights and op.layer.weight.size >= MIN_STORED_WEIGHT_COUNT

    def _select_ops(self, levels: Levels, refine: bool) -> list[Op]:
        """An op with a float or constant operand stays in float, which protects small class tokens."""
        selected, int8_tensors = [], set()
        for op in filter(lambda op: op.supports_int8, self.graph.ops):
            if op.layer:
                is_selected = levels[op] is Level.LOW
                is_rescaled = is_selected and refine and self._refinements[op].output
            else:
                is_lossless = op.kind is OpKind.DATA_MOVEMENT
                is_selected = int8_tensors.issuperset(op.inputs) and op not in self._sensitive_ops
                is_selected, is_rescaled = is_selected and (is_lossless or not refine), False
            if is_selected and levels.get(op) is not Level.FLOAT:
                selected.append(op)
                int8_tensors.update(op.outputs if op.has_int8_output and not is_rescaled else ())
        return selected

    @cached_property
    def _refinements(self) -> dict[Op, _Refinement]:
        """Smooth outlier channels, then clip outlier values at the bound with the least squared error."""
        factors, candidates = {}, {}
        for op in self.layers:
            if op.layer and op.supports_int8:
                statistics = self.get_input_statistics(op)
                factors[op] = quantization.choose_input_factors(op.layer, statistics, self.format)
                divisor = 1.0 if factors[op] is None else statistics.broadcast(factors[op])
                peak = (statistics.peak / np.ravel(divisor)).max() * quantization.CHANNEL_HEADROOM
                candidates[op] = op.inputs[0], divisor, peak * CLIPPING_RATIOS
        errors = measure_clipping_errors(self.graph, candidates, self.dataset[:CLIPPING_SAMPLE_COUNT])
        refinements = {}
        for op, (_, _, bounds) in candidates.items():
            statistics = self.get_input_statistics(op)
            options = [
                quantization.compute_quantization(statistics, self.format, factors[op], x) for x in bounds
            ]
            noise = np.square([x.scale for x in options]) / 12 + errors[op]
            best = int(noise.argmin())
            is_plain = factors[op] is None and noise[best] * quantization.MIN_RESCALING_GAIN > noise[0]
            refinements[op] = _Refinement(
                None if is_plain else options[best],
                self._refine_output(op),
                0.0 if is_plain else errors[op][best],
            )
        return refinements

    def _refine_output(self, op: Op) -> Quantization | None:
        statistics = self.statistics[get_channel_key(op, op.outputs[0])]
        factors = quantization.choose_output_factors(statistics)
        if factors is None or not op.has_int8_output or op.has_bounded_output:
            return None
        return quantization.compute_quantization(statistics, self.format, factors)

    def _compute_plain_quantization(self, op: Op, tensor: object) -> Quantization:
        return quantization.compute_quantization(self.statistics[get_channel_key(op, tensor)], self.format)

    def create_plan(self, levels: Levels, refine: bool = False) -> Plan:
        plan, encodings = Plan(), {}
        if self.fp16_policy:
            plan = self.fp16_policy.create_plan(self.fp16_policy.get_default_levels())
            # int8 layers read and write fp16 here, so one that overflows fp16 is left alone.
            levels = {op: level if op in plan.fp16_ops else Level.FLOAT for op, level in levels.items()}
        for op in self._select_ops(levels, refine):
            for tensor in op.inputs:
                if tensor not in encodings:
                    encodings[tensor] = self._compute_plain_quantization(op, tensor)
            refinement = self._refinements[op] if refine and op.layer else _Refinement(None, None, 0.0)
            inputs = [refinement.input or encodings[tensor] for tensor in op.inputs]
            output = refinement.output
            if op.has_int8_output and not output:
                is_lossless = op.kind is OpKind.DATA_MOVEMENT
                output = inputs[0] if is_lossless else self._compute_plain_quantization(op, op.outputs[0])
                encodings[op.outputs[0]] = output
            plan.int8_ops[op] = Int8Op(inputs, output)
            if op.layer:
                statistics = self.get_input_statistics(op)
                plan.int8_weights[op] = quantization.quantize_layer(
                    op.layer, statistics, self.format, inputs[0], output
                )
        for op in self.layers:
            if op.layer and levels[op] is Level.LOW_WEIGHTS and self._stores_int8_weights(op):
                plan.int8_weights[op] = quantization.quantize_weights(op.layer, self.format)
        return plan

    def estimate_noise(self, op: Op) -> dict[Level, np.ndarray]:
        assert op.layer
        statistics, noise = self.get_input_statistics(op), {}
        if refinement := self._refinements.get(op):
            encoding = refinement.input or self._compute_plain_quantization(op, op.inputs[0])
            total = quantization.estimate_input_noise(
                op.layer, statistics, encoding, refinement.clipping_error
            )
            total += quantization.estimate_weight_noise(
                op.layer, statistics, self.format.weight_limit, encoding
            )
            if op.has_int8_output:
                encoding = refinement.output or self._compute_plain_quantization(op, op.outputs[0])
                total += quantization.compute_rounding_noise(encoding, len(total))
            noise[Level.LOW] = total
        if self._stores_int8_weights(op):
            noise[Level.LOW_WEIGHTS] = quantization.estimate_weight_noise(op.layer, statistics, 127)
        return noise
