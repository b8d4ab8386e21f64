"""Mamba-2 layers and RMS norms become fused ops that compute what the model does, on both paths."""

import pytest
import torch
import torch.nn.functional as F
from onnx_fusion import convert_and_compare, count_ops
from torch import nn

from tumamba.export.targets.onnx.function_check import verify_functions
from tumamba.scan import chunk_scan
from tumamba.scan.standins.mamba2 import Mamba2, Mamba2Simple

SEQUENCE = (2, 37, 8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def build_layer(layer_class=Mamba2, **options):
    layer = layer_class(8, 5, headdim=4, **options)
    for name, parameter in layer.named_parameters():
        if name in ("D", "norm.weight", "init_states", "dt_bias"):
            nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ngroups": 2},
        {"D_has_hdim": True, "bias": True},
        {"rmsnorm": False},
        {"d_conv": 2, "conv_bias": False},
    ],
)
def test_layer_is_projections_and_fused_ops(options):
    model = convert_and_compare(build_layer(**options), SEQUENCE)
    counts = count_ops(model)
    assert (counts["ChunkScan"], counts["TokenConvolution"], counts["RmsNorm"]) == (
        1,
        3,
        options.get("rmsnorm", 1),
    )
    assert not counts.keys() & {"Split", "Slice", "Transpose", "Conv", "Sigmoid", "Exp", "Clip"}
    assert len(verify_functions(model)) == 2


@pytest.mark.parametrize("shape", [SEQUENCE, (1, 1, 8), (3, 1, 8)])
@pytest.mark.parametrize(
    "options",
    [
        {"norm_before_gate": True},
        {"dt_limit": (0.2, 0.6)},
        {"d_ssm": 4},
        {"layer_class": Mamba2Simple, "learnable_init_states": True},
    ],
)
def test_other_layer_options(options, shape):
    assert count_ops(convert_and_compare(build_layer(**options), shape))["ChunkScan"] == 1


def test_packed_sequences():
    layer, seq_idx = build_layer(), (torch.arange(37) // torch.tensor([[10], [25]])).int()
    assert count_ops(convert_and_compare(lambda x: layer(x, seq_idx=seq_idx), SEQUENCE))["ChunkScan"] == 1


def test_bidirectional_layers():
    first, second = build_layer(), build_layer()
    counts = count_ops(convert_and_compare(lambda x: first(x) + second(x.flip(1)).flip(1), SEQUENCE))
    assert (counts["ChunkScan"], counts["TokenConvolution"]) == (2, 6)


def scan_columns(x, **options):
    """Scan (b, l, 8) as 2 heads of 2 channels, their steps, and one channel each for B and C."""
    values, dt, B, C = x.split([4, 2, 1, 1], 2)
    A = torch.tensor([-0.3, -2.0])
    return chunk_scan(
        values.unflatten(2, (2, 2)), dt, A, B[:, :, None], C[:, :, None], dt_softplus=True, **options
    )


def test_projection_that_both_directions_share_is_computed_once():
    projection = nn.Linear(8, 8, bias=False)
    model = convert_and_compare(lambda x: scan_columns(torch.cat([y := projection(x), y.flip(1)])), SEQUENCE)
    assert count_ops(model)["MatMul"] == 1


def gate_by_final_states(x):
    y, states = scan_columns(x, return_final_states=True)
    return y * F.silu(states[:, None, ..., 0] + x[..., :4].unflatten(2, (2, 2)))


@pytest.mark.parametrize(
    "function",
    [
        gate_by_final_states,
        lambda x: scan_columns(x, return_final_states=True)[1],
        lambda x: scan_columns(x) * F.silu(x[..., :2, None]),
        lambda x: ((y := scan_columns(x)), y * F.silu(x[..., :4].unflatten(2, (2, 2)))),
        lambda x: scan_columns(x).flatten(2).mT * F.silu(x[..., 4:].mT),
        lambda x: F.silu(x[..., 4:].reshape(2, -1)) * scan_columns(x).reshape(2, -1),
        lambda x: scan_columns(x.mT.contiguous().mT.cumsum(2)),
    ],
)
def test_uses_of_the_results(function):
    assert count_ops(convert_and_compare(function, SEQUENCE))["ChunkScan"] == 1


def normalize(x, axis=-1, statistics=None):
    return x * torch.rsqrt((x if statistics is None else statistics).pow(2).mean(axis, keepdim=True) + 0.1)


@pytest.mark.parametrize(
    ("norm", "fused_count"),
    [
        (lambda x: torch.arange(8.0) * normalize(x), 1),
        (lambda x: normalize(x) * torch.linspace(0, 2, 37)[:, None], 1),
        (lambda x: normalize(x.mT).mT * torch.arange(8.0), 1),
        (lambda x: normalize(x.unflatten(2, (2, 4))).flatten(2) * torch.arange(8.0), 1),
        (lambda x: normalize(x, 1), 0),
        (lambda x: normalize(x, (1, 2)), 0),
        (lambda x: normalize(x, statistics=x + 1), 0),
    ],
)
def test_only_rms_norms_of_the_last_axis_are_fused(norm, fused_count):
    assert count_ops(convert_and_compare(lambda x: scan_columns(norm(x)), SEQUENCE))["RmsNorm"] == fused_count
