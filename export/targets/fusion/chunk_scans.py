"""Fuse Mamba-2's scans with their step sizes, skip terms and gates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ....scan.kernels.schema import MIN_LOG_DECAY
from ...graph.nodes import CHUNK_SCAN, find_ancestors
from . import expressions as ex
from .addressing import Access, AddressTracer, get_constant, get_shape, is_static_float
from .fused_ops import FusedChunkScan
from .patterns import find_only_operand, is_call, skip_reshapes
from .resolver import Resolver, find_private_ancestors
from .rewriter import Rewriter

aten = torch.ops.aten


@dataclass(frozen=True)
class ChunkScanMatch:
    scan: fx.Node
    sequences: dict[str, fx.Node]
    """The fused op's inputs that have a row for each token, by name. They may have any shape."""
    other_inputs: dict[str, fx.Node | Tensor]
    dt_softplus: bool
    result: fx.Node | None
    final_states: list[fx.Node]


def match_chunk_scan(scan: fx.Node) -> ChunkScanMatch:
    """Return the largest pattern around `scan` that the fused op covers."""
    arguments: Any = scan.args
    x, dt, log_decay, B, C, *states = arguments
    sequences, others = {"x": x, "B": B, "C": C}, dict(zip(["initial_states"], states, strict=False))
    head_shape = get_shape(x)[2:]
    outputs, final_states = ([user for user in scan.users if user.args[1] == index] for index in (0, 1))

    if is_call(log_decay, aten.clamp.default, 2) and log_decay.args[1] == MIN_LOG_DECAY:
        others["A"] = _find_constant_factor(log_decay.args[0], dt, head_shape[:1])
    if others.get("A") is None:
        sequences["log_decay"] = log_decay
    dt_softplus = is_call(dt, aten.softplus.default, 1)
    sequences["dt"] = dt.args[0] if dt_softplus else dt

    result = outputs[0] if outputs else None
    if result and (step := find_only_operand(result, aten.add.Tensor)):
        others["D"] = _find_constant_factor(step[1], x, head_shape)
        result = result if others["D"] is None else step[0]
    if result and (step := find_only_operand(reshaped := skip_reshapes(result), aten.mul.Tensor)):
        user, gate = step
        is_gate = is_call(gate, aten.silu.default, 1) and is_static_float(gate.meta["val"])
        # A gate that is computed after the scan could depend on its final states.
        if is_gate and get_shape(gate) == get_shape(reshaped) and (not final_states or gate.args[0] < scan):
            result, sequences["z"] = user, gate.args[0]
    others = {name: value for name, value in others.items() if value is not None}
    return ChunkScanMatch(scan, sequences, others, dt_softplus, result, final_states)


def _find_constant_factor(product: Any, x: fx.Node, shape: tuple[int, ...]) -> Tensor | None:
    """The constant, broadcast to the trailing `shape` of `x`, if `product` is `x` times one."""
    if is_call(product, aten.mul.Tensor, 2) and product.args[0] is x:
        constant = get_constant(product.args[1])
        if constant is not None and constant.dim() <= len(shape) and get_shape(product) == get_shape(x):
            return constant.float().expand(shape)
    return None


def _resolve_sequences(match: ChunkScanMatch, tracer: AddressTracer) -> dict[str, ex.Expression]:
    """Give each sequence its own columns of the projections, so that no split or transpose copies it.

    Returns nothing if that would compute a projection twice.
    """
    token_count, ends = math.prod(get_shape(match.sequences["x"])[:2]), match.sequences.values()
    members = find_ancestors(filter(None, [match.scan, match.result])) - find_ancestors(ends)
    resolver, expressions = Resolver(tracer, find_private_ancestors(match.scan.graph, members)), {}
    for name, node in match.sequences.items():
        width = math.prod(get_shape(node)) // token_count
        expressions[name] = resolver.resolve(node, Access(np.arange(token_count) * width, np.arange(width)))
    tracer.clear_cache()
    if not all(expressions.values()):
        return {}
    parts = [part for x in expressions.values() for part in _walk_expression(x)]
    kept_nodes = find_ancestors(x.node for x in parts if isinstance(x, ex.Source))
    repeats_rows = any(isinstance(x, ex.Take) and x.height > x.operands[0].height for x in parts)
    repeats_layer = any(isinstance(x, ex.Linear) and x.origin in kept_nodes for x in parts)
    return {} if repeats_rows or repeats_layer else expressions


def _walk_expression(x: ex.Expression) -> Iterator[ex.Expression]:
    yield x
    for operand in x.operands:
        yield from _walk_expression(operand)


class ChunkScanRewriter(Rewriter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, fuses_convolutions=True)
        self._tracer, self._outputs = AddressTracer(module.graph), {}
        matches = map(match_chunk_scan, module.graph.find_nodes(op="call_function", target=CHUNK_SCAN))
        self._matches = {node: x for x in matches for node in (x.result, *x.final_states)}

    def replace_node(self, node: fx.Node) -> fx.Node | None:
        if (match := self._matches.get(node)) is None:
            return None
        if match.scan not in self._outputs:
            self._outputs[match.scan] = self._emit_scan(match)
        return self.reshape(self._outputs[match.scan][node is not match.result], get_shape(node))

    def _emit_scan(self, match: ChunkScanMatch) -> list[fx.Node]:
        expressions = _resolve_sequences(match, self._tracer)
        operands: dict[str, Any] = {
            name: self.copy_node(x) if isinstance(x, fx.Node) else x for name, x in match.other_inputs.items()
        }
        for name, node in match.sequences.items():
            value = self.emit(expressions[name]) if expressions else self.copy_node(node)
            operands[name] = self.reshape(value, get_shape(match.sequences["x"] if name == "z" else node))
        self.origin, fused = match.scan, FusedChunkScan(match.dt_softplus, bool(match.final_states))
        shapes = [tuple(x.shape) for x in match.scan.meta["val"][: 1 + fused.returns_state]]
        return self.call_fused_op(fused, operands, shapes)
