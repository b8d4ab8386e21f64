import itertools
import sys

import pytest
import torch
import upstream

from tumamba.scan import cuda, oracle, recurrence, selective_scan
from tumamba.scan.cases import HARD_STEPS, generate_scan_inputs
from tumamba.scan.lowerings.chunked import scan_in_chunks
from tumamba.scan.reference import compute_reference_scan
from tumamba.scan.shape import ScanShape

LENGTHS = [1, 7, 128, 256, 512, 899, 1024, 2048, 4096]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 3e-2}
FORMS = ["constant", "shared", "grouped"]


def compute_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def create_arguments(length, B="grouped", C="grouped", dtype=torch.float32, steps=(1e-3, 0.5), without=()):
    u, delta, A, grouped_B, grouped_C = generate_scan_inputs(ScanShape(2, 2, 4, length, 8), steps)
    torch.manual_seed(0)

    def reshape_projection(x, form):
        return torch.randn(4, 8) if form == "constant" else (x[:, 0] if form == "shared" else x).to(dtype)

    inputs = {"u": u.to(dtype), "delta": delta.to(dtype), "A": A / 32}
    inputs |= {
        "B": reshape_projection(grouped_B, B),
        "C": reshape_projection(grouped_C, C),
        "D": torch.randn(4),
    }
    inputs |= {"z": torch.randn(u.shape).to(dtype), "delta_bias": torch.rand(4) / 2, "delta_softplus": True}
    return {name: value for name, value in inputs.items() if name not in without}


def compute_outputs_and_gradients(scan, inputs, device):
    leaves = {k: x.to(device, copy=True).requires_grad_() for k, x in inputs.items() if torch.is_tensor(x)}
    y, last_state = scan(**inputs | leaves, return_last_state=True)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return {"y": y, "last state": last_state} | {f"d{name}": x.grad for name, x in leaves.items()}


@pytest.fixture(params=["reference", pytest.param("kernel", marks=pytest.mark.cuda)])
def compare(request):
    """Compares the CPU scan with mamba-ssm's reference function, or with its CUDA kernel."""
    if request.param == "kernel":
        assert cuda.find_kernel(), "mamba-ssm's kernel is not built"
        reference, device = selective_scan, "cuda"
    else:
        reference, device = upstream.get_scan_interface().selective_scan_ref, "cpu"

    def compare_outputs(inputs):
        actual, expected = (
            compute_outputs_and_gradients(selective_scan, inputs, "cpu"),
            compute_outputs_and_gradients(reference, inputs, device),
        )
        assert actual["y"].dtype == expected["y"].dtype
        for name, value in expected.items():
            value = torch.zeros_like(actual[name]) if value is None else value
            assert compute_error(actual[name], value) < TOLERANCES[inputs["u"].dtype], name

    return compare_outputs


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("form", ["shared", "grouped"])
@pytest.mark.parametrize("length", [pytest.param(n, marks=[pytest.mark.slow] * (n > 900)) for n in LENGTHS])
def test_matches_upstream(compare, length, form, dtype):
    compare(create_arguments(length, form, form, dtype))


@pytest.mark.parametrize(("B", "C"), list(itertools.product(FORMS[:2], repeat=2)))
def test_constant_B_and_C(compare, B, C):
    compare(create_arguments(37, B, C))


@pytest.mark.parametrize("option", ["D", "z", "delta_bias", "delta_softplus"])
def test_optional_argument_omitted(compare, option):
    compare(create_arguments(37, without=[option]))


@pytest.mark.parametrize("steps", [*HARD_STEPS, (10, 20)])
def test_bare_recurrence_with_extreme_steps(compare, steps):
    compare(create_arguments(899, steps=steps, without=["D", "z", "delta_bias", "delta_softplus"]))


@pytest.mark.parametrize(("B", "C"), [("grouped", "shared"), ("constant", "grouped")])
def test_different_group_counts(B, C):
    inputs = create_arguments(9, B, C)
    expected = upstream.get_scan_interface().selective_scan_ref(**inputs)
    assert compute_error(selective_scan(**inputs), expected) < 1e-5


def test_gradcheck_across_blocks(monkeypatch):
    monkeypatch.setattr(recurrence, "CPU_BLOCK_ELEMENTS", 1)
    inputs = [x.double().requires_grad_() for x in generate_scan_inputs(ScanShape(2, 2, 4, 19, 2))]
    assert torch.autograd.gradcheck(
        lambda *x: selective_scan(*x, return_last_state=True), inputs, fast_mode=True
    )


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("scan", [recurrence.run_recurrence, scan_in_chunks])
def test_random_shape_matches_reference(scan, seed):
    generator = torch.Generator().manual_seed(seed)
    batch, groups, width, state, length = (
        int(torch.randint(1, n, (), generator=generator)) for n in (4, 4, 20, 9, 600)
    )
    shape = ScanShape(batch, groups, groups * width, length >> seed % 7 or 1, state)
    inputs = generate_scan_inputs(shape, HARD_STEPS[seed % 3], seed)
    for actual, expected in zip(scan(*inputs), compute_reference_scan(*inputs), strict=True):
        assert compute_error(actual, expected) < 1e-5


@pytest.mark.parametrize("steps", HARD_STEPS)
def test_chunked_fp16_accuracy(steps):
    inputs = generate_scan_inputs(ScanShape(1, 2, 8, 4096, 4), steps)
    assert (
        compute_error(scan_in_chunks(*(x.half() for x in inputs))[0], compute_reference_scan(*inputs)[0])
        < 5e-3
    )


def test_reference_matches_upstream():
    inputs = generate_scan_inputs(ScanShape(2, 2, 4, 50, 3))
    expected = upstream.get_scan_interface().selective_scan_ref(*inputs)
    assert compute_error(compute_reference_scan(*inputs)[0], expected) < 1e-6


def test_recorded_kernel_outputs():
    if not oracle.load_recorded_cases():
        pytest.skip("no GPU has recorded the kernel's outputs yet; .ci/gpu does")
    for inputs, expected in oracle.load_recorded_cases():
        assert compute_error(selective_scan(*inputs), expected) < 1e-5
        assert compute_error(compute_reference_scan(*inputs)[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("A", torch.ones(4, 8, dtype=torch.complex64), "real A"),
        ("delta", torch.ones(2, 4, 3), "u and delta"),
        ("B", torch.ones(2, 3, 8, 5), "g dividing 4"),
    ],
)
def test_invalid_argument_message(name, value, cause):
    with pytest.raises(ValueError, match=cause):
        selective_scan(**create_arguments(5) | {name: value})


def test_missing_kernel_warns_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "selective_scan_cuda", None)
    cuda.find_kernel.cache_clear()
    with pytest.warns(UserWarning, match="pip install") as warnings:
        assert [cuda.find_kernel(), cuda.find_kernel()] == [None, None]
    cuda.find_kernel.cache_clear()
    assert len(warnings) == 1
