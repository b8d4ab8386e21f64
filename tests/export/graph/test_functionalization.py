"""The node-by-node pass gives PyTorch's functional graph, or declines."""

from collections import Counter

import pytest
import torch
from small_models import Function
from torch import nn

from tumamba.export.graph import capture
from tumamba.export.graph.functionalization import try_functionalize


def reshape_and_split(x):
    first, second = x.transpose(1, 2).flatten(1).chunk(2, 1)
    return (first * second).add_(1).double().contiguous().mT, x.narrow(2, 1, 2).reshape(2, 4, 2, 1)


def write_through_view(x):
    y = x + 1
    y[:, 0].mul_(2)
    return y


def write_under_view(x):
    y = x + 1
    view = y.transpose(0, 1)
    y.relu_()
    return view


MODELS = {
    "layers": (nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout()), True),
    "views": (Function(reshape_and_split), True),
    "write through a view": (Function(write_through_view), False),
    "write under a view": (Function(write_under_view), False),
    "type promotion": (Function(lambda x: (x + 1).mul_(x.double())), False),
}


def count_ops(graph):
    return Counter(node.target for node in graph.graph.nodes if node.op == "call_function")


@pytest.mark.parametrize("name", MODELS)
def test_graph_matches_pytorch_functionalization(monkeypatch, name):
    (model, is_local), x, results = MODELS[name], torch.randn(2, 4, 6), []

    def record_result(graph):
        results.append(try_functionalize(graph))
        return results[-1]

    monkeypatch.setattr(capture, "try_functionalize", record_result)
    graph = capture.capture_graph(model.eval(), [x])
    assert results == [is_local]
    torch.testing.assert_close(graph(x), model(x))
    if is_local:
        monkeypatch.setattr(capture, "try_functionalize", lambda _: False)
        assert count_ops(graph) == count_ops(capture.capture_graph(model, [x]))
