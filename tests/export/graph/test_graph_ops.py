"""Ops that need a decomposition or a pass, on every target."""

import pytest
import torch
import torch.nn.functional as F
from graph_runs import ALL_TARGETS, capture_function, run_on_target
from torch.testing import assert_close

from tumamba.export.graph.stable_ops import STABLE_DECOMPOSITIONS
from tumamba.scan.cases import HARD_STEPS, generate_chunk_scan_inputs
from tumamba.scan.chunk_op import chunk_scan_op
from tumamba.scan.reference import compute_reference_chunk_scan

aten = torch.ops.aten

MAGNITUDES = torch.tensor([1e-7, 1e-4, 0.01, 0.3, 0.9, 3.0, 17.0, 60.0, 89.0, 255.0, 3e4])
VALUES = torch.cat([-MAGNITUDES.flip(0), torch.zeros(1), MAGNITUDES])[None]
ANY_RANGE = (-torch.inf, torch.inf)

# Each entry is a function, and the range in which its result is finite.
STABLE_OPS = {
    "softplus": (lambda x: F.softplus(x, beta=2), ANY_RANGE),
    "softplus with a low threshold": (lambda x: F.softplus(x, threshold=1), ANY_RANGE),
    "logsigmoid": (F.logsigmoid, ANY_RANGE),
    "mish": (F.mish, ANY_RANGE),
    "elu": (lambda x: F.elu(x, 0.5), ANY_RANGE),
    "celu": (lambda x: F.celu(x, 2.0), ANY_RANGE),
    "selu": (F.selu, ANY_RANGE),
    "expm1": (torch.expm1, (None, 88)),
    "log1p": (torch.log1p, (-0.999, None)),
    "sinh": (torch.sinh, (-88, 88)),
    "cosh": (torch.cosh, (-88, 88)),
    "asinh": (torch.asinh, ANY_RANGE),
    "acosh": (torch.acosh, (1, None)),
    "atanh": (torch.atanh, (-0.999, 0.999)),
    "logaddexp": (lambda x: torch.logaddexp(x, x * 1.5 + 2), ANY_RANGE),
    "logaddexp2": (lambda x: torch.logaddexp2(x, x * 1.5 + 2), ANY_RANGE),
    "logsumexp": (lambda x: torch.cat([x, x * 1.5 + 2]).logsumexp(0), ANY_RANGE),
    "logcumsumexp": (lambda x: (x + 2).logcumsumexp(1), ANY_RANGE),
    "log_softmax": (lambda x: x.log_softmax(1), (None, 255)),
}


def apply_stable_ops(*inputs):
    return tuple(function(x) for (function, _), x in zip(STABLE_OPS.values(), inputs, strict=True))


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_stable_ops_relative_accuracy(tmp_path, target):
    inputs = [VALUES.clamp(*limits) for _, limits in STABLE_OPS.values()]
    expected = dict(zip(STABLE_OPS, apply_stable_ops(*(x.double() for x in inputs)), strict=True))
    results = run_on_target(target, capture_function(apply_stable_ops, *inputs), inputs, tmp_path)
    for index, outputs in enumerate(results):
        # Later executors are GPUs, whose tanh and exp have only absolute accuracy near 0.
        floor = 0.1 if index else 1e-9
        errors = {
            name: ((actual - expected[name]).abs() / (expected[name].abs() + floor)).max().item()
            for name, actual in zip(STABLE_OPS, outputs, strict=True)
        }
        assert not {name: error for name, error in errors.items() if not error < 5e-5}


def test_stable_ops_with_masked_rows():
    x = torch.tensor([[-torch.inf, -torch.inf], [-torch.inf, 200.0]])
    for op, args in ((aten.logsumexp, ([1],)), (aten.logcumsumexp, (1,)), (aten.logaddexp, (x.T,))):
        assert_close(STABLE_DECOMPOSITIONS[op.default](x, *args), op(x, *args))


def permute_tokens(x):
    order = torch.tensor([3, 0, -1, 1, 2])
    index = (order % 5).expand_as(x)
    assigned = torch.zeros_like(x)
    assigned[:, :, order] = x
    return (
        assigned + x[:, :, order] * 2,
        torch.zeros_like(x).scatter(2, index, x) + x.gather(2, index) * 2,
        x.index_add(2, order % 5, x * 2) + x.index_copy(2, order % 5, x * 4),
    )


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_fixed_permutations(tmp_path, target):
    x = torch.randn(1, 3, 5)
    for outputs in run_on_target(target, capture_function(permute_tokens, x), [x], tmp_path):
        assert_close(outputs, permute_tokens(x))


def test_other_constant_indices_are_unchanged():
    def index_tokens(x):
        partial_write = x.index_copy(1, torch.tensor([2, 0]), x[:, :2])
        return partial_write, x.gather(1, torch.tensor([[0, 1, 2], [2, 1, 0]])), x[[0, 1], [2, 0]]

    x = torch.randn(2, 3)
    assert_close(capture_function(index_tokens, x)(x), index_tokens(x))


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_chunk_scan_lowering(tmp_path, target):
    shapes = [(2, 530, 4, 3), (2, 530, 4), (2, 530, 4), (2, 530, 2, 5), (2, 530, 2, 5), (2, 4, 3, 5)]
    inputs = generate_chunk_scan_inputs(shapes, HARD_STEPS[1])
    graph = capture_function(lambda *inputs: tuple(x.view(-1) for x in chunk_scan_op(*inputs)), *inputs)
    for outputs in run_on_target(target, graph, inputs, tmp_path):
        for actual, expected in zip(outputs, compute_reference_chunk_scan(*inputs), strict=True):
            assert (actual - expected.flatten()).norm() < 1e-5 * expected.norm()
