"""The target-independent passes, in the order in which they run."""

from collections.abc import Callable

from torch import fx

from .batch_norms import fold_batch_norms
from .constants import fold_constants
from .nodes import get_scan_shape
from .permutations import replace_fixed_permutations
from .scan_merging import merge_parallel_scans

__all__ = ["GRAPH_PASSES", "get_scan_shape", "run_graph_passes"]

GRAPH_PASSES: list[Callable[[fx.GraphModule], None]] = [
    merge_parallel_scans,
    replace_fixed_permutations,
    fold_constants,
    fold_batch_norms,
]


def run_graph_passes(graph: fx.GraphModule) -> fx.GraphModule:
    """Run `GRAPH_PASSES` on a captured graph, in place, and return that graph."""
    for run_pass in GRAPH_PASSES:
        run_pass(graph)
        graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph
