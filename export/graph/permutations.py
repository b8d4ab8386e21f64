"""Express fixed token orders as `index_select`, the one indexing op that every target supports.

Before: y[:, :, order] = x (`index_put`), `index_copy`, or `scatter` with a constant permutation
After:  y = x.index_select(2, inverse of order)

Reads with constant indices, `x[:, :, order]` and `gather`, become `index_select` too.
"""

from typing import Any

import torch
from torch import Tensor, fx

from ...scan.torch_private import bind_arguments
from .nodes import find_ancestors, has_symbolic_shape, insert_call

aten = torch.ops.aten

READ_OPS = (aten.index.Tensor, aten.gather.default)
ADD_OPS = (aten.index_add.default, aten.scatter_add.default)
WRITE_OPS = (aten.index_put.default, aten.index_copy.default, aten.scatter.src, *ADD_OPS)


def replace_fixed_permutations(module: fx.GraphModule) -> None:
    """Replace indexing along one axis with constant indices by `index_select`, in place."""
    graph = module.graph
    input_dependent = set(graph.find_nodes(op="placeholder"))
    for node in list(graph.nodes):
        if input_dependent.isdisjoint(node.all_input_nodes):
            continue
        input_dependent.add(node)
        if node.target in READ_OPS + WRITE_OPS and not any(map(has_symbolic_shape, node.all_input_nodes)):
            arguments = bind_arguments(node.target, node.args, node.kwargs)
            if (selection := _find_selection(module, arguments, input_dependent)) is not None:
                input_dependent.update(_replace_indexing(module, node, arguments, *selection))


def _find_selection(
    module: fx.GraphModule, arguments: dict[str, Any], input_dependent: set[fx.Node]
) -> tuple[int, Tensor] | None:
    """Return the axis and the one-dimensional constant indices that an indexing op uses, if it does."""
    shape = arguments["self"].meta["val"].shape
    indices_by_axis = (
        {axis: index for axis, index in enumerate(arguments["indices"]) if index is not None}
        if "indices" in arguments
        else {arguments["dim"] % max(len(shape), 1): arguments["index"]}
    )
    (axis, index_node), *other_axes = indices_by_axis.items()
    if other_axes or index_node in input_dependent or not shape:
        return None
    index = _evaluate_constant(module, index_node)
    if index.dtype not in (torch.int32, torch.int64) or not index.dim() or not index.numel():
        return None
    if "dim" in arguments and "source" not in arguments:  # gather and scatter have an index for each element.
        rows = index.movedim(axis, -1).reshape(-1, index.shape[axis])
        covers_other_axes = all(index.shape[i] == size for i, size in enumerate(shape) if i != axis)
        if not covers_other_axes or (rows != rows[0]).any():
            return None
        index = rows[0]
    return (axis, index.long() % shape[axis]) if index.dim() == 1 else None


def _replace_indexing(
    module: fx.GraphModule, node: fx.Node, arguments: dict[str, Any], axis: int, index: Tensor
) -> list[fx.Node]:
    """Replace `node` if it reads, or writes a whole permutation. Return the node that replaces it, if any."""
    graph, destination = module.graph, arguments["self"]
    source = destination
    if node.target in WRITE_OPS:
        source = next(arguments[name] for name in ("values", "source", "src") if name in arguments)
        value, result = source.meta["val"], node.meta["val"]
        is_permutation = torch.equal(index.sort().values, torch.arange(result.shape[axis]))
        is_same_size = value.numel() == result.numel() and value.dtype == result.dtype
        # `scatter` reads the top-left part of a source of another shape.
        is_same_size &= value.shape == result.shape[result.dim() - value.dim() :]
        if not is_permutation or not is_same_size or arguments.get("alpha", 1) != 1:
            return []
        index = index.argsort()
    module.register_buffer(f"{node.name}_order", index)
    with graph.inserting_before(node):
        order = graph.get_attr(f"{node.name}_order")
        order.meta["val"] = node.meta["val"].new_empty(index.shape, dtype=index.dtype)
        # Assignment drops the leading axes of size 1 from the value.
        if node.target in WRITE_OPS and source.meta["val"].shape != node.meta["val"].shape:
            source = insert_call(graph, node, aten.reshape.default, source, list(node.meta["val"].shape))
        replacement = insert_call(graph, node, aten.index_select.default, source, axis, order)
        if node.target in ADD_OPS or arguments.get("accumulate"):
            replacement = insert_call(graph, node, aten.add.Tensor, destination, replacement)
    node.replace_all_uses_with(replacement)
    return [replacement]


def _evaluate_constant(module: fx.GraphModule, result: fx.Node) -> Tensor:
    interpreter, ancestors = fx.Interpreter(module), find_ancestors([result])
    for node in module.graph.nodes:
        if node in ancestors:
            interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[result]
