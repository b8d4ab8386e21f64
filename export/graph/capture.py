"""Capture a module as one functional graph whose scans are opaque ops."""

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from ...runtimes.bundle.manifest import ModelInfo, Normalization, TensorSpec, to_json
from ...runtimes.errors import TumambaError
from ...scan.source_location import describe_call_site, is_internal_file
from ...scan.standins import UncoveredKernelError, mamba_standins
from ...scan.standins.python_scans import replace_python_scans
from ...scan.torch_private import get_traced_size, pytree, record_stack_frames
from ..loading.search_paths import list_model_directories
from .functionalization import try_functionalize
from .nodes import CHUNK_SCAN, SCAN, get_module_name, get_source_location
from .sampling import DeterministicMode
from .subclasses import bypass_tensor_subclasses
from .validation import check_deterministic

__all__ = ["CHUNK_SCAN", "SCAN", "get_module_name", "get_source_location"]

aten = torch.ops.aten


class Exportable(nn.Module):
    """A model with the interface of its artifacts: tensor inputs, and a flat tuple of outputs.

    Args:
        model: The user's model.
        normalization: Applied to the first input, if given.
        rank: The rank of the first input.
        forward_kwargs: Constant keyword arguments of the model's `forward`.
        deterministic: Whether to replace sampling by its noise-free result.
        integer_outputs: Whether integer and boolean outputs are int64. All others are float32.
    """

    mean: Tensor | None
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        normalization: Normalization | None,
        rank: int,
        forward_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool = False,
        integer_outputs: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.forward_kwargs = model, dict(forward_kwargs or {})
        self.deterministic, self.integer_outputs = deterministic, integer_outputs
        self.register_buffer("mean", None)
        if normalization:
            channel_shape = (1, -1) + (1,) * (rank - 2)
            self.mean = torch.tensor(normalization.mean).reshape(channel_shape)
            self.register_buffer("std", torch.tensor(normalization.std).reshape(channel_shape))

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Run the model, and return its tensor outputs by name."""
        # Copies, since a model may write into its input.
        first, *others = (x.clone() for x in inputs)
        first = first if self.mean is None else (first - self.mean) / self.std
        with DeterministicMode() if self.deterministic else nullcontext():
            result = self.model(first, *others, **self.forward_kwargs)
        outputs = {path: x for path, x in pytree.tree_leaves_with_path(result) if isinstance(x, Tensor)}
        if not outputs:
            raise TumambaError(
                f"The model returns {type(result).__name__}; expected tensors, alone or in tuples or dicts."
            )
        return {_format_output_name(path): self._cast_output(x) for path, x in outputs.items()}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def _cast_output(self, x: Tensor) -> Tensor:
        if x.is_complex():
            raise TumambaError("The model returns a complex tensor. Return torch.view_as_real of it.")
        return x.long() if self.integer_outputs and not x.is_floating_point() else x.float()


def _format_output_name(path: Sequence[Any]) -> str:
    parts = [str(entry).strip(".[]'") for entry in path]
    return "_".join(parts if parts and not parts[0].isdigit() else ["output", *parts])


@contextmanager
def use_cpu_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module`, or a copy of it, in eval mode and float32 on the CPU. Its mode is restored on exit."""
    tensors = (*module.parameters(), *module.buffers())
    if any(not x.is_cpu or (x.is_floating_point() and x.dtype != torch.float32) for x in tensors):
        module = deepcopy(module).cpu().float()
    training_flags = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield module
    finally:
        for submodule, training in training_flags.items():
            submodule.training = training


