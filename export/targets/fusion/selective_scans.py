"""Build the graph that the fusion plan of Mamba-1's scans describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from ....scan.shape import ScanShape
from ...graph.nodes import SCAN, get_scan_shape
from . import expressions as ex
from .addressing import get_constant, get_shape
from .fused_scan import FusedScan
from .matching import ScanMatch, match_scan
from .planning import plan_fusion
from .rewriter import Rewriter

aten = torch.ops.aten


class SelectiveScanRewriter(Rewriter):
    def __init__(
        self, module: fx.GraphModule, choose_lowering: Callable[[ScanShape], str], fuses_convolutions: bool
    ) -> None:
        super().__init__(module, fuses_convolutions)
        matches = [match_scan(node) for node in module.graph.find_nodes(op="call_function", target=SCAN)]
        self._matches, self._choose_lowering = {match.scan: match for match in matches}, choose_lowering
        self._scan_outputs = {node: match for match in matches for node in (match.result, *match.last_states)}
        self._plan = plan_fusion(module.graph, matches)
        self._calls: dict[tuple[fx.Node, bool], list[fx.Node]] = {}

    def replace_node(self, node: fx.Node) -> fx.Node | None:
        if replacement := self._plan.replacements.get(node):
            matrix, shape = self.emit(replacement.matrix), get_shape(node)
            unflattened = self.reshape(matrix, [shape[axis] for axis in replacement.axes])
            return self.call(aten.permute.default, unflattened, np.argsort(replacement.axes).tolist())
        if (match := self._scan_outputs.get(node)) is None:
            return None
        y, *last_state = self._emit_scan(match.scan, sums_groups=False)
        if node is not match.result:
            y = self.call(aten.transpose.int, *last_state, 2, 3)
        return self.reshape(y, get_shape(node))

    def _emit_scan_output(self, x: ex.ScanOutput) -> Any:
        return self.reshape(self._emit_scan(x.scan, x.sums_groups)[0], (x.height, x.width))

    def _emit_scan(self, scan: fx.Node, sums_groups: bool) -> list[fx.Node]:
        if (scan, sums_groups) not in self._calls:
            match, plan, shape = self._matches[scan], self._plan.scans.get(scan), get_scan_shape(scan)
            operands = self._emit_sequences(match) | self._emit_weights(match)
            order = plan.order if plan and (plan.order != np.arange(shape.length)).any() else None
            options = match.delta_softplus, plan is None, sums_groups, bool(match.last_states), order
            self.origin, fused = scan, FusedScan(self._choose_lowering(shape), *options)
            self._calls[scan, sums_groups] = self.call_fused_op(
                fused, operands, fused.compute_output_shapes(shape)
            )
        return self._calls[scan, sums_groups]

    def _emit_sequences(self, match: ScanMatch) -> dict[str, Any]:
        plan, shape = self._plan.scans.get(match.scan), get_scan_shape(match.scan)
        if plan is None:
            nodes = {name: node for name in ("u", "delta", "B", "C", "z") if (node := getattr(match, name))}
            sizes = shape.batch, shape.groups, -1, shape.length
            return {name: self.reshape(self.copy_node(node), sizes) for name, node in nodes.items()}
        group_counts = {
            name: x.width // shape.width for name, x in plan.operands.items() if name in ("u", "z")
        }
        return {
            name: self.reshape(
                self.emit(x), (shape.batch, shape.length, group_counts.get(name, shape.groups), -1)
            )
            for name, x in plan.operands.items()
        }

    def _emit_weights(self, match: ScanMatch) -> dict[str, Any]:
        plan, shape = self._plan.scans.get(match.scan), get_scan_shape(match.scan)
        A = self.copy_node(match.A) if (constant := get_constant(match.A)) is None else constant
        weights = {"A": self.call(aten.transpose.int, self.reshape(A, (shape.groups, shape.width, -1)), 1, 2)}
        for name in ("delta_bias", "D"):
            if (vector := getattr(match, name)) is not None:
                weights[name] = vector.reshape(shape.groups, shape.width)
        if plan and plan.delta_weight is not None:
            weights["delta_weight"] = torch.tensor(plan.delta_weight)
            weights["delta_bias"] = torch.tensor(plan.delta_bias) + weights.get("delta_bias", 0)
        return weights
