"""Directly written ONNX nodes, and their boundary with the fallback subgraph that torch.onnx converts."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from small_models import Function

from tumamba.export.graph.capture import capture_graph, describe_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.onnx import convert as onnx_convert
from tumamba.export.targets.onnx.writer import OnnxWriter

WEIGHTS = torch.randn(6, 2, 3, 3, generator=torch.Generator().manual_seed(0))

DIRECT = {
    "arithmetic": lambda x: (2 * x - x.abs()) / (x.exp() + 1) + (-x).relu().sigmoid().tanh() + F.silu(x),
    "masks and integers": lambda x: x * (WEIGHTS[:, 0, 0, 0] > 0) + torch.arange(6),
    "data movement": lambda x: x.permute(3, 1, 0, 2).transpose(-1, 0).flip(0, -1).reshape(5, -1).T[2:-1, -3:],
    "selects": lambda x: torch.stack([x[:, -1], x[:, 0]], -1)[1, ..., 1],
    "splits": lambda x: torch.cat([*x.split([1, 5], -1)[::-1], *x.chunk(4, 3)], 3),
    "pads": lambda x: F.pad(x, (3, 0, 1, 2)),
    "sums": lambda x: x.sum((0, -1)) + x.sum(1, keepdim=True)[0, :, :, 0],
    "convolutions": lambda x: F.conv2d(x, WEIGHTS, WEIGHTS[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
    "a 1-d convolution": lambda x: F.conv1d(x[0, :, :2], WEIGHTS[..., 0], padding=2),
    "products": lambda x: F.linear(x @ x.mT @ x, WEIGHTS[:, 0, 0].T, WEIGHTS[0, 0, 0]),
    "activations": lambda x: F.gelu(x) + x.abs().sqrt().erf() + x.mean(-1, keepdim=True),
    "resizes": lambda x: (
        F.interpolate(x, (7, 4), mode="bilinear") * F.adaptive_avg_pool2d(x, 1).exp().rsqrt()
    ),
    "aligned resizes": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "gathers": lambda x: x.index_select(1, torch.tensor([3, 0, 0])),
    "transposed operands": lambda x: (
        (x.mT.flatten(2) * x.exp().mT.flatten(2)) - x.transpose(1, 2).reshape(2, 4, 30)
    ),
    "norms": lambda x: F.layer_norm(x, (5, 6), eps=0.1) + F.layer_norm(x, (6,), *WEIGHTS[:, :, 0, 0].T),
    "decompositions": lambda x: (
        torch.einsum("bkdl,bkcl->bkdc", F.softplus(x), x) + torch.einsum("bkdl->d", x)
    ),
    "its input and a weight": lambda x: torch.cat([x.flatten(), WEIGHTS.flatten()]).clone()[None].squeeze(),
}
MIXED = {
    "options": lambda x: torch.add(x, x.exp(), alpha=3) + torch.div(x, 0.3, rounding_mode="floor"),
    "other pads": lambda x: F.pad(F.pad(F.pad(x, (1, 1), value=2.0), (-1, 2)), (1, 1, 1, 1), "reflect"),
    "strides and expansion": lambda x: x[:, :1, ::2].expand(2, 3, 3, 6).relu() + x.sum(),
    "a fractional scale": lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear").relu(),
    "same padding": lambda x: F.conv2d(x, WEIGHTS, padding="same", groups=2).relu(),
    "other types": lambda x: torch.where(x > 0, x.relu(), x.argmax(1, keepdim=True).float()) * 2,
    "several results": lambda x: x.exp().max(1).values.relu() + x.max(1).indices,
    "a copy between two": lambda x: x.sin().clone().cos(),
    "a shape that depends on values": lambda x: x.exp()[x > 0].sum() * x,
    "an empty operand": lambda x: torch.cat([x[:, :0], x], 1).relu(),
    "a diagonal": lambda x: torch.einsum("bkdd->bd", x[..., :5]).relu(),
}


def assert_converts(function):
    torch.manual_seed(0)
    x = torch.randn(2, 4, 5, 6)
    graph = run_graph_passes(capture_graph(Function(lambda x: (function(x),)), [x]))
    model = OnnxWriter(graph, describe_graph(graph)).fp32
    onnx.checker.check_model(model, full_check=True)
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input_0": x.numpy()})
    np.testing.assert_allclose(result, function(x), rtol=1e-4, atol=1e-5, strict=True)
    assert b"test_onnx_convert" not in model.SerializeToString()


@pytest.mark.parametrize("case", DIRECT)
def test_common_ops_are_written_directly(case, monkeypatch):
    monkeypatch.delattr(onnx_convert, "convert_fallback_subgraph")
    assert_converts(DIRECT[case])


def test_fallback_ops_combine_with_direct_ops():
    assert_converts(lambda x: torch.cat([function(x).flatten() for function in MIXED.values()]))
