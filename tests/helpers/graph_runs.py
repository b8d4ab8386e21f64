"""Capture a function, and run it on a target without the rest of the export pipeline."""

import pytest
import torch
from small_models import Function

from tumamba.export.graph.capture import capture_graph, describe_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.base import get_writer_class
from tumamba.runtimes.runner import TARGETS

# ONNX converts fastest, so the quick suite covers it alone.
ALL_TARGETS = [
    "onnx",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("litert", "coreml", "tensorrt")),
]


def capture_function(function, *inputs):
    return run_graph_passes(capture_graph(Function(function), inputs))


def run_on_target(target, graph, inputs, directory):
    """Return the outputs of the fp32 artifact from each of the target's executors."""
    writer_class = get_writer_class(target)
    if not writer_class.can_write():
        pytest.skip(f"the {target} extra is not installed")
    writer, path = writer_class(graph, describe_graph(graph)), directory / f"model{TARGETS[target].suffix}"
    writer.write(path, "fp32", [])
    writer.compile_artifact(path)
    executors = [x for x in writer.load_artifact(path, "fp32").executors if x.precision in (None, "fp32")]
    return [[torch.tensor(y) for y in executor.run(*(x.numpy() for x in inputs))] for executor in executors]
