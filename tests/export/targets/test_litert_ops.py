"""The handlers and passes, each on a small function, without the rest of export."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("ai_edge_litert", reason="the litert extra is not installed")

from litert_cases import DIRECT_CASES, create_inputs, create_weights, require_gpu, write_function

from tumamba.export.targets.litert import convert
from tumamba.export.targets.litert.gpu_rules import find_unsupported_ops
from tumamba.export.targets.litert.graph import Graph
from tumamba.runtimes.runners.litert import LiteRTRunner
from tumamba.scan.standins.layers import Mamba


def assert_matches_pytorch(path, function, inputs, backend="cpu"):
    actual = LiteRTRunner(path, backend=backend)(*(x.numpy() for x in inputs))
    with torch.no_grad():
        expected = function(*inputs)
    for index, (output, reference) in enumerate(zip(actual, expected, strict=True)):
        assert (output.shape, output.dtype) == (reference.shape, reference.numpy().dtype)
        np.testing.assert_allclose(output, reference.numpy(), rtol=1e-4, atol=2e-5, err_msg=f"output {index}")


@pytest.fixture
def no_converter(monkeypatch):
    def fail(graph, nodes, *_):
        pytest.fail(f"Left to the converter: {[node.target for node in nodes]}")

    monkeypatch.setattr(convert, "convert_fallback_subgraph", fail)


@pytest.mark.parametrize("function", DIRECT_CASES, ids=lambda function: function.__name__)
def test_direct_ops_match_pytorch_and_pass_gpu_rules(function, no_converter, tmp_path):
    inputs = create_inputs()
    path = write_function(tmp_path, function, inputs)
    assert_matches_pytorch(path, function, inputs)
    assert find_unsupported_ops(Graph(path.read_bytes())) == []


@pytest.mark.slow
@pytest.mark.parametrize("function", DIRECT_CASES, ids=lambda function: function.__name__)
def test_direct_ops_match_pytorch_on_gpu(function, tmp_path):
    require_gpu()
    inputs = create_inputs()
    assert_matches_pytorch(write_function(tmp_path, function, inputs), function, inputs, "gpu")


def read_op_types(path):
    graph = Graph(path.read_bytes())
    return list(map(graph.get_op_type, graph.ops))


def test_converter_ops_interleave_with_direct_ops(tmp_path):
    table = create_weights(5, 3)

    def function(x, tokens):
        y = F.conv2d(x.cumsum(2), create_weights(4, 4, 1, 1))
        y = torch.where(y > 0.5, y, x).flip(3)
        return y.cumsum(1).exp(), y.argmax(1), F.embedding(tokens.clone(), table) * 2, tokens

    inputs = create_inputs()[0] / 8, torch.tensor([[4, 1, 2]])
    path = write_function(tmp_path, function, inputs)
    assert_matches_pytorch(path, function, inputs)
    assert "ARG_MAX (1) in Function: unsupported op type" in find_unsupported_ops(Graph(path.read_bytes()))


def test_channels_last_layers_need_no_transpose(no_converter, tmp_path):
    def function(x):
        y = F.conv2d(x, create_weights(8, 4, 3, 3), padding=1).relu()
        tokens = F.linear(F.layer_norm(y.flatten(2).mT, (8,)), create_weights(8, 8))
        return (torch.cat([y * y.mean((2, 3), keepdim=True), tokens.mT.reshape(y.shape) + y], 1),)

    op_types = read_op_types(write_function(tmp_path, function, create_inputs()[:1]))
    assert not {"TRANSPOSE", "PAD", "RELU"} & {*op_types}


def test_mamba_block_needs_no_transpose(no_converter, tmp_path):
    block = Mamba(8)
    path = write_function(tmp_path, wrap_module(block), [torch.randn(1, 13, 8)])
    assert "TRANSPOSE" not in read_op_types(path)


def test_ops_have_module_names(no_converter, tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), Mamba(8), nn.Linear(8, 2))
    graph = Graph(write_function(tmp_path, wrap_module(model), [torch.randn(1, 13, 8)]).read_bytes())
    layers = [op for op in graph.ops if graph.get_op_type(op) in ("FULLY_CONNECTED", "TANH")]
    expected = ["0.0", "0.1", "1.in_proj", "1", "1", "1.out_proj", "2"]
    assert list(map(graph.get_module_name, layers)) == [f"inner.{name}" for name in expected]
    assert {graph.get_module_name(op) for op in graph.ops if graph.is_scan_op(op)} == {"inner.1"}


def wrap_module(module):
    wrapper = type("Wrapper", (nn.Module,), {"forward": lambda self, x: (self.inner(x),)})()
    wrapper.inner = module
    return wrapper


@pytest.mark.parametrize("seed", range(8))
def test_random_layout_changes_match_pytorch(seed, no_converter, tmp_path):
    def function(x):
        random = np.random.default_rng(seed)
        outputs = []
        for _ in range(6):
            x = x.permute(random.permutation(x.dim()).tolist())
            shape = [1] * random.integers(2, 7)
            for factor in random.permutation([2, 2, 2, 2, 2, 3, 3]):
                shape[random.integers(len(shape))] *= int(factor)
            x = x.reshape(shape)
            axis = int(random.integers(x.dim()))
            x = x + x.mean(axis, keepdim=True) if random.integers(2) else x.roll(1, axis)
            outputs.append(x.flatten())
        return tuple(outputs)

    inputs = create_inputs()[:1]
    assert_matches_pytorch(path := write_function(tmp_path, function, inputs), function, inputs)
    assert find_unsupported_ops(Graph(path.read_bytes())) == []