@contextmanager
def translate_model_errors(module: nn.Module, action: str) -> Iterator[None]:
    """Run the model's code on the shims, and turn its exceptions into one-line errors.

    Args:
        module: The model that the block runs.
        action: What the block does, to complete "Cannot ...".

    Raises:
        TumambaError: For any exception. The message names the submodule and the user's source line.
    """
    # `forward` may import from its own repository.
    search_path = [*sys.path, *map(str, list_model_directories(module))]
    with (
        _translate_errors(action),
        mamba_standins(module),
        patch.object(sys, "path", search_path),
        torch.no_grad(),
    ):
        yield


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except TumambaError:
        raise
    except UncoveredKernelError as error:
        raise TumambaError(str(error)) from error
    except GuardOnDataDependentSymNode as error:
        raise TumambaError(
            f"Cannot {action}{describe_call_site(error)}: a Python branch or a size depends on tensor "
            "values. Compute both branches and select with torch.where."
        ) from error
    except Exception as error:
        raise TumambaError(f"Cannot {action}{describe_call_site(error)}: {get_first_line(error)}") from error


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def capture_graph(
    module: nn.Module, inputs: Sequence[Tensor], input_axes: Sequence[Sequence[int]] = ()
) -> fx.GraphModule:
    """Trace a module into a functional graph of ATen ops and scan ops.

    Args:
        module: The module to trace. `state.check_stateless` must accept it.
        inputs: Example arguments of its `forward`.
        input_axes: The axes of each input that have symbolic sizes. `dynamic_axes` validates such graphs.

    Returns:
        The graph, which holds the module's weights.

    Raises:
        TumambaError: If no static graph can represent the module. The message names the user's line.
    """
    action = "capture the model as a static graph"
    with (
        translate_model_errors(module, action),
        replace_python_scans(module),
        bypass_tensor_subclasses(),
        record_stack_frames(lambda file: not is_internal_file(file)),
    ):
        dynamic_shapes = create_dynamic_shapes(inputs, input_axes)
        program = torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes, strict=False)
    # The model's code does not run again, so the shims would only slow down each op.
    with _translate_errors(action), torch.no_grad():
        graph = program.module(check_guards=False)
        if any(input_axes) or not try_functionalize(graph):
            graph = program.run_decompositions({}).module(check_guards=False)
    for node in list(graph.graph.nodes):
        # The only in-place copies are writes to buffers, which no output of a stateless model depends on.
        if node.target in (aten._assert_tensor_metadata.default, aten.copy_.default):
            if node.users:
                node.replace_all_uses_with(node.args[1])
            graph.graph.erase_node(node)
        elif node.target is aten._assert_scalar.default and not free_unbacked_symbols(
            node.args[0].meta["val"]
        ):
            graph.graph.erase_node(node)
    graph.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    graph.recompile()
    check_deterministic(graph)
    return graph


def create_dynamic_shapes(inputs: Sequence[Tensor], input_axes: Sequence[Sequence[int]]) -> Any:
    """Return the `dynamic_shapes` argument of torch.export that makes `input_axes` symbolic, or None."""
    shapes = torch.export.ShapesCollection()
    for x, axes in zip(inputs, input_axes, strict=False):
        shapes[x] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return shapes if any(input_axes) else None


def create_example_inputs(graph: fx.GraphModule) -> tuple[Tensor, ...]:
    """Return zeros with the traced shapes and dtypes, for tracing a captured graph again."""
    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    return tuple(torch.zeros([*map(get_traced_size, x.shape)], dtype=x.dtype) for x in values)


def describe_graph(graph: fx.GraphModule) -> ModelInfo:
    """Return the `ModelInfo` of a graph that export builds for its own checks."""

    def create_specs(prefix: str, nodes: Sequence[fx.Node]) -> list[TensorSpec]:
        return [
            TensorSpec(
                name=f"{prefix}_{index}",
                shape=tuple(map(get_traced_size, node.meta["val"].shape)),
                dtype="int64" if node.meta["val"].dtype == torch.int64 else "float32",
            )
            for index, node in enumerate(nodes)
        ]

    inputs = create_specs("input", graph.graph.find_nodes(op="placeholder"))
    outputs = create_specs("output", pytree.tree_leaves(graph.graph.output_node().args))
    return ModelInfo(name="probe", task="tensors", parameters=0, inputs=inputs, outputs=outputs)


def compute_graph_digest(graph: fx.GraphModule, info: ModelInfo) -> str:
    """Return the SHA-256 of the graph's ops and weights and of `info`, in hexadecimal."""
    digest = hashlib.sha256(to_json(info) + str(graph.graph).encode())
    for tensor in graph.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
