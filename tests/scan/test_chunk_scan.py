"""Mamba-2's scan and its lowering. test_triton_oracle.py compares them with mamba-ssm's kernels."""

import pytest
import torch
from torch.testing import assert_close

from tumamba.scan import chunk_scan, selective_scan
from tumamba.scan.cases import HARD_STEPS, generate_chunk_scan_inputs
from tumamba.scan.lowerings.matmul import scan_with_matmuls
from tumamba.scan.reference import compute_reference_chunk_scan


def create_inputs(batch, length, groups, heads, head_size, state_size, has_state=False, steps=HARD_STEPS[1]):
    shapes = [(batch, length, heads, head_size), *[(batch, length, heads)] * 2]
    shapes += [(batch, length, groups, state_size)] * 2 + [(batch, heads, head_size, state_size)] * has_state
    return generate_chunk_scan_inputs(shapes, steps)


def compute_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("steps", HARD_STEPS)
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 1, 1),
        (1, 16, 1, 2, 3, 4),
        (2, 37, 2, 6, 3, 2),
        (3, 515, 1, 2, 2, 3),
        (1, 300, 3, 6, 64, 64),
    ],
)
def test_lowering_matches_reference(shape, has_state, steps):
    inputs = create_inputs(*shape, has_state, steps)
    for actual, expected in zip(
        scan_with_matmuls(*inputs), compute_reference_chunk_scan(*inputs), strict=True
    ):
        assert compute_error(actual, expected) < 2e-6


@pytest.mark.parametrize("steps", HARD_STEPS)
def test_lowering_fp16_accuracy(steps):
    inputs = create_inputs(1, 2048, 1, 2, 4, 4, steps=steps)
    actual = scan_with_matmuls(*(x.half() for x in inputs))[0]
    assert compute_error(actual, compute_reference_chunk_scan(*inputs)[0]) < 2e-3


def test_matches_selective_scan_with_gradients():
    x, dt, _, B, C = (tensor.requires_grad_() for tensor in create_inputs(2, 50, 2, 4, 3, 5))
    A = torch.tensor([-0.5, -1.0, -4.0, -9.0], requires_grad=True)
    actual = chunk_scan(x, dt, A, B, C, 16)
    rates = A.repeat_interleave(3)[:, None].expand(-1, 5)
    expected = selective_scan(
        x.flatten(2).mT, dt.repeat_interleave(3, 2).mT, rates, B.movedim(1, 3), C.movedim(1, 3)
    )
    expected = expected.mT.reshape(x.shape)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), (x, dt, A, B, C)) for y in (actual, expected)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("B", torch.ones(1, 5, 3, 2), "g dividing h"),
        ("A", torch.ones(4, 2), r"A has shape \(4, 2\); expected \(4,\)"),
        ("initial_states", torch.ones(1, 4, 2, 3), r"expected \(1, 4, 3, 2\)"),
        ("return_varlen_states", True, "return_varlen_states"),
    ],
)
def test_invalid_argument_message(name, value, message):
    x, dt, _, B, C = create_inputs(1, 5, 1, 4, 3, 2)
    with pytest.raises(ValueError, match=message):
        chunk_scan(**{"x": x, "dt": dt, "A": -torch.ones(4), "B": B, "C": C, name: value})
