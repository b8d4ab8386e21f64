"""Merge small independent scans, since a runtime's overhead for each op dominates their time.

Before: scan(u1, ...), scan(u2, ...)
After:  scan(cat(u1, u2), ...) with the groups of both, then a slice for each
"""

import functools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from .nodes import SCAN, get_scan_shape, has_symbolic_shape, insert_call

aten = torch.ops.aten
SOFTPLUS = aten.softplus.default

# A larger step already outweighs the overhead, and merging it would only cause cache misses.
MAX_MERGED_STEP_ELEMENTS = 8192
# The channel axes of u, delta and A, and the group axes of B and C.
CONCATENATION_AXES = (1, 1, 0, 1, 1)


def merge_parallel_scans(module: fx.GraphModule) -> None:
    """Merge scans of equal shape that do not depend on each other into groups of one scan, in place."""
    depth: dict[fx.Node, int] = {}
    batches_by_shape: dict[tuple[int, ...], list[list[fx.Node]]] = defaultdict(lambda: [[]])
    for node in module.graph.nodes:
        depth[node] = max((depth[x] + (x.target is SCAN) for x in node.all_input_nodes), default=0)
        # Equal traced sizes do not imply equal dynamic ones.
        if node.target is SCAN and not has_symbolic_shape(node):
            shape = get_scan_shape(node)
            batches = batches_by_shape[depth[node], shape.batch, shape.width, shape.length, shape.state]
            if sum(get_scan_shape(x).step_elements for x in (*batches[-1], node)) > MAX_MERGED_STEP_ELEMENTS:
                batches.append([])
            batches[-1].append(node)
    merges = [scans for batches in batches_by_shape.values() for scans in batches if len(scans) > 1]
    if not merges:
        return

    # With each depth's scans moved to its end, all their inputs come before any use of their results.
    output = module.graph.output_node()
    for node in sorted(depth, key=lambda node: (depth[node], node.target is SCAN)):
        if node is not output:
            output.prepend(node)
    for scans in merges:
        _merge_scans(module.graph, scans)
    module.graph.lint()


def _merge_scans(graph: fx.Graph, scans: list[fx.Node]) -> None:
    call = functools.partial(insert_call, graph, scans[0])

    def concatenate(parts: list[Any], axis: int) -> fx.Node:
        # Softplus decomposes into fifteen ops, so the parts share one.
        if all(x.target is SOFTPLUS and len(x.args) == len(x.users) == 1 and not x.kwargs for x in parts):
            return call(SOFTPLUS, concatenate([x.args[0] for x in parts], axis))
        return call(aten.cat.default, parts, axis)

    with graph.inserting_before(scans[0]):
        inputs = (concatenate([x.args[i] for x in scans], axis) for i, axis in enumerate(CONCATENATION_AXES))
        merged = call(SCAN, *inputs)
        results, start = [call(operator.getitem, merged, index) for index in (0, 1)], 0
        for scan in scans:
            end = start + get_scan_shape(scan).channels
            for user in list(scan.users):
                _, index = user.args
                assert isinstance(index, int)
                user.replace_all_uses_with(call(aten.slice.Tensor, results[index], 1, start, end))
            start = end
    graph.eliminate_dead_code()
