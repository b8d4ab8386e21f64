"""Decide each fused scan's operands and token order, and which nodes its output replaces."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import fx

from ...graph.passes import get_scan_shape
from . import expressions as ex
from .addressing import Access, AddressTracer, get_shape, is_movement, is_static_float
from .matching import ScanMatch
from .resolver import MAX_DEPTH, Resolver, find_private_ancestors, get_first_term_offsets, is_elementwise

# Each group is resolved alone. More than this many are heads or single channels, and not directions.
MAX_GROUPS = 16
# Above this rank, the runtime's matrix product is faster than the kernel's projection.
MAX_FUSED_RANK = 64


@dataclass(frozen=True)
class ScanPlan:
    """The channels-last operands of one fused scan."""

    operands: dict[str, ex.Expression]
    order: np.ndarray
    delta_weight: np.ndarray | None = None
    delta_bias: np.ndarray | None = None
    """The projection's own bias, which adds to the match's."""


@dataclass(frozen=True)
class Replacement:
    """A node's value: `matrix`, with its rows and columns unflattened into the node's `axes`."""

    matrix: ex.Expression
    axes: list[int]


@dataclass
class FusionPlan:
    scans: dict[fx.Node, ScanPlan] = field(default_factory=dict)
    """A scan that is not listed keeps its channels-first operands."""
    replacements: dict[fx.Node, Replacement] = field(default_factory=dict)


def plan_fusion(graph: fx.Graph, matches: Sequence[ScanMatch]) -> FusionPlan:
    """Plan the fusion of `matches`, which are in the graph's order."""
    matches = [match for match in matches if _can_reorder(match)]
    epilogues = {match.scan: _find_epilogue(match) for match in matches}
    members = {node for match in matches for node in _find_members(match)}
    tracer = AddressTracer(graph)
    recomputable = find_private_ancestors(graph, members.union(*epilogues.values()))
    resolver, plan = Resolver(tracer, recomputable), FusionPlan()
    matches_by_result = {match.result: match for match in matches}
    owners = {node: match for match in matches for node in epilogues[match.scan]}
    for node in graph.nodes:
        if match := matches_by_result.get(node):
            tracer.clear_cache()
            if scan_plan := _plan_scan(match, resolver):
                plan.scans[match.scan] = scan_plan
                resolver.register_scan(match, scan_plan.order)
        match = match or owners.get(node)
        if not match or match.scan not in plan.scans:
            continue
        is_boundary = node is match.result or node.users.keys() - owners.keys()
        if is_boundary and (value := _plan_replacement(node, match, epilogues[match.scan], resolver, tracer)):
            plan.replacements[node] = value
    return plan


def _can_reorder(match: ScanMatch) -> bool:
    """Rows and columns are told apart by which coordinates vary, so there must be several of each."""
    if match.result is None or not is_static_float(match.result.meta["val"]):
        return False
    shape = get_scan_shape(match.scan)
    return shape.groups <= MAX_GROUPS and min(shape.width, shape.length) > 1


def _find_members(match: ScanMatch) -> set[fx.Node]:
    """The nodes of the pattern, from its operands to its result."""
    members, pending = set(), [match.result]
    while pending:
        node = pending.pop()
        if node and node not in (match.u, match.delta, match.A, match.B, match.C, match.z, *members):
            members.add(node)
            pending += node.all_input_nodes
    return members


def _find_epilogue(match: ScanMatch) -> set[fx.Node]:
    """The scan's result, and what movement and elementwise ops make of it."""
    assert match.result
    depths, pending = {match.result: 0}, [match.result]
    while pending:
        operand = pending.pop()
        for node in operand.users:
            depth = depths[operand] + (not is_movement(node))
            is_tokenwise = is_elementwise(node) or (is_movement(node) and _moves_only(node, depths))
            if is_tokenwise and depth <= MAX_DEPTH and node not in depths:
                depths[node] = depth
                pending.append(node)
    return set(depths)


def _moves_only(node: fx.Node, sources: Container[fx.Node]) -> bool:
    operands = (
        node.all_input_nodes[1:] if node.target is torch.ops.aten.copy.default else node.all_input_nodes
    )
    return all(x in sources or x.op == "get_attr" for x in operands)


