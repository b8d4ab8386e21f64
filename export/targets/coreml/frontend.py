"""Export a lowered model to the form that coremltools' PyTorch frontend takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import annotate, preserve_node_meta

from ....scan.torch_private import OpOverload, is_mutable_op, pytree, skip_dialect_verification
from ...graph.capture import get_module_name

aten = torch.ops.aten

MODULE_KEY = "tumamba_module"


class _AnnotatingInterpreter(fx.Interpreter):
    """Tags the ops that each node traces to with its module's name, or with its lowered scan's."""

    def run_node(self, n: fx.Node) -> Any:
        if n.op not in ("call_function", "call_module"):
            return super().run_node(n)
        scan_suffix = f".{n.target}" if n.op == "call_module" else ""
        with annotate({MODULE_KEY: get_module_name(n) + scan_suffix}):
            return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))


class _PackageOutputs(nn.Module):
    def __init__(self, model: fx.GraphModule, mask_threshold: float | None) -> None:
        super().__init__()
        self.model, self.mask_threshold = model, mask_threshold

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = pytree.tree_leaves(_AnnotatingInterpreter(self.model).run(*inputs))
        if self.mask_threshold is None:
            # An output needs at least one axis, and an op that is not another output or an input.
            return tuple(x.reshape(x.shape or 1) * 1 for x in outputs)
        # Segmentation viewers, such as Xcode's preview, draw a map of class indices.
        (logits,) = outputs
        return logits, (logits.reshape(logits.shape[2:]) > self.mask_threshold).int()


def export_program(
    lowered: fx.GraphModule, inputs: Sequence[Tensor], mask_threshold: float | None
) -> torch.export.ExportedProgram:
    """Trace a model, and decompose the ops that coremltools lacks.

    Args:
        lowered: The model, with its scans lowered.
        inputs: Example inputs.
        mask_threshold: If not None, adds an int32 output that thresholds the model's only output.

    Returns:
        A program in which each node's `stack_trace` is its module's name, which MIL ops inherit.
    """
    with preserve_node_meta():
        program = torch.export.export(_PackageOutputs(lowered, mask_threshold), tuple(inputs), strict=False)
    attempted_ops = set()
    while ops := {node.target for node in program.graph.nodes if _is_unsupported(node)} - attempted_ops:
        attempted_ops |= ops
        table = torch.export.default_decompositions()
        program = program.run_decompositions({op: table[op] for op in ops if op in table})
    for run_pass in PASSES:
        run_pass(program.graph)
    # The graph is already functional, and tracing it again would double the export time.
    skip_dialect_verification(program)
    return program


def _is_unsupported(node: fx.Node) -> bool:
    from coremltools.converters.mil.frontend.torch import is_torch_fx_node_supported

    if not isinstance(node.target, OpOverload):
        return False
    return is_mutable_op(node.target) or not is_torch_fx_node_supported(node)


def _replace_alias_with_clone(graph: fx.Graph) -> None:
    """coremltools has no alias op, which is what a slice of a whole axis becomes."""
    for node in graph.find_nodes(op="call_function", target=aten.alias.default):
        node.target = aten.clone.default


def _eliminate_dead_code(graph: fx.Graph) -> None:
    """coremltools fails on unused results, such as a maximum's indices."""
    graph.eliminate_dead_code()


def _store_module_names(graph: fx.Graph) -> None:
    for node in graph.nodes:
        node.meta["stack_trace"] = node.meta.get("custom", {}).get(MODULE_KEY, "")


PASSES = (_replace_alias_with_clone, _eliminate_dead_code, _store_module_names)
