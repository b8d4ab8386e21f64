"""Queries on the nodes of a captured graph."""

import re
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, fx

from ...scan.shape import ScanShape
from ...scan.source_location import find_user_line
from ...scan.torch_private import get_traced_size, pytree

SCAN = torch.ops.tumamba.scan.default
CHUNK_SCAN = torch.ops.tumamba.chunk_scan.default


def get_scan_shape(scan: fx.Node) -> ScanShape:
    """Return the dimensions of a `SCAN` or `CHUNK_SCAN` node. Dynamic ones have their traced size."""
    u, _, _, B = cast(tuple[fx.Node, ...], scan.args[:4])
    return ScanShape(*map(get_traced_size, ScanShape.from_tensors(u.meta["val"], B.meta["val"])))


def get_module_name(node: fx.Node) -> str:
    """Return the name of the user's submodule that created `node`, or the class name for the root."""
    path, class_name = list(node.meta.get("nn_module_stack", {"": ("", "model")}).values())[-1]
    return path.removeprefix("model").lstrip(".") or str(class_name).rpartition(".")[2]


def get_source_location(node: fx.Node) -> str:
    """Return the submodule and the user's source line that created `node`, as "name (file:line)"."""
    line = find_user_line(re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or ""))
    return get_module_name(node) + (f" ({line})" if line else "")


def find_ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Return `nodes` and every node that they depend on."""
    ancestors, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in ancestors:
            ancestors.add(node)
            pending += node.all_input_nodes
    return ancestors


def has_symbolic_shape(node: fx.Node) -> bool:
    """Return whether the size of any result of `node` depends on the input's size or values."""
    results = pytree.tree_leaves(node.meta.get("val"))
    return any(not isinstance(size, int) for x in results if isinstance(x, Tensor) for size in x.shape)


def insert_call(graph: fx.Graph, origin: fx.Node, function: Any, *args: Any) -> fx.Node:
    """Add a call at the graph's insertion point, with the module and source line of `origin`."""
    node = graph.call_function(function, args)
    node.meta = {**origin.meta, "val": function(*fx.map_arg(args, lambda x: x.meta["val"]))}
    return node