def _plan_scan(match: ScanMatch, resolver: Resolver) -> ScanPlan | None:
    shape = get_scan_shape(match.scan)

    def resolve_group(node: fx.Node, group: int, order: np.ndarray) -> ex.Expression | None:
        """The group's part of a channels-first operand, with a row for each token."""
        width = math.prod(get_shape(node)) // (shape.rows * shape.length)
        first_rows = (np.arange(shape.batch) * shape.groups + group) * width * shape.length
        rows = first_rows[:, None] + np.argsort(order)
        return resolver.resolve(node, Access(rows.ravel(), np.arange(width) * shape.length))

    def find_order(group: int) -> np.ndarray:
        """The order in which the group visits the tokens of u's source, if reading them in place works."""
        steps = np.arange(shape.length)
        u = resolve_group(match.u, group, steps)
        rows = ex.find_row_selection(u) if u else None
        if rows is None or not np.array_equal(np.sort(order := rows[: shape.length]), steps):
            return steps
        u = resolve_group(match.u, group, order)
        return order if u and ex.find_row_selection(u) is None else steps

    order = np.stack([find_order(group) for group in range(shape.groups)])
    nodes = {name: node for name in ("u", "delta", "B", "C", "z") if (node := getattr(match, name))}
    groups: dict[str, list[ex.Expression]] = {}
    for name, node in nodes.items():
        groups[name] = [
            part for group, tokens in enumerate(order) if (part := resolve_group(node, group, tokens))
        ]
        if len(groups[name]) < shape.groups:
            return None
    if all(_is_transposed_source(part) for name in ("u", "delta") for part in groups[name]):
        return None

    weight, bias = None, None
    projections = [x for x in groups["delta"] if isinstance(x, ex.Linear)]
    ranks = {x.operands[0].width for x in projections}
    if len(projections) == shape.groups and len(ranks) == 1 and max(ranks) <= MAX_FUSED_RANK:
        weight, bias = (
            np.stack([x.weight.array.T for x in projections]),
            np.stack([x.bias.array for x in projections]),
        )
        groups["delta"] = [x.operands[0] for x in projections]
    for name in {"u", "z"} & groups.keys():
        if len(set(groups[name])) == 1:
            del groups[name][1:]
    return ScanPlan({name: ex.concatenate(parts) for name, parts in groups.items()}, order, weight, bias)


def _is_transposed_source(x: ex.Expression) -> bool:
    if isinstance(x, ex.Take) and x.axis == 1:
        x = x.operands[0]
    return isinstance(x, ex.Source) and max(x.row_axes) > max(x.column_axes)


def _plan_replacement(
    node: fx.Node, match: ScanMatch, epilogue: set[fx.Node], resolver: Resolver, tracer: AddressTracer
) -> Replacement | None:
    if not is_static_float(node.meta["val"]):
        return None
    shape = get_shape(node)
    offsets = np.arange(math.prod(shape)).reshape(shape)
    # One line of elements along each axis shows whether the scan's channel changes along it.
    column_axes = []
    for axis in range(len(shape)):
        line = np.moveaxis(offsets, axis, -1)[(0,) * (len(shape) - 1)]
        result_offsets = _trace_to_result(node, line, match, epilogue, tracer)
        if result_offsets is None:
            return None
        if np.ptp(np.unravel_index(result_offsets, get_shape(match.u))[1]):
            column_axes.append(axis)
    axes = [axis for axis in range(len(shape)) if axis not in column_axes] + column_axes
    matrix = offsets.transpose(axes).reshape(-1, math.prod(shape[axis] for axis in column_axes))
    expression = resolver.resolve(node, Access(matrix[:, 0].copy(), matrix[0].copy()))
    return Replacement(expression, axes) if expression and not _reads_node(expression, node) else None


def _trace_to_result(
    node: fx.Node, offsets: np.ndarray, match: ScanMatch, epilogue: set[fx.Node], tracer: AddressTracer
) -> np.ndarray | None:
    """The offsets of some elements of the scan's result that these elements of `node` are computed from."""
    while node is not match.result:
        if is_movement(node):
            if (traced := tracer.trace_offsets(node, offsets)) is None:
                return None
            node, offsets = traced
        elif node in epilogue:
            operand = next(x for x in node.all_input_nodes if x in epilogue)
            node, offsets = operand, get_first_term_offsets(node, offsets)
        else:
            return None
    return offsets


def _reads_node(x: ex.Expression, node: fx.Node) -> bool:
    return x.node is node if isinstance(x, ex.Source) else any(_reads_node(y, node) for y in x.operands)
