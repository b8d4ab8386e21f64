"""Functionalize a traced graph node by node, which is several times faster than tracing it again.

torch.export keeps ops that may alias or write their input, such as `reshape` and `relu_`. This pass gives the
graph of `run_decompositions({})` where that is a local rewrite:

    reshape(x)  ->  view(x), or _unsafe_view(clone(x))
    relu_(x)    ->  relu(x), if nothing else can observe x
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ...scan.torch_private import OpOverload, TorchDispatchMode, bind_arguments, is_mutable_op, pytree
from .nodes import has_symbolic_shape, insert_call

aten = torch.ops.aten

DROPOUT_OPS = {aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_, aten.alpha_dropout}
BATCH_NORM_ARGUMENTS = ("input", "weight", "bias", "running_mean", "running_var", "momentum", "eps")


class _NonLocalRewriteError(Exception):
    """The graph needs PyTorch's own functionalization."""


def try_functionalize(module: fx.GraphModule) -> bool:
    """Rewrite the result of `ExportedProgram.module` in place.

    Args:
        module: A graph straight from torch.export.

    Returns:
        Whether it is now functional. If not, it must be discarded.
    """
    try:
        for rewrite_node in (_remove_ambiguous_aliasing, _remove_mutation):
            for node in list(module.graph.nodes):
                if node.op == "call_function" and node.target is not operator.getitem:
                    with module.graph.inserting_before(node):
                        rewrite_node(node)
    except _NonLocalRewriteError:
        return False
    return True


def _replace_node(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _remove_ambiguous_aliasing(node: fx.Node) -> None:
    op = node.target
    if not isinstance(op, OpOverload) or has_symbolic_shape(node):
        raise _NonLocalRewriteError
    if op.overloadpacket in DROPOUT_OPS or op is aten.batch_norm.default:
        arguments = bind_arguments(op, node.args, node.kwargs)
        if arguments.get("train") or arguments.get("training"):
            raise _NonLocalRewriteError
        result = node.all_input_nodes[0]
        if op is aten.batch_norm.default:
            functional_op = aten._native_batch_norm_legit_no_training.default
            result = insert_call(node.graph, node, functional_op, *map(arguments.get, BATCH_NORM_ARGUMENTS))
            result = insert_call(node.graph, node, operator.getitem, result, 0)
        _replace_node(node, result)
    elif torch.Tag.maybe_aliasing_or_mutating in op.tags:
        raise _NonLocalRewriteError
    elif op.is_view and op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        _expand_composite_view(node, op)


class _OpRecorder(TorchDispatchMode):
    """Adds a node for each op that a composite op dispatches on the fake tensors of `origin`."""

    def __init__(self, origin: fx.Node) -> None:
        super().__init__()
        self.origin = origin
        self.nodes_by_id = {id(x.meta["val"]): x for x in origin.all_input_nodes}

    def get_node(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self.nodes_by_id:
            raise _NonLocalRewriteError
        return self.nodes_by_id[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "aten":  # The others query metadata, such as the device.
            node_args, node_kwargs = pytree.tree_map_only(Tensor, self.get_node, (args, kwargs))
            node = self._add_node(func, node_args, node_kwargs, result)
            for index, item in enumerate(result if isinstance(result, list | tuple) else ()):
                self._add_node(operator.getitem, (node, index), None, item)
        return result

    def _add_node(self, function: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self.nodes_by_id[id(value)] = self.origin.graph.call_function(function, tuple(args), kwargs)
        node.meta = {**self.origin.meta, "val": value}
        return node


def _expand_composite_view(node: fx.Node, op: OpOverload) -> None:
    if not all(isinstance(x.meta.get("val"), Tensor) for x in node.all_input_nodes):
        raise _NonLocalRewriteError
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with _OpRecorder(node) as recorder:
        result = op(*args, **kwargs)
    if isinstance(result, Tensor):
        return _replace_node(node, recorder.get_node(result))
    for user in list(node.users):
        _replace_node(user, recorder.get_node(result[user.args[1]]))
    node.graph.erase_node(node)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def _remove_mutation(node: fx.Node) -> None:
    op = node.target
    if not isinstance(op, OpOverload) or not is_mutable_op(op):
        return
    name, _, overload_name = op.__name__.partition(".")
    functional_op = getattr(getattr(aten, name.removesuffix("_"), None), overload_name, None)
    written = node.args[0]
    if not (
        torch.Tag.pointwise in op.tags + getattr(functional_op, "tags", [])
        and op.namespace == "aten"
        and name.endswith("_")
        and functional_op is not None
        and isinstance(written, fx.Node)
        and written.op == "call_function"
        and not _is_view(written)
        and all(user is node or (user < node and not _is_view(user)) for user in written.users)
    ):
        raise _NonLocalRewriteError
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    value, expected = functional_op(*args, **kwargs), node.meta["val"]
    # Type promotion, or another memory layout, would change what later nodes see.
    if (value.dtype, value.stride()) != (expected.dtype, expected.stride()):
        raise _NonLocalRewriteError
    node.target, node.meta["val"] = functional_op, value
