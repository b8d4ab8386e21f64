"""Outputs whose shape depends on tensor values, as after `nms` or `x[mask]`."""

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...scan.torch_private import pytree


def _list_outputs(graph: fx.GraphModule) -> list[Tensor]:
    return [node.meta["val"] for node in pytree.tree_leaves(graph.graph.output_node().args)]


def list_variable_axes(graph: fx.GraphModule) -> list[list[int]]:
    """Return the axes of each output whose size depends on tensor values."""
    return [
        [axis for axis, size in enumerate(x.shape) if free_unbacked_symbols(size)]
        for x in _list_outputs(graph)
    ]


def find_variable_size_source(graph: fx.GraphModule) -> fx.Node | None:
    """Return the first node that gives an output a size that depends on tensor values, if there is one."""
    symbols = free_unbacked_symbols([size for x in _list_outputs(graph) for size in x.shape])
    for node in graph.graph.nodes if symbols else ():
        results = [
            x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor | torch.SymInt)
        ]
        if not symbols.isdisjoint(free_unbacked_symbols(results)):
            return node
    return None
