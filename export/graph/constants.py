"""Compute what depends on weights alone, such as -exp(A_log), once and in float32."""

import operator
from typing import Any

from torch import Tensor, fx

# Smaller results are always stored, even if they are larger than their sources.
MAX_EXPANDED_ELEMENTS = 4096


def fold_constants(module: fx.GraphModule) -> None:
    """Replace each constant subgraph by a buffer, in place.

    The buffer's node has the name of its first source parameter, if any, in `meta["parameter_name"]`.
    """
    graph = module.graph
    parameter_names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    values: dict[fx.Node, Any] = {}
    source_names: dict[fx.Node, str] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
            if node.target in parameter_names:
                source_names[node] = node.target.removeprefix("model.")
        elif node.op == "call_function" and not node.is_impure() and set(sources) <= values.keys():
            value = node.target(*fx.map_arg(node.args, values.get), **fx.map_arg(node.kwargs, values.get))
            if not _is_expansion(value, [values[x] for x in sources]):
                values[node] = value
            if names := [source_names[x] for x in sources if x in source_names]:
                source_names[node] = names[0]
    for node, value in values.items():
        if isinstance(value, Tensor) and not node.users.keys() <= values.keys():
            name = f"constant_{node.name}"
            module.register_buffer(name, value.detach().contiguous())
            with graph.inserting_before(node):
                constant = graph.get_attr(name)
            node.replace_all_uses_with(constant, propagate_meta=True)
            if node in source_names:
                constant.meta["parameter_name"] = source_names[node]
    graph.eliminate_dead_code()
    delete_unused_attributes(module)


def delete_unused_attributes(module: fx.GraphModule) -> None:
    """Delete the submodules, parameters and buffers that no node of the graph refers to."""
    nodes = [node for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    members = (
        *module.named_children(),
        *module.named_parameters("", False),
        *module.named_buffers("", False),
    )
    for name in {name for name, _ in members} - {node.target.partition(".")[0] for node in nodes}:
        delattr(module, name)


def _is_expansion(value: Any, sources: list[Any]) -> bool:
    """Return whether storing `value`, such as a weight expanded over the length, would enlarge the file."""
    source_elements = sum(x.numel() for x in sources if isinstance(x, Tensor))
    return (
        isinstance(value, Tensor)
        and 0 < source_elements < value.numel() // 2
        and value.numel() > MAX_EXPANDED_ELEMENTS
    )
