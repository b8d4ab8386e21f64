"""Replace the opaque scan ops of a captured graph by their lowerings."""

from collections.abc import Callable
from copy import deepcopy

from torch import Tensor, fx, nn

from ...scan.lowerings import CHUNK_SCAN_LOWERING, LOWERINGS
from ...scan.shape import ScanShape
from .decompositions import DecompositionTable
from .nodes import CHUNK_SCAN, SCAN, get_scan_shape

SCAN_MARK = "lowered_scan"
"""The name prefix of a scan's ops in every target, by which precision passes exclude them."""


class LoweredScan(nn.Module):
    """A lowering as a submodule, so that converters keep its name on the scan's ops."""

    def __init__(self, lowering: str) -> None:
        super().__init__()
        self.lowering = lowering

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        y, last_state = LOWERINGS[self.lowering](*inputs)
        # Like the results of the op that this replaces, of which the graph takes views.
        return y.contiguous(), last_state.contiguous()


def lower_graph(
    graph: fx.GraphModule, get_lowering: Callable[[ScanShape], str], decompositions: DecompositionTable
) -> fx.GraphModule:
    """Lower every scan, and apply a target's decompositions.

    Args:
        graph: The captured graph, which is not modified.
        get_lowering: Returns the name of the lowering for a Mamba-1 scan of the given shape.
        decompositions: The function that replaces each op.

    Returns:
        A graph without custom ops, in which each scan is a call of a `LoweredScan` submodule.
    """
    module = fx.GraphModule(graph, deepcopy(graph.graph))
    for index, node in enumerate([node for node in module.graph.nodes if node.target in (SCAN, CHUNK_SCAN)]):
        name = f"{SCAN_MARK}_{index}"
        lowering = CHUNK_SCAN_LOWERING if node.target is CHUNK_SCAN else get_lowering(get_scan_shape(node))
        module.add_submodule(name, LoweredScan(lowering))
        with module.graph.inserting_before(node):
            arguments = tuple(x for x in node.args if x is not None)
            node.replace_all_uses_with(module.graph.call_module(name, arguments), propagate_meta=True)
        module.graph.erase_node(node)
    apply_decompositions(module, decompositions)
    return module.eval()


def apply_decompositions(module: fx.GraphModule, decompositions: DecompositionTable) -> None:
    """Replace the target of each node that `decompositions` lists by its function, in place."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = decompositions.get(node.target) or decompositions.get(str(node.target), node.target)
    module.recompile()
