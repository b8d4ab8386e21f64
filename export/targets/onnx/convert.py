"""Convert a lowered PyTorch graph to a float32 ONNX model.

`ops` writes nearly all of a Mamba model directly. torch.onnx converts the remaining nodes as one fallback
subgraph, whose inputs and outputs are where the two parts meet.
"""

import operator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, fx

from ....runtimes.bundle.manifest import ModelInfo, TensorSpec
from ....scan.kernels.schema import DOMAIN, DOMAIN_VERSION, SCAN_SIGNATURES
from ....scan.torch_private import OpOverload, pytree
from ...graph.nodes import get_module_name, has_symbolic_shape
from ..base import SCAN_MARK
from ..fusion.addressing import is_static_float
from ..fusion.fused_ops import FusedOp
from .fallback import convert_with_torch_onnx, remove_metadata
from .functions import Functions
from .graph import Graph
from .ops import OnnxRecorder

# TensorRT 10.3 and every ONNX Runtime since 1.14 load these.
OPSET = 18
IR_VERSION = 8
CLEANUP_PASSES = [passes.RemoveUnusedNodesPass, passes.IdentityEliminationPass, passes.NameFixPass]


def convert_to_onnx(lowered: fx.GraphModule, info: ModelInfo) -> ir.Model:
    """Convert a writer's `lowered` graph.

    Args:
        lowered: A graph whose scans are submodules.
        info: Names the inputs and outputs.

    Returns:
        The model, without metadata.
    """
    converter = _DirectConverter(lowered)
    graph, functions = converter.graph, list(converter.functions.definitions.values())
    inputs = [converter.get_value(node) for node in lowered.graph.find_nodes(op="placeholder")]
    results = map(converter.get_value, pytree.tree_leaves(lowered.graph.output_node().args))
    # An output needs a name of its own, which an input, a weight or a repeated output cannot give.
    outputs = [graph.add_op("Identity", [x], ()) for x in results]
    opsets = {"": OPSET} | ({DOMAIN: DOMAIN_VERSION} if functions else {})
    initializers = list(graph.constants.values())
    main = ir.Graph(
        inputs, outputs, nodes=graph.nodes, initializers=initializers, opset_imports=opsets, name="main"
    )
    if converter.fallback_nodes:
        convert_fallback_subgraph(main, converter)
    for value, spec in zip(inputs + outputs, info.inputs + info.outputs, strict=True):
        apply_spec(value, spec)
    model = ir.Model(main, ir_version=IR_VERSION, producer_name="tumamba", functions=functions)
    for cleanup_pass in CLEANUP_PASSES:
        cleanup_pass()(model)
    for function in functions:
        _clear_types(function)
    return model


def apply_spec(value: ir.Value, spec: TensorSpec) -> None:
    """Give an input or output its name, type and shape. Each dynamic axis gets a name of its own."""
    sizes = [f"{spec.name}_axis_{i}" if i in spec.dynamic_axes else size for i, size in enumerate(spec.shape)]
    value.name, value.shape = spec.name, ir.Shape(sizes)
    value.dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))


def _clear_types(function: ir.Function) -> None:
    """Before IR version 10, a function's value types would be stored in the main graph under other names."""
    for value in (*function.inputs, *(x for node in function for x in node.outputs)):
        value.type, value.shape = None, None


