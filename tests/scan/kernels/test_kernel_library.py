"""The installed kernel library on this machine's ONNX Runtime. Needs no torch."""

import sys

import numpy as np
import pytest
from fused_op_cases import assert_kernel_matches_reference, copy_beside_guard_page, generate_case

from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.kernels.reference import compute_fused_op
from tumamba.runtimes.kernels.single_op import OPERANDS, run_single_op

SCAN = "SelectiveScan"


@pytest.fixture
def library():
    return get_kernel_library_path()


def create_inputs(length=9, width=5, **changes):
    shapes = {"u": (1, length, 2, width), "delta": (1, length, 2, width), "A": (2, 3, width)}
    shapes |= dict.fromkeys("BC", (1, length, 2, 3))
    random = np.random.default_rng(0)
    inputs = {name: random.uniform(0.1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    return inputs | {"A": -inputs["A"]} | changes


@pytest.mark.parametrize("op_name", OPERANDS)
def test_random_shapes_and_options_match_reference(library, op_name):
    assert_kernel_matches_reference(library, op_name, range(250))


@pytest.mark.parametrize("op_name", OPERANDS)
def test_result_does_not_depend_on_thread_count(library, op_name):
    for seed in range(30):
        single, multiple = (
            run_single_op(library, op_name, *generate_case(op_name, seed), threads) for threads in (1, 3)
        )
        assert all(map(np.array_equal, single, multiple))


@pytest.mark.parametrize("steps", [(1e-4, 1e-4), (1e-4, 1e-3), (1e-4, 20), (20, 1e6)])
def test_long_sequence_stays_within_tolerance(library, steps):
    random, inputs = np.random.default_rng(1), create_inputs(length=4096, width=16)
    inputs |= {name: random.standard_normal(inputs[name].shape, np.float32) for name in ("u", "B", "C")}
    inputs["delta"] = np.exp(random.uniform(*np.log(steps), inputs["u"].shape)).astype(np.float32)
    inputs["A"] *= 16
    assert (
        compute_relative_error(
            run_single_op(library, SCAN, inputs, {})[:1], compute_fused_op(SCAN, inputs, {})[:1]
        )
        < 1e-5
    )


def test_softplus_and_gate_over_their_whole_range(library):
    values = np.float32([-3e38, -200, -80, -20, -9.3, -1, -1e-9, 0, 1e-9, 0.7, 15, 30, 90, 1e4])
    ones = np.ones((1, 1, 1, len(values)), np.float32)
    unit = {"u": ones, "delta": ones, "A": -ones[0], "B": ones[..., :1], "C": ones[..., :1]}
    for changes, attributes in (
        ({"delta": ones * values}, {"delta_softplus": 1}),
        ({"z": ones * values[::-1].clip(-1e4)}, {}),
    ):
        actual, expected = (
            run_single_op(library, SCAN, unit | changes, attributes),
            compute_fused_op(SCAN, unit | changes, attributes),
        )
        np.testing.assert_allclose(actual[0], expected[0], rtol=3e-6, atol=1e-25)


def test_growing_state_matches_and_overflow_is_not_finite(library):
    inputs = create_inputs()
    inputs["A"] *= -1
    assert (
        compute_relative_error(run_single_op(library, SCAN, inputs, {}), compute_fused_op(SCAN, inputs, {}))
        < 2e-6
    )
    inputs["delta"][0, 4, 1, 2] = 1e4
    is_finite = np.isfinite(run_single_op(library, SCAN, inputs, {})[0])
    assert not is_finite[0, 4:, 1, 2].any()
    assert (~is_finite).sum() == 5


@pytest.mark.parametrize("name", ["u", "delta", "B", "C", "z"])
def test_nan_input_reaches_the_output(library, name):
    inputs = create_inputs(z=np.ones((1, 9, 2, 5), np.float32))
    inputs[name][0, 3, 0, 0] = np.nan
    assert np.isnan(run_single_op(library, SCAN, inputs, {"delta_softplus": 1})[0][0, 3, 0, 0])


@pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("op_name", OPERANDS)
def test_inputs_beside_guard_pages(library, op_name, at_end):
    def guard(inputs):
        return {name: copy_beside_guard_page(array, at_end) for name, array in inputs.items()}

    assert_kernel_matches_reference(library, op_name, range(300, 400), guard)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("u", shape) for shape in [(1, 9, 3, 5), (9, 2, 5), (1, 1, 9, 2, 5), (1, 0, 2, 5)]),
        *(("delta", shape) for shape in [(1, 8, 2, 5), (2, 9, 2, 5), (1, 9, 2, 6)]),
        *(("A", shape) for shape in [(2, 3), (2, 0, 5), (2, 3, 4), (1, 3, 5)]),
        ("B", (1, 9, 2, 4)),
        ("C", (1, 10, 2, 3)),
        ("delta_weight", (2, 4, 5)),
        ("delta_bias", (10,)),
        ("D", (2, 4)),
        ("z", (1, 9, 2, 6)),
        ("z", (1, 9, 3, 5)),
    ],
)
def test_mismatched_shape_is_a_runtime_error(library, name, shape):
    with pytest.raises(Exception, match=f"SelectiveScan: {name} must"):
        run_single_op(library, SCAN, create_inputs(**{name: np.ones(shape, np.float32)}), {})


@pytest.mark.parametrize(
    ("order", "attributes"),
    [
        (np.full((2, 9), 9), {}),
        (np.full((2, 9), -1), {}),
        (np.zeros((2, 8)), {}),
        (np.zeros((2, 9)), {"channels_first": 1}),
    ],
)
def test_invalid_order_is_a_runtime_error(library, order, attributes):
    inputs = create_inputs(order=order.astype(np.int32))
    if attributes:
        inputs |= {name: np.moveaxis(inputs[name], 1, 3).copy() for name in ("u", "delta", "B", "C")}
    with pytest.raises(Exception, match="SelectiveScan: order"):
        run_single_op(library, SCAN, inputs, attributes)


@pytest.mark.parametrize("op_name", OPERANDS)
def test_any_operand_with_a_larger_size_is_rejected_or_computed(library, op_name):
    """A size that only this operand has may grow. No other may, since the kernel would read out of bounds."""
    for seed in range(4):
        inputs, attributes = generate_case(op_name, seed)
        for name, axis in ((name, axis) for name, x in inputs.items() for axis in range(x.ndim)):
            changed = inputs | {name: inputs[name].repeat(5, axis)}
            if (op_name, name, axis) in {
                ("TokenConvolution", "x", 0),
                ("TokenConvolution", "x", 1),
                ("TokenConvolution", "weight", 0),
                ("RmsNorm", "x", 0),
                ("RmsNorm", "epsilon", 0),
            }:
                case = op_name, changed, attributes
                assert compute_relative_error(run_single_op(library, *case), compute_fused_op(*case)) < 2e-6
            else:
                with pytest.raises(Exception, match=f"{op_name}: .* must"):
                    run_single_op(library, op_name, changed, attributes)


def test_attribute_out_of_range_is_an_error(library):
    inputs = generate_case("TokenConvolution", 0)[0]
    with pytest.raises(Exception, match="left_padding must be from 0 to 255"):
        run_single_op(library, "TokenConvolution", inputs, {"left_padding": 256})


def test_unknown_platform_lists_the_libraries():
    with pytest.raises(
        TumambaError, match=r"'linux-riscv64'.*android-arm64, linux-arm64, linux-x86_64, macos-arm64, windows"
    ):
        get_kernel_library_path("linux-riscv64")
