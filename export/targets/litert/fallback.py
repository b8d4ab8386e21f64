"""Convert the ops that have no handler with litert-torch, and merge the result into the graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ....runtimes.utils.streams import suppress_output
from .graph import Graph


def convert_fallback_subgraph(
    graph: Graph,
    nodes: Sequence[Any],
    constants: dict[fx.Node, Any],
    inputs: dict[fx.Node, int],
    outputs: dict[fx.Node, int],
) -> None:
    """Convert `nodes` as one model, whose inputs and outputs are where they meet the rest of the graph.

    Args:
        graph: Receives the converted ops.
        nodes: The nodes to convert, in topological order.
        constants: The value of each constant that they read.
        inputs: The row-major graph tensor of each other node that they read.
        outputs: For each of `nodes` that is read elsewhere, the graph tensor that its result replaces.
    """
    subgraph = fx.Graph()
    copies = {node: subgraph.placeholder(node.name) for node in inputs}
    copies |= {node: subgraph.get_attr(node.name) for node in constants}
    for node in nodes:
        copies[node] = subgraph.node_copy(node, copies.__getitem__)
    subgraph.output(tuple(copies[node] for node in outputs))
    attributes = {
        node.name: value.clone() if torch.is_tensor(value) else value for node, value in constants.items()
    }
    for node in nodes:
        if node.op == "call_module":
            attributes[str(node.target)] = node.graph.owning_module.get_submodule(str(node.target))
    examples = tuple(torch.zeros(x.meta["val"].shape, dtype=x.meta["val"].dtype) for x in inputs)
    with suppress_output():
        import litert_torch

        module = fx.GraphModule(attributes, subgraph).eval()
        converted = Graph(litert_torch.convert(module, examples).model_content())

    # The converter reorders both lists, but numbers the names in the signature.
    signature, first_op = converted.model.signatureDefs[0], len(graph.ops)
    offset = _merge_graphs(graph, converted)
    converted_inputs, converted_outputs = (
        [x.tensorIndex + offset for x in sorted(entries, key=lambda x: int(x.name.rpartition(b"_")[2]))]
        for entries in (signature.inputs, signature.outputs)
    )
    # Each op takes the module name of the result that it contributes to.
    names = {new: graph.get_name(old) for new, old in zip(converted_outputs, outputs.values(), strict=True)}
    for op in reversed(graph.ops[first_op:]):
        name = next((names[tensor] for tensor in op.outputs if tensor in names), "")
        names = dict.fromkeys(op.inputs, name) | names
        for tensor in op.outputs:
            graph.tensors[tensor].name = name
    replacements = {}
    pairs = (
        *zip(converted_inputs, inputs.values(), strict=True),
        *zip(outputs.values(), converted_outputs, strict=True),
    )
    for tensor, source in pairs:
        if graph.tensors[tensor].type == graph.tensors[source].type:
            replacements[tensor] = source
        else:
            # The converter may narrow an int64 input or output to int32.
            graph.add_op("CAST", [source], [tensor])
    graph.replace_tensors(replacements)


def _merge_graphs(graph: Graph, other: Graph) -> int:
    """Move the tensors and ops of `other` to `graph`, and return the offset of their tensor indices."""
    model, offset = graph.model, len(graph.tensors)
    for subgraph in other.model.subgraphs:
        for tensor in subgraph.tensors:
            tensor.name, tensor.buffer = "", tensor.buffer + len(model.buffers)
        for op in subgraph.operators or []:
            op.opcodeIndex += len(model.operatorCodes)
    for op in other.ops:
        op.inputs = [tensor + offset if tensor >= 0 else tensor for tensor in op.inputs]
        op.outputs = [tensor + offset for tensor in op.outputs]
    graph.tensors += other.tensors
    graph.ops += other.ops
    model.buffers += other.model.buffers
    model.operatorCodes += other.model.operatorCodes
    # Control-flow bodies keep their indices, since `graph` has none.
    model.subgraphs += other.model.subgraphs[1:]
    graph.metadata |= {name: text for name, text in other.metadata.items() if name == "min_runtime_version"}
    return offset