class _DirectConverter:
    """Writes the nodes that it can, and lists the others in `fallback_nodes`."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph, self.functions = module, Graph(), Functions(OPSET)
        self.fallback_nodes: dict[fx.Node, None] = {}
        self._recorder = OnnxRecorder(self.graph)
        self._tensors: dict[fx.Node, Any] = {}
        """A weight's value, or a meta tensor for each node that is float32 and of static shape."""
        self._other_values: dict[fx.Node, ir.Value] = {}
        """The inputs and outputs that are not float32, which only fallback nodes use or compute."""
        with torch.no_grad():
            for node in module.graph.nodes:
                self._visit_node(node)

    def get_value(self, node: fx.Node) -> ir.Value:
        if node.op == "get_attr" and not self._tensors[node].is_floating_point():
            return self.graph.add_constant(self._tensors[node].numpy())
        if node in self._tensors:
            return self._recorder.get_handle(self._tensors[node])
        shape = (
            () if has_symbolic_shape(node) else node.meta["val"].shape
        )  # The fallback replaces such a value.
        return self._other_values.setdefault(node, self.graph.create_value(shape))

    def _visit_node(self, node: fx.Node) -> None:
        self.graph.name_prefix = f"{get_module_name(node)}/"
        if node.op == "get_attr":
            self._tensors[node] = operator.attrgetter(str(node.target))(self.module)
        elif node.op == "call_module":
            submodule = self.module.get_submodule(str(node.target))
            if not isinstance(submodule, FusedOp) or submodule.signature in SCAN_SIGNATURES:
                self.graph.name_prefix += f"{SCAN_MARK}_"
            self._tensors[node] = self._record_node(node, submodule)
        elif node.op != "output":
            if node.op == "call_function" and self._can_record(node):
                with suppress(NotImplementedError):
                    self._tensors[node] = self._record_node(node, node.target)
                    return
            if node.op != "placeholder":
                self.fallback_nodes[node] = None
            if is_static_float(node.meta.get("val")):
                shape = node.meta["val"].shape
                self._tensors[node] = self._recorder.create_meta_tensor(self.graph.create_value(shape), shape)

    def _can_record(self, node: fx.Node) -> bool:
        operands = [self._tensors.get(x) for x in node.all_input_nodes]
        if node.target is operator.getitem:
            return operands[0] is not None
        results = pytree.tree_leaves(node.meta.get("val"))
        return all(isinstance(x, Tensor) and x.numel() for x in operands) and all(
            map(is_static_float, results)
        )

    def _record_node(self, node: fx.Node, function: Any) -> Any:
        arguments: Any = fx.map_arg((node.args, dict(node.kwargs)), self._tensors.__getitem__)
        args, kwargs = arguments
        if isinstance(function, OpOverload):
            return self._recorder.record_op(function, args, kwargs, node.meta["val"])
        if isinstance(function, FusedOp):
            return self.functions.record_call(self._recorder, function, args, node.meta["val"])
        with self._recorder:
            return function(*args, **kwargs)


def convert_fallback_subgraph(main: ir.Graph, converter: _DirectConverter) -> None:
    """Convert the nodes that were not written directly with torch.onnx, and splice them into `main`."""
    fallback = converter.fallback_nodes
    outputs = [node for node in fallback if node.users.keys() - fallback.keys()]
    if not outputs:
        return
    operands = {x: None for node in fallback for x in node.all_input_nodes if x not in fallback}
    inputs = [x for x in operands if x.op != "get_attr"]
    subgraph = fx.Graph()
    copies = {x: subgraph.placeholder(x.name) for x in inputs}
    for node in (*operands, *fallback):
        if node not in copies:
            copies[node] = subgraph.node_copy(node, copies.__getitem__)
    subgraph.output(tuple(copies[node] for node in outputs))
    values = [x.meta["val"] for x in inputs]
    examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values]
    module = fx.GraphModule(converter.module, subgraph).eval()
    converted = convert_with_torch_onnx(module, examples, OPSET).graph

    nodes, weights, results = list(converted), list(converted.initializers.values()), list(converted.outputs)
    _name_nodes_by_module(results, outputs)
    remove_metadata(converted)
    converted.outputs.clear()
    converted.initializers.clear()
    converted.remove(nodes)
    ir.convenience.replace_all_uses_with(list(converted.inputs), list(map(converter.get_value, inputs)))
    ir.convenience.replace_all_uses_with(list(map(converter.get_value, outputs)), results)
    main.extend(nodes)
    for weight in weights:
        main.register_initializer(weight)
    main.sort()


def _name_nodes_by_module(results: list[ir.Value], origins: list[fx.Node]) -> None:
    """Each node takes the module of the first result that depends on it."""
    named: set[ir.Node] = set()
    for result, origin in zip(results, origins, strict=True):
        pending = [result.producer()]
        while pending:
            if (node := pending.pop()) is not None and node not in named:
                node.name = f"{get_module_name(origin)}/{node.op_type}_fallback_{len(named)}"
                named.add(node)
                pending += node.predecessors()
