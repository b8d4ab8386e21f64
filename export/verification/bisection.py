"""When a converter fails, find the unsupported operator and the model's source line that calls it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, fx

from ...runtimes.bundle.manifest import Precision
from ...runtimes.errors import TumambaError
from ...runtimes.runner import Target
from ...scan.torch_private import OpOverload, pytree
from ..graph.capture import capture_graph, describe_graph, get_first_line
from ..graph.nodes import get_source_location
from ..targets.base import Writer
from .errors import VerificationError


def explain_failure(error: Exception, writer: Writer, target: Target, precision: Precision) -> str:
    """Describe why an artifact could not be written.

    Args:
        error: The error from writing, loading or verifying it.
        writer: The model's writer.
        target: Its target.
        precision: The artifact's precision.

    Returns:
        A message that names the operator and its source line, if one operator fails in isolation.
    """
    if isinstance(error, VerificationError):
        return str(error)
    if node := find_unsupported_node(writer, target):
        return f"Unsupported operator {node.target} for target={target.name} in {get_source_location(node)}."
    if isinstance(error, TumambaError):
        return str(error)
    return (
        f"Conversion to {precision} failed for target={target.name}: {get_first_line(_get_root_cause(error))}"
    )


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.__cause__) if error.__cause__ else error


def find_unsupported_node(writer: Writer, target: Target) -> fx.Node | None:
    """Bisect the graph's operator signatures, because converters name operators in their own terms.

    Args:
        writer: The model's writer.
        target: Its target.

    Returns:
        A node that fails in isolation while the same test passes without its operator, or None.
    """
    nodes_by_signature: dict[object, fx.Node] = {}
    for node in writer.graph.graph.nodes:
        is_operator = isinstance(node.target, OpOverload) and node.target.namespace != "tumamba"
        if is_operator and _get_tensors(node):
            tensors = [x for operand in (node, *node.all_input_nodes) for x in _get_tensors(operand)]
            nodes_by_signature.setdefault((node.target, *((x.dim(), x.dtype) for x in tensors)), node)
    return _bisect_nodes(list(nodes_by_signature.values()), writer, target)


def _bisect_nodes(nodes: list[fx.Node], writer: Writer, target: Target) -> fx.Node | None:
    converts = not nodes or _try_conversion(nodes, writer, target)
    if converts:
        return None
    if len(nodes) > 1:
        middle = len(nodes) // 2
        return _bisect_nodes(nodes[:middle], writer, target) or _bisect_nodes(nodes[middle:], writer, target)
    if converts is None:
        return None
    # Complex tensors fail in every operator, so the first one that has them is the cause.
    (node,) = nodes
    has_complex = any(x.is_complex() for x in _get_tensors(node))
    return node if has_complex or _try_conversion(nodes, writer, target, is_control=True) else None


def _get_tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


class _IsolatedNodes(torch.nn.Module):
    """Runs nodes side by side on their weights and on float inputs, cast to the types that they take."""

    def __init__(self, graph: fx.GraphModule, nodes: list[fx.Node], is_control: bool) -> None:
        super().__init__()
        operands = {operand: None for node in nodes for operand in node.all_input_nodes}
        self.nodes, self.is_control = nodes, is_control
        self.weights = {x: getattr(graph, str(x.target)) for x in operands if x.op == "get_attr"}
        self.placeholders = [x for x in operands if x not in self.weights]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = {
            x: tensor.to(x.meta["val"].dtype) for x, tensor in zip(self.placeholders, inputs, strict=True)
        }
        results = list(values.values())
        if not self.is_control:
            values |= self.weights
            calls = ((x.target, *fx.map_arg((x.args, x.kwargs), values.__getitem__)) for x in self.nodes)
            results = pytree.tree_leaves([op(*args, **kwargs) for op, args, kwargs in calls if callable(op)])
        # Negation gives each result a node of its own, and no target fuses it into the preceding operator.
        return tuple(-(x.real if x.is_complex() else x).float() for x in results)


def _try_conversion(
    nodes: list[fx.Node], writer: Writer, target: Target, is_control: bool = False
) -> bool | None:
    """Whether the nodes convert in isolation, or with `is_control` only their casts. None if untestable."""
    try:
        module = _IsolatedNodes(writer.graph, nodes, is_control)
        graph = capture_graph(module, [torch.zeros(x.meta["val"].shape) for x in module.placeholders])
    except Exception:  # An operand is not a tensor of static shape.
        return None
    try:
        trial_writer = type(writer)(graph, describe_graph(graph))
        with TemporaryDirectory() as directory:
            path = Path(directory, "operators" + target.suffix)
            trial_writer.write(path, "fp32", [])
            trial_writer.load_artifact(path, "fp32")
            trial_writer.compile_artifact(path)
    except Exception:
        return False
    return True
