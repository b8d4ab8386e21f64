"""Recognize the ops that `selective_scan` emits around the bare scan op."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.passes import get_scan_shape
from .addressing import get_constant, get_shape
from .patterns import find_only_operand, is_call

aten = torch.ops.aten


@dataclass(frozen=True)
class ScanMatch:
    """result = (scan(u, softplus(delta + delta_bias), A, B, C) + D u) silu(z), less any absent part."""

    scan: fx.Node
    u: fx.Node
    delta: fx.Node
    A: fx.Node
    B: fx.Node
    C: fx.Node
    delta_bias: Tensor | None
    delta_softplus: bool
    D: Tensor | None
    z: fx.Node | None
    result: fx.Node | None
    last_states: list[fx.Node]


def match_scan(scan: fx.Node) -> ScanMatch:
    """Return the largest pattern around `scan` whose intermediate values nothing else uses."""
    arguments: Any = scan.args
    u, delta, A, B, C = arguments
    channels = get_scan_shape(scan).channels
    outputs, last_states = ([x for x in scan.users if x.args[1] == index] for index in (0, 1))

    delta_softplus = is_call(delta, aten.softplus.default, 1)
    delta = delta.args[0] if delta_softplus else delta
    delta_bias = None
    if is_call(delta, aten.add.Tensor, 2) and _has_shape(delta.args[0], get_shape(delta)):
        delta_bias = _get_channel_constant(delta.args[1], channels)
        delta = delta if delta_bias is None else delta.args[0]

    result, D, z = outputs[0] if outputs else None, None, None
    if result and (step := find_only_operand(result, aten.add.Tensor)):
        user, product = step
        if is_call(product, aten.mul.Tensor, 2) and product.args[0] is u:
            D = _get_channel_constant(product.args[1], channels)
            result = result if D is None else user
    if result and (step := find_only_operand(result, aten.mul.Tensor)):
        user, gate = step
        is_gate = is_call(gate, aten.silu.default, 1) and _has_shape(gate, get_shape(u))
        # A gate that is computed after the scan could depend on its last state.
        if is_gate and (not last_states or gate.args[0] < scan):
            result, z = user, gate.args[0]
    return ScanMatch(scan, u, delta, A, B, C, delta_bias, delta_softplus, D, z, result, last_states)


def _has_shape(node: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(node, fx.Node) and get_shape(node) == shape and node.meta["val"].dtype == torch.float32


def _get_channel_constant(node: Any, channels: int) -> Tensor | None:
    constant = get_constant(node)
    return (
        constant.float()
        if constant is not None and constant.shape in ((channels, 1), (1, channels, 1))
        else None
    )
