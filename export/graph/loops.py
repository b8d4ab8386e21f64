"""Report Python loops over time steps, which capture unrolls into a large and slow graph."""

import operator
from collections import defaultdict

from torch import fx

from .nodes import get_source_location

MIN_REPORTED_STEPS = 32


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def describe_unrolled_loops(graph: fx.GraphModule) -> list[str]:
    """Find recurrences that index a sequence one step at a time.

    Args:
        graph: A captured graph.

    Returns:
        One warning for each loop in the user's source, with its line and the calls that replace it.
    """
    # For each node in a loop: the longest path to it from one step of a sequence, and that sequence.
    depths: dict[fx.Node, int] = {}
    sequences: dict[fx.Node, fx.Node] = {}
    nodes_by_location: dict[str, dict[int, fx.Node]] = defaultdict(dict)
    for node in graph.graph.nodes:
        loop_inputs = [x for x in node.all_input_nodes if x in depths]
        # The op that gathers the results of all steps ends the loop.
        if node not in depths and 0 < len(loop_inputs) < MIN_REPORTED_STEPS:
            deepest = max(loop_inputs, key=depths.__getitem__)
            depths[node], sequences[node] = depths[deepest] + 1, sequences[deepest]
            nodes_by_location[get_source_location(node)].setdefault(depths[node], node)
        steps = [user for user in node.users if _is_view(user)]
        if len(steps) >= MIN_REPORTED_STEPS:
            depths |= dict.fromkeys(steps, 0)
            sequences |= dict.fromkeys(steps, node)

    # Independent iterations, as in a loop over heads, have equal depths. A loop's first line represents it.
    locations: dict[fx.Node, str] = {}
    for location, nodes in nodes_by_location.items():
        if len(nodes) >= MIN_REPORTED_STEPS:
            locations.setdefault(sequences[nodes[max(nodes)]], location)
    # Layers of one class share a source line, which is reported once.
    by_line = {location.partition(" ")[2]: location for location in reversed(locations.values())}
    return [
        f"The Python loop over time steps in {location} was unrolled into a large, slow graph. "
        "Call tumamba.scan.selective_scan (Mamba-1) or tumamba.scan.chunk_scan (Mamba-2) there instead."
        for location in by_line.values()
    ]
