"""The layers of the captured graph, which give a target's layers the user's names."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from torch import fx

from ...runtimes.errors import TumambaError, format_parameter
from ...scan.torch_private import OpOverload
from ..graph.nodes import get_module_name
from .graph import Op

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
TRANSPOSED_CONVOLUTIONS = {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "addmm"}
COMPARED_FILTER_COUNT = 16
MIN_SIMILARITY = 0.9


@dataclass(frozen=True, eq=False)
class SourceLayer:
    node: fx.Node
    name: str
    filters: np.ndarray
    """(output channels, fan-in). A batch of weight matrices is concatenated along the first axis."""
    channel_axis: int
    """Of the node's result."""


SourceFilter = tuple[SourceLayer, int]
"""A layer, and a row of its `filters`."""


def find_source_layers(graph: fx.GraphModule) -> list[SourceLayer]:
    """Return the convolutions and matrix products in `graph` that have constant weights."""
    layers = []
    for node in graph.graph.nodes:
        if isinstance(node.target, OpOverload) and (operand := _find_weight(node)):
            weight_node, weight_axes, channel_axis = operand
            weight = operator.attrgetter(str(weight_node.target))(graph).detach().numpy()
            if "conv" in node.target.overloadpacket.__name__:
                filters = np.moveaxis(weight, weight_axes, (0, 1)).reshape(weight.shape[weight_axes[0]], -1)
            else:
                filters = np.moveaxis(weight, weight_axes, (-2, -1)).reshape(-1, weight.shape[weight_axes[1]])
            name = weight_node.meta.get("parameter_name", "").removesuffix(".weight") or get_module_name(node)
            layers.append(SourceLayer(node, name, filters, channel_axis))
    return layers


def _find_weight(node: Any) -> tuple[fx.Node, tuple[int, int], int] | None:
    """Return a layer's weight, the weight's output and input axes, and the result's channel axis."""
    op_name, args = node.target.overloadpacket.__name__, node.args
    operands: list[tuple[Any, tuple[int, int], int]] = []
    if op_name in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {"convolution"}:
        is_transposed = op_name in TRANSPOSED_CONVOLUTIONS or (op_name == "convolution" and args[6])
        operands = [(args[1], (1, 0) if is_transposed else (0, 1), 1 - args[1].meta["val"].dim())]
    elif op_name == "linear":
        operands = [(args[1], (0, 1), -1)]
    elif op_name in MATRIX_PRODUCTS and node.meta["val"].dim() > 1:
        operands = [(args[-1], (-1, -2), -1), (args[-2], (-2, -1), -2)]
    elif op_name == "einsum" and len(args[1]) == 2 and "->" in args[0]:
        *terms, result = args[0].replace(" ", "").replace("->", ",").split(",")
        for weight, own, other in zip(args[1], terms, terms[::-1], strict=True):
            outputs = [letter for letter in own if letter.isalpha() and letter not in other]
            inputs = [letter for letter in own if letter not in result]
            if len(outputs) == len(inputs) == 1 and outputs != inputs and "." not in own:
                axes = own.index(outputs[0]), own.index(inputs[0])
                operands.append((weight, axes, result.index(outputs[0]) - len(result)))
    return next((x for x in operands if x[0].op == "get_attr" and x[0].meta["val"].dim() > 1), None)


def match_layers(ops: Sequence[Op], sources: Sequence[SourceLayer]) -> dict[Op, list[SourceFilter | None]]:
    """Find the origin of a target's layers by their weights, since converters rename and fuse ops.

    A whole layer is recognized by its filters' directions, which survive a folded scale. A layer that was
    split or merged is recognized filter by filter.

    Args:
        ops: The target's layers.
        sources: The captured graph's layers.

    Returns:
        For each op, the origin of each filter. A filter that a converter introduced has None.
    """
    directions_by_shape: dict[tuple[int, ...], dict[SourceLayer, np.ndarray]] = defaultdict(dict)
    filters_by_key: dict[int, SourceFilter] = {}
    for source in sources:
        directions_by_shape[source.filters.shape][source] = _compute_directions(source.filters)
        filters_by_key |= {key: (source, row) for row, key in enumerate(_hash_filters(source.filters))}
    matches: dict[Op, list[SourceFilter | None]] = {}
    matched_sources: set[SourceLayer] = set()
    for op in ops:
        assert op.layer
        filters = op.layer.get_filters()
        filters = filters.reshape(len(filters), -1)
        directions = _compute_directions(filters)
        similarities = {
            source: round(float(np.abs((directions * other).sum(1)).mean()), 4)
            for source, other in directions_by_shape[filters.shape].items()
        }
        # Layers with equal weights are paired in order.
        best = max(similarities, key=lambda x: (similarities[x], x not in matched_sources), default=None)
        if best and similarities[best] >= MIN_SIMILARITY:
            matches[op] = [(best, row) for row in range(len(filters))]
            matched_sources.add(best)
        else:
            rows = zip(_hash_filters(filters), filters.any(1), strict=True)
            matches[op] = [filters_by_key.get(key) if is_nonzero else None for key, is_nonzero in rows]
    return matches


def _hash_filters(filters: np.ndarray) -> list[int]:
    """The hash ignores the order of a filter's weights, which a reversed scan direction changes."""
    return [hash(row.tobytes()) for row in np.sort(filters)]


def _compute_directions(filters: np.ndarray) -> np.ndarray:
    rows = filters[:COMPARED_FILTER_COUNT].astype(float) + 1e-30
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def matches_patterns(names: Iterable[str], patterns: Sequence[str]) -> bool:
    """Return whether a module in `names`, or one that contains it, matches one of the glob `patterns`."""
    return any(fnmatchcase(name, x) or fnmatchcase(name, f"{x}.*") for name in names for x in patterns)


def check_keep_float(graph: fx.GraphModule, patterns: Sequence[str]) -> None:
    """Raise a TumambaError for a pattern that matches no module of the captured graph.

    Args:
        graph: The captured graph.
        patterns: Module names or glob patterns.
    """
    layer_names = [layer.name for layer in find_source_layers(graph)]
    names = {*layer_names, *(get_module_name(x) for x in graph.graph.nodes if x.op == "call_function")}
    for pattern in patterns:
        if not matches_patterns(names, [pattern]):
            raise TumambaError(
                f"{format_parameter('keep_float', pattern)} matches no module. "
                f"The layers are: {format_names(layer_names)}."
            )


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Return the first `max_count` distinct names, and the number of the others."""
    names = list(dict.fromkeys(names))
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
