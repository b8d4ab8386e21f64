"""Convert a lowered PyTorch graph to a float32 .tflite graph with NHWC inputs and outputs.

The ops in `ops/`, which are all of most models, are written directly. litert-torch converts any others.
"""

import operator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from ....runtimes.bundle.manifest import ModelInfo
from ....scan.torch_private import pytree
from ...graph.capture import get_module_name
from ..fusion.fused_scan import FusedScan
from .decompositions import VALUES_ONLY_DECOMPOSITIONS
from .fallback import convert_fallback_subgraph
from .flatbuffer import schema
from .graph import Graph
from .ops.arithmetic import ArithmeticRecorder
from .ops.fused_scan import FusedScanRecorder
from .ops.indexing import IndexingRecorder
from .ops.spatial import NHWC, SpatialRecorder
from .passes import run_passes
from .views import Frame, View, create_view, get_frame_shape


class LiteRTRecorder(ArithmeticRecorder, FusedScanRecorder, IndexingRecorder, SpatialRecorder):
    """Every handler."""


def convert_module(lowered: fx.GraphModule, info: ModelInfo) -> Graph:
    """Convert a module to a graph that is legalized for GPU delegates.

    Args:
        lowered: The captured graph, with a submodule for each scan.
        info: Gives the names of the inputs and outputs.

    Returns:
        The float32 graph.
    """
    translator = _Translator(lowered)
    graph = translator.graph
    run_passes(graph)
    producers = graph.get_producers()
    for index, tensor in enumerate(graph.outputs):
        if tensor not in producers or tensor in graph.outputs[:index]:
            # A tensor has one name, so an output that is an input, a constant or another output needs a copy.
            shape = graph.get_shape(tensor)
            graph.outputs[index] = graph.emit_data_movement("RESHAPE", tensor, [shape], shape)
    signature = graph.model.signatureDefs[0]
    signature.inputs = [schema.TensorMapT(spec.name) for spec in info.inputs]
    signature.outputs = [schema.TensorMapT(spec.name) for spec in info.outputs]
    return graph


class _Translator:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph = module, Graph()
        self.recorder = LiteRTRecorder(self.graph)
        self.values: dict[fx.Node, Any] = {}
        """What the recorder can read: a node's constant value, or its float32 meta tensors."""
        self.boundary_views: dict[fx.Node, View] = {}
        """The model's inputs, and the results of the fallback nodes."""
        self.fallback_nodes: dict[fx.Node, None] = {}

        with torch.inference_mode():
            for node in module.graph.nodes:
                self._translate_node(node)
        for node in pytree.tree_leaves(module.graph.output_node().args):
            self.graph.outputs.append(self._arrange_node(node, _get_io_frame(node)))
        if self.fallback_nodes:
            self._convert_fallback_nodes()
        self.graph.eliminate_dead_code()

    def _translate_node(self, node: fx.Node) -> None:
        is_scan = node.op == "call_module"
        self.graph.scope = get_module_name(node).replace("/", "_") + (f"/{node.target}" if is_scan else "")
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self.module)
            self.values[node] = value.detach() if isinstance(value, Tensor) else value
        elif node.op == "placeholder":
            self.graph.inputs.append(self._add_boundary_tensor(node, _get_io_frame(node)))
        elif node.op != "output":
            if all(x in self.values for x in node.all_input_nodes):
                function: Any = self.module.get_submodule(str(node.target)) if is_scan else node.target
                if function in VALUES_ONLY_DECOMPOSITIONS and all(x.args[1] == 0 for x in node.users):
                    function = VALUES_ONLY_DECOMPOSITIONS[function]
                args: Any
                args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), self.values.__getitem__)
                self.recorder.views.prefers_row_major = is_scan
                if isinstance(function, FusedScan):
                    self.values[node] = self.recorder.record_fused_scan(function, args, node.meta["val"])
                    return
                # An op may also lack a meta kernel, or a decomposition may not run on meta tensors.
                with suppress(RuntimeError), self.recorder:
                    self.values[node] = function(*args, **kwargs)
                    return
            self.fallback_nodes[node] = None
            example: Any = node.meta.get("val")
            is_static = isinstance(example, Tensor) and all(isinstance(size, int) for size in example.shape)
            is_output = any(user.op == "output" for user in node.users)
            if is_static and (is_output or example.dtype == torch.float32):
                self._add_boundary_tensor(node, range(example.dim()))

    def _add_boundary_tensor(self, node: fx.Node, frame: Frame) -> int:
        example = node.meta["val"]
        dtype = str(example.dtype).removeprefix("torch.")
        tensor = self.graph.add_tensor(get_frame_shape(example.shape, frame), dtype)
        view = self.boundary_views[node] = create_view(tensor, example.shape, frame, frame == NHWC)
        if example.dtype == torch.float32:
            self.values[node] = self.recorder.create_meta_tensor(view, example.shape)
        return tensor

    def _arrange_node(self, node: fx.Node, frame: Frame) -> int:
        if (view := self.boundary_views.get(node)) is None:
            value, views = self.values[node], self.recorder.views
            view = self.recorder.get_handle(value) if value.is_meta else views.add_constant(value.numpy())
        self.graph.scope = self.graph.get_name(view.tensor).partition("/")[0]
        return self.recorder.views.arrange(view, frame)

    def _convert_fallback_nodes(self) -> None:
        nodes = self.fallback_nodes
        sources = {x: None for node in nodes for x in node.all_input_nodes if x not in nodes}
        constants = {
            x: self.values[x]
            for x in sources
            if x not in self.boundary_views and not getattr(self.values[x], "is_meta", False)
        }
        inputs = {x: self._arrange_node(x, range(x.meta["val"].dim())) for x in sources if x not in constants}
        outputs = {x: self.boundary_views[x].tensor for x in nodes if x.users.keys() - nodes.keys()}
        convert_fallback_subgraph(self.graph, list(nodes), constants, inputs, outputs)


def _get_io_frame(node: fx.Node) -> Frame:
    rank = node.meta["val"].dim()
    return NHWC if rank == len(NHWC) else range(rank)
