"""Attribute the events of ONNX Runtime's profiler to modules, by the node names that export writes."""

import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from ...runners.onnx import OnnxRunner
from ...utils.onnx_metadata import OnnxNode, read_onnx_nodes

# "module.path/Op_N", to which the optimizer may add a prefix or a suffix.
NODE_NAME = re.compile(r"([^/]*)/\w+_\d+")
OPTIMIZER_PREFIX = re.compile(r"^(?:InsertedPrecisionFreeCast_|fused )+")
INLINED_NODE_NAME = re.compile(r"_inlfunc_([^_]+)_")
RUNTIME_MODULE = "(inserted by the runtime)"


def profile_modules(
    path: Path, backend: str, threads: int | None, inputs: list[np.ndarray], run_count: int
) -> dict[str, float]:
    """Measure each module's time.

    Args:
        path: The artifact.
        backend: A CPU backend.
        threads: The thread count.
        inputs: The model's inputs.
        run_count: The number of timed runs, after one for warm-up.

    Returns:
        Each module's time in ms, excluding its submodules. Empty if the file has no module names.
    """
    nodes = [node for node in read_onnx_nodes(path) if NODE_NAME.match(node.name)]
    if not nodes:
        return {}
    attribution = _NodeAttribution(nodes)
    durations_us, end_us = defaultdict(list), 0
    events = OnnxRunner(path, threads, backend).trace_nodes(inputs, run_count + 1)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] + event["dur"] > end_us:  # Otherwise it is in the body of a Scan.
            durations_us[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(
                event["dur"]
            )
            end_us = event["ts"] + event["dur"]
    times_ms: dict[str, float] = defaultdict(float)
    for (node_name, op_type), durations in durations_us.items():
        modules = attribution.find_modules(node_name, op_type)
        for module in modules:
            times_ms[module] += statistics.median(durations[1:] or durations) / 1e3 / len(modules)
    return times_ms


class _NodeAttribution:
    """Maps the nodes of ONNX Runtime's optimized graph to the modules of the file's `nodes`."""

    def __init__(self, nodes: list[OnnxNode]) -> None:
        self._nodes = nodes
        self._producers = {output: node for node in nodes for output in node.outputs}
        self._use_counts = Counter(name for node in nodes for name in node.inputs)

    def find_modules(self, node_name: str, op_type: str) -> list[str]:
        """Return the modules that share the node's time equally."""
        node_name = OPTIMIZER_PREFIX.sub("", node_name)
        # An inlined function's nodes do not name their call. Its calls have equal shapes, so equal times.
        if match := INLINED_NODE_NAME.match(node_name):
            return [_get_module(node.name) for node in self._nodes if node.op_type == match[1]] or [
                RUNTIME_MODULE
            ]
        # A node in the blocked layout is named after its output, which may be a fused activation's.
        if node := self._producers.get(node_name.removesuffix("_nchwc")):
            return [_get_module((self._find_fused_node(node, op_type) or node).name)]
        return [_get_module(node_name)]

    def _find_fused_node(self, node: OnnxNode, op_type: str, max_depth: int = 2) -> OnnxNode | None:
        if node.op_type == op_type:
            return node
        for name in node.inputs if max_depth else ():
            is_fusible = name in self._producers and self._use_counts[name] == 1
            if is_fusible and (fused := self._find_fused_node(self._producers[name], op_type, max_depth - 1)):
                return fused
        return None


def _get_module(node_name: str) -> str:
    return match[1] if (match := NODE_NAME.match(node_name)) else RUNTIME_MODULE
