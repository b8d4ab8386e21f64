"""Fused scans compute what the model does, on both paths, and leave no data movement behind."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_fusion import FunctionModule, convert_and_compare, count_ops
from random_scan_graphs import create_random_scan
from scan_blocks import FourDirectionBlock, SequenceBlock
from torch import nn

from tumamba.export import export_model
from tumamba.export.graph.capture import capture_graph, describe_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.fusion.fused_scan import FusedScan
from tumamba.export.targets.onnx.function_check import verify_functions
from tumamba.export.targets.onnx.writer import OnnxWriter
from tumamba.export.verification.errors import VerificationError
from tumamba.models.attention import MambaAttention
from tumamba.scan import selective_scan
from tumamba.scan.kernels.schema import OP_NAME_COUNT

MAP, SEQUENCE = (5, 7, 6), (35, 6)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("options", "batch", "lowering"),
    [
        ({}, 1, "scan"),
        ({"projection": "matmul", "merge": "sum"}, 2, "scan"),
        ({"projection": "conv", "state": 1, "rank": 1}, 3, "chunked"),
    ],
)
def test_four_directions_fuse_into_one_call(options, batch, lowering):
    counts = count_ops(convert_and_compare(FourDirectionBlock(**options), (batch, *MAP), lowering))
    assert (counts["SelectiveScan"], counts["Transpose"]) == (1, 2)  # The two are around the 3x3 convolution.
    assert not counts.keys() & {"Slice", "Concat", "Gather", "Exp"}


def test_directions_that_are_not_summed_stay_separate():
    convert_and_compare(FourDirectionBlock(merge="max"), (2, *MAP))


@pytest.mark.parametrize(("padding", "order"), [("explicit", "forward"), ("cropped", "last_state")])
def test_mamba_block_fuses_gate_and_step_projection(padding, order):
    counts = count_ops(convert_and_compare(SequenceBlock(padding=padding, order=order), (2, *SEQUENCE)))
    assert (counts["SelectiveScan"], counts["TokenConvolution"]) == (1, 1)
    assert not counts.keys() & {"Sigmoid", "Slice", "Split", "Concat", "Gather", "Exp"}


def test_backward_branch_needs_no_flip():
    # Wide enough for the two directions not to be merged into one scan.
    counts = count_ops(convert_and_compare(SequenceBlock(width=300, state=16, order="both"), (1, *SEQUENCE)))
    assert counts["SelectiveScan"] == 2
    assert not counts.keys() & {"Slice", "Split", "Concat", "Gather"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("padding", "order"), [("same", "permuted"), ("cropped", "both"), ("explicit", "chained")]
)
def test_other_token_orders(padding, order):
    convert_and_compare(SequenceBlock(padding=padding, order=order), (2, *SEQUENCE))


def test_tumamba_attention():
    attention = MambaAttention(4, 6, 1, width=6, inner=5, state=2, order="spatial-channel")
    assert count_ops(convert_and_compare(attention, (2, 4, 6, 6)))["SelectiveScan"] == 2


A, VECTOR = -torch.rand(6, 3), torch.rand(6)


def scan_with_shared_inputs(x, **options):
    return selective_scan(x, x.sigmoid(), A, x[:, :3], x[:, 3:], **options)


def gate_by_last_state(x):
    y, last_state = scan_with_shared_inputs(x.mT, return_last_state=True)
    return y * F.silu(y.detach() * 0 + last_state.sum(2, keepdim=True))


IRREGULAR_SCANS = {
    "channels first": lambda x: scan_with_shared_inputs(x, D=VECTOR, z=x * 2, delta_bias=VECTOR),
    "computed weights": lambda x: selective_scan(x, x.abs(), -x[0, :, :3].abs(), x[:, :3], x[:, 3:], x[0, 0]),
    "constant B and C": lambda x: selective_scan(x.mT, x.mT, A, A * 2, A + 1, delta_softplus=True),
    "last state only": lambda x: scan_with_shared_inputs(x.mT, return_last_state=True)[1],
    "gate from the last state": gate_by_last_state,
    "one step": lambda x: scan_with_shared_inputs(x.mT[..., :1]),
    "repeated tokens": lambda x: scan_with_shared_inputs(x.mT[..., [0, 0, 5, 2]]),
    "a class token": lambda x: scan_with_shared_inputs(torch.cat([x[:, :1] * 2, x], 1).mT.flip(2))[..., 0],
    "batch moved into the sequence": lambda x: scan_with_shared_inputs(x.flatten(0, 1).T[None]).reshape(
        6, 2, 6
    ),
    "sequence moved into the batch": lambda x: scan_with_shared_inputs(x.reshape(4, 3, 6).flip(0, 1).mT).sum(
        0
    ),
    "position embedding": lambda x: (scan_with_shared_inputs((x + VECTOR[:, None]).mT) + VECTOR).flip(1, 2),
    "tokens and channels mixed": lambda x: scan_with_shared_inputs(x.mT).reshape(2, 4, 9).relu(),
    "added to its transpose": lambda x: (y := scan_with_shared_inputs(x.mT)) + y.mT,
}


@pytest.mark.parametrize("case", IRREGULAR_SCANS)
def test_irregular_scans(case):
    convert_and_compare(IRREGULAR_SCANS[case], (2, 6, 6))


def test_grouped_projection_before_a_convolution():
    weight, taps = torch.randn(6, 3, 1), torch.randn(6, 1, 3)

    def run_model(x):
        u = F.conv1d(F.conv1d(x.mT, weight, groups=2), taps, padding=1, groups=6)
        return selective_scan(u, u, A, *[u.unflatten(1, (2, 3))] * 2, delta_softplus=True)

    convert_and_compare(run_model, (2, 5, 6))


def test_long_elementwise_chains_around_a_scan():
    def apply_chain(x):
        for _ in range(28):
            x = x.tanh() + x * 0.5
        return x

    convert_and_compare(
        lambda x: apply_chain(scan_with_shared_inputs(apply_chain(x.mT + 4))), (1, 5, 6), "scan"
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_ops_around_a_scan(seed):
    convert_and_compare(*create_random_scan(seed), "scan" if seed % 4 else "chunked")


def test_equal_scans_share_a_function():
    model = convert_and_compare(nn.Sequential(*(SequenceBlock() for _ in range(3))), (1, *SEQUENCE), "scan")
    assert count_ops(model)["SelectiveScan"] == 3
    assert sorted(function.name for function in model.functions) == ["SelectiveScan0", "TokenConvolution0"]


@pytest.mark.slow
def test_functions_beyond_the_registered_names_run_their_bodies():
    lengths = np.arange(OP_NAME_COUNT + 2) + 1
    model = convert_and_compare(
        lambda x: [scan_with_shared_inputs(x[..., :n]) for n in lengths], (1, 6, 70), "scan"
    )
    assert len(model.functions) > OP_NAME_COUNT


def export_block(directory):
    manifest = export_model(FourDirectionBlock(), torch.randn(1, *MAP), directory / "bundle", ["onnx"])
    assert manifest.artifacts[0].min_runtime == "onnxruntime 1.16"
    return manifest.artifacts[0].verification


def test_export_verifies_both_paths(tmp_path):
    verification = export_block(tmp_path)
    assert "fused kernel" in verification.runtime
    for text in ("portable scan", "alone, portable body", "alone, fused kernel"):
        assert text in " ".join(verification.notes)


def test_body_that_ignores_the_token_order_fails_the_function_check(monkeypatch):
    compute_rows = FusedScan._compute_rows
    monkeypatch.setattr(
        FusedScan, "_compute_rows", lambda _, *sizes: compute_rows(SimpleNamespace(order=None), *sizes)
    )
    graph = run_graph_passes(capture_graph(FunctionModule(FourDirectionBlock()), [torch.zeros(1, *MAP)]))
    with pytest.raises(VerificationError, match=r"portable body of the SelectiveScan in .* is wrong"):
        verify_functions(OnnxWriter(graph, describe_graph(graph)).fp32)
