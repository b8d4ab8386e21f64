"""Image classification, gated by top-1 accuracy."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import fx

from ...runtimes.errors import TumambaError
from .gate import MetricGate
from .photos import PhotoTask

aten = torch.ops.aten
VALUE_PRESERVING_OPS = {
    aten._to_copy, aten._unsafe_view, aten.alias, aten.clone, aten.reshape, aten.select, aten.squeeze,
    aten.unsqueeze, aten.view,
}  # fmt: skip


class ClassificationGate(MetricGate):
    metric = "top-1"
    default_max_drop = 1.0
    min_agreement_with_labels = 90.0
    non_native_count = 32

    def adapt_to_search(self) -> None:
        # One borderline photo is worth several points here, and would otherwise decide every layer.
        self.max_drop += 100 / len(self.input_set.inputs)

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        scores = output[0].ravel()
        return np.asarray(scores.argmax() if len(scores) > 1 else int(scores[0] > 0))

    def compute_agreement(self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
        return 100 * int(np.count_nonzero(np.stack(actual) == np.stack(expected))) / len(actual)


class ClassificationTask(PhotoTask):
    evaluation_count = 200
    gate_class = ClassificationGate

    def validate_graph(self, graph: fx.GraphModule) -> None:
        output = self.info.outputs[0]
        if output.dtype != "float32":
            raise TumambaError("The classifier returns class indices. Return the scores before argmax.")
        node = graph.graph.output_node().all_input_nodes[0]
        while getattr(node.target, "overloadpacket", None) in VALUE_PRESERVING_OPS:
            node = node.all_input_nodes[0]
        # A single value is read as a logit, so a probability would always give class 1.
        if math.prod(output.shape[1:]) == 1 and node.target is aten.sigmoid.default:
            raise TumambaError("The classifier returns one probability. Return the logit before the sigmoid.")
