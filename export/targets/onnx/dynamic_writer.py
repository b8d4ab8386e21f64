"""The ONNX target for graphs with symbolic sizes.

The direct converter and the fusion pass need static shapes. So torch.onnx converts this whole graph, and each
scan becomes a call of a function from `dynamic_functions`.
"""

import ast
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, fx, nn
from torch.fx.traceback import preserve_node_meta

from ....runtimes.bundle.manifest import METADATA_KEY, ModelInfo, to_json
from ....runtimes.runners.onnx import FUSED_SCANS_KEY
from ....scan.kernels.schema import DOMAIN, DOMAIN_VERSION, get_signature
from ....scan.shape import ScanShape
from ...graph.capture import create_example_inputs
from ...graph.lowering import SCAN_MARK, apply_decompositions
from ...graph.nodes import CHUNK_SCAN, SCAN
from .convert import IR_VERSION, OPSET, apply_spec
from .dynamic_functions import CHUNK_SCAN_NAME, create_scan_functions, get_selective_scan_name
from .fallback import convert_with_torch_onnx, remove_metadata
from .function_check import verify_functions
from .writer import OnnxWriter

CHECKED_SIZES = {"batch": 3, "length": 149}


class DynamicOnnxWriter(OnnxWriter):
    lowerings = ("scan",)

    def choose_lowering(self, shape: ScanShape) -> str:
        return "scan"

    @cached_property
    def fp32(self) -> onnx.ModelProto:
        module = fx.GraphModule(self.graph, deepcopy(self.graph.graph))
        for scan in module.graph.find_nodes(op="call_function", target=SCAN):
            _absorb_softplus(scan)
        module.graph.eliminate_dead_code()
        scan_calls = {SCAN: _call_selective_scan, CHUNK_SCAN: _call_chunk_scan}
        apply_decompositions(module, self.decompositions | scan_calls)
        input_axes = [spec.dynamic_axes for spec in self.info.inputs]
        inputs = create_example_inputs(self.graph)
        model = convert_with_torch_onnx(_InterpretedGraph(module).eval(), inputs, OPSET, input_axes)

        for index, node in enumerate(model.graph):
            kind = SCAN_MARK if node.domain == DOMAIN else node.op_type
            node.name = f"{_get_module_name(node)}/{kind}_{index}"
        remove_metadata(model.graph)
        _name_interface(model.graph, self.info)
        model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "tumamba", None
        model.metadata_props[METADATA_KEY] = to_json(self.info).decode()
        if fused_count := sum(node.domain == DOMAIN for node in model.graph):
            model.metadata_props[FUSED_SCANS_KEY] = str(fused_count)
        model.functions.update({function.identifier(): function for function in create_scan_functions(OPSET)})
        for cleanup_pass in (passes.RemoveUnusedFunctionsPass, passes.NameFixPass):
            cleanup_pass()(model)
        return ir.to_proto(model)

    def compile_artifact(self, path: Path) -> list[str]:
        """Check the functions alone, at a fixed batch size and length."""
        model = ir.load(path)
        for node in (node for node in model.graph if node.domain == DOMAIN):
            for operand, shape in zip(node.inputs, get_signature(node.op_type).inputs.values(), strict=False):
                names = shape.split()
                if "channels_first" in node.attributes and "length" in names:
                    names.append(names.pop(1))
                if operand is not None and operand.shape is not None:
                    operand.shape = ir.Shape(list(map(CHECKED_SIZES.get, names, operand.shape)))
        return verify_functions(ir.to_proto(model))


class _InterpretedGraph(nn.Module):
    """Runs a graph so that tracing keeps the module that each node came from."""

    def __init__(self, source: fx.GraphModule) -> None:
        super().__init__()
        self.source = source

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with preserve_node_meta():
            return fx.Interpreter(self.source).run(*inputs)


def _get_module_name(node: ir.Node) -> str:
    # The last scope is the ATen op.
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    return scopes[-1].removeprefix("model").lstrip(".") if scopes else ""


def _absorb_softplus(scan: fx.Node) -> None:
    """Leave a softplus of delta to the kernel, where it costs far less than its fifteen ops."""
    delta = scan.args[1]
    if (
        isinstance(delta, fx.Node)
        and delta.target is torch.ops.aten.softplus.default
        and len(delta.args) == 1
    ):
        scan.update_arg(1, delta.args[0])
        scan.update_kwarg("delta_softplus", True)


def _call_function(
    name: str, inputs: list[Tensor | None], shapes: list[torch.Size], **attributes: Any
) -> list[Tensor]:
    return list(
        torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{name}",
            inputs,
            attributes,
            dtypes=[torch.float32] * 2,
            shapes=shapes,
            version=DOMAIN_VERSION,
        )
    )


def _call_selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, delta_softplus: bool = False
) -> tuple[Tensor, Tensor]:
    groups, y_shape = B.shape[1], u.shape
    u, delta = u.unflatten(1, (groups, -1)), delta.unflatten(1, (groups, -1))
    rates = A.unflatten(0, (groups, -1)).mT
    y, last_state = _call_function(
        get_selective_scan_name(delta_softplus),
        [u, delta, rates, B, C],
        [y_shape, torch.Size((u.shape[0], *rates.shape))],
        channels_first=1,
        delta_softplus=int(delta_softplus),
    )
    return y, last_state.mT.flatten(1, 2)


def _call_chunk_scan(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if initial_states is None:
        initial_states = x.new_zeros(x.shape[0], *x.shape[2:], B.shape[3])
    inputs = [x, dt, B, C, log_decay, None, None, None, initial_states]
    y, final_states = _call_function(CHUNK_SCAN_NAME, inputs, [x.shape, initial_states.shape])
    return y, final_states


def _name_interface(graph: ir.Graph, info: ModelInfo) -> None:
    for index, output in enumerate(graph.outputs):
        # An output needs a name of its own, which an input, a weight or a repeated output cannot give.
        if output.producer() is None or output in graph.outputs[:index]:
            graph.append(copy := ir.node("Identity", [output], name=f"Output_{index}"))
            graph.outputs[index] = copy.outputs[0]
    for value, spec in zip((*graph.inputs, *graph.outputs), info.inputs + info.outputs, strict=True):
        apply_spec(value, spec)


WRITER = DynamicOnnxWriter
