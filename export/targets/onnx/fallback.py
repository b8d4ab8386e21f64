"""Convert ops with torch.onnx, into a graph that can be spliced into a model or saved."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from ....scan.torch_private import OpOverload, list_scalar_parameters
from ...graph.capture import create_dynamic_shapes


def convert_with_torch_onnx(
    module: nn.Module, inputs: Sequence[Tensor], opset: int, input_axes: Sequence[Sequence[int]] = ()
) -> ir.Model:
    """Trace and convert a module.

    Args:
        module: The module, in eval mode.
        inputs: Example inputs, whose values are not used.
        opset: The ONNX opset.
        input_axes: The dynamic axes of each input.

    Returns:
        The optimized model. Its nodes still have the metadata that `remove_metadata` clears.
    """
    from onnxscript import optimizer

    dynamic_shapes = create_dynamic_shapes(inputs, input_axes)
    traced = torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes, strict=False)
    for node in traced.graph.nodes:
        _promote_integer_scalars(node)
    traced.graph_module.recompile()
    program = torch.onnx.export(traced, opset_version=opset, optimize=False, verbose=False)
    assert program is not None
    model = optimizer.optimize(program.model, num_iterations=1)
    # Two rewrites of ops with the same input give their initializers one name, and so drop one of them.
    operands = dict.fromkeys(x for node in model.graph for x in node.inputs if x is not None)
    for index, value in enumerate(operands):
        if value.const_value is not None and value.producer() is None and not value.is_initializer():
            value.name = f"{value.name}_{index}"
            model.graph.register_initializer(value)
    return model


def _promote_integer_scalars(node: fx.Node) -> None:
    """Make the scalars of an op on floats floats. torch.onnx gives `clamp(x, 0.1, 1)` bounds of two types."""
    operands = [x.meta.get("val") for x in node.all_input_nodes]
    if not isinstance(node.target, OpOverload) or not any(
        isinstance(x, Tensor) and x.is_floating_point() for x in operands
    ):
        return
    for index, name in list_scalar_parameters(node.target).items():
        if index < len(node.args) and type(value := node.args[index]) is int:
            node.update_arg(index, float(value))
        elif type(value := node.kwargs.get(name)) is int:
            node.update_kwarg(name, float(value))


def remove_metadata(graph: ir.Graph) -> None:
    """Remove the stack traces, which contain paths from the exporting machine."""
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.doc_string = None
        for holder in filter(None, (node, *node.inputs, *node.outputs)):
            holder.metadata_props.clear()
