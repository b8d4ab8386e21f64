"""How strongly noise at each layer's output reaches the model's outputs.

Backpropagating a random vector gives every layer's gain at once, where trying each layer alone would take
one file and one run for each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ...scan.lowerings.matmul import scan_with_matmuls
from ...scan.recurrence import run_recurrence
from ...scan.torch_private import pytree
from ..graph.nodes import CHUNK_SCAN, SCAN
from .graph import Dataset
from .layers import SourceLayer

SAMPLE_COUNT = 4
# The fewest values from which a slice of an output gets a scale of its own.
MIN_SLICE_SIZE = 16
# The opaque ops have no gradients.
DIFFERENTIABLE_OPS = {SCAN: run_recurrence, CHUNK_SCAN: scan_with_matmuls}


class _GradientInterpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, layers: Sequence[SourceLayer]) -> None:
        super().__init__(graph)
        self.layer_nodes = {layer.node for layer in layers}
        self.layer_outputs: dict[fx.Node, Tensor] = {}
        self.discretized: list[Tensor] = []
        """The inputs of ops that stop the gradient, such as argmax."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = DIFFERENTIABLE_OPS.get(target, target)(*args, **kwargs)
        if target in DIFFERENTIABLE_OPS:
            result = tuple(x.contiguous() for x in result)  # As the ops' are, since the graph takes views.
        if any(isinstance(x, Tensor) and not x.is_floating_point() for x in pytree.tree_leaves(result)):
            self.discretized += [x for x in args if isinstance(x, Tensor) and x.requires_grad]
        return result

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n in self.layer_nodes:
            self.layer_outputs[n] = result if result.requires_grad else result.requires_grad_()
        return result


def measure_gains(
    graph: fx.GraphModule, layers: Sequence[SourceLayer], dataset: Dataset
) -> dict[SourceLayer, np.ndarray]:
    """Estimate the squared relative output error that unit noise at a layer's output causes.

    Args:
        graph: The captured graph.
        layers: Its layers.
        dataset: The calibration inputs.

    Returns:
        One gain for each filter, for each layer that a gradient reaches.
    """
    generator, gains = torch.Generator().manual_seed(0), {}
    samples = dataset[:SAMPLE_COUNT] if layers else []
    for sample in samples:
        interpreter = _GradientInterpreter(graph, layers)
        with torch.enable_grad():
            outputs = pytree.tree_leaves(interpreter.run(*map(torch.tensor, sample)))
            if not all(x.requires_grad for x in outputs):
                outputs += interpreter.discretized
            outputs = [x for x in outputs if x.requires_grad and x.is_floating_point() and x.numel()]
            if not outputs:
                continue
            probes = [torch.randn(x.shape, generator=generator) / _compute_scale(x.detach()) for x in outputs]
            layer_outputs = [interpreter.layer_outputs[layer.node] for layer in layers]
            try:
                gradients = torch.autograd.grad(outputs, layer_outputs, probes, allow_unused=True)
            except RuntimeError:  # An op in the model has no derivative.
                return {}
        for layer, gradient in zip(layers, gradients, strict=True):
            if gradient is not None:
                rows = gradient.double().nan_to_num(0, 0, 0).movedim(layer.channel_axis, 0)
                power = rows.reshape(len(rows), -1).square().sum(1).numpy()
                matrix_count = len(layer.filters) / len(power)
                power = np.resize(power, len(layer.filters)) / matrix_count
                gains[layer] = gains.get(layer, 0) + power / len(samples)
    return {layer: gain for layer, gain in gains.items() if gain.any()}


def _compute_scale(output: Tensor) -> Tensor:
    """Return each element's divisor. Small channels weigh as much as large ones, as in verification."""
    power = output.square()
    scale = power.mean().expand_as(output)
    for axis, size in enumerate(output.shape):
        if size > 1 and output.numel() >= size * MIN_SLICE_SIZE:
            other_axes = [other for other in range(output.dim()) if other != axis]
            scale = torch.minimum(scale, power.mean(other_axes, keepdim=True))
    return (scale.clamp(min=power.mean().item() * 1e-10 + 1e-30) * output.numel()).sqrt()
