"""Convert a function to ONNX, and compare both of its paths with PyTorch."""

from collections import Counter

import onnx
import onnxruntime
import torch
from torch import nn

from tumamba.export.graph.capture import capture_graph, describe_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.onnx.writer import OnnxWriter
from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.scan.kernels.schema import DOMAIN, get_signature
from tumamba.scan.torch_private import pytree


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return tuple(pytree.tree_leaves(self.function(x)))


def convert_and_compare(function, shape, lowering=None):
    """Return the ONNX model, after comparing the fused and portable paths with eager PyTorch."""
    module, x = FunctionModule(function).eval(), torch.randn(shape)
    graph = run_graph_passes(capture_graph(module, [torch.zeros(shape)]))
    model = OnnxWriter(graph, describe_graph(graph), lowering).fp32
    onnx.checker.check_model(model)
    expected = [output.detach().numpy() for output in module(x)]
    for libraries in ([], [get_kernel_library_path()]):
        options = onnxruntime.SessionOptions()
        for library in libraries:
            options.register_custom_ops_library(str(library))
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        assert compute_relative_error(session.run(None, {"input_0": x.numpy()}), expected) < 3e-6, libraries
    return model


def count_ops(model):
    return Counter(
        get_signature(x.op_type).name if x.domain == DOMAIN else x.op_type for x in model.graph.node
    )
