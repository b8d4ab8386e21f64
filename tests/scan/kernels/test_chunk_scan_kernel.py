"""The range of the Mamba-2 kernel, which stores its state divided by a running product of decays."""

import numpy as np
import pytest

from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.kernels.reference import compute_fused_op
from tumamba.runtimes.kernels.single_op import run_single_op


def create_inputs(log_decay, length=200, heads=2, groups=1):
    random = np.random.default_rng(0)
    shapes = {"x": (1, length, heads, 16), "B": (1, length, groups, 4), "C": (1, length, groups, 4)}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs["dt"] = np.ones((1, length, heads), np.float32)
    return inputs | {"log_decay": inputs["dt"] * np.resize(np.float32(log_decay), (length, 1))}


def run_kernel(inputs):
    return run_single_op(get_kernel_library_path(), "ChunkScan", inputs, {})


def compute_error(inputs):
    return compute_relative_error(run_kernel(inputs), compute_fused_op("ChunkScan", inputs, {}))


@pytest.mark.parametrize("log_decay", [0, -1e-8, -1e-6, -1e-4, -0.01, -1, -9, -1e9])
def test_long_sequence_with_a_constant_decay(log_decay):
    assert compute_error(create_inputs(log_decay, length=4096)) < 1e-5


@pytest.mark.parametrize("magnitude", [1e-18, 1e18])
@pytest.mark.parametrize("log_decay", [[-30], [-0.1], [-30, -30, 0, 0], [0, -27, -30, -30, -30]])
def test_rescaling_keeps_large_and_small_inputs(log_decay, magnitude):
    inputs = create_inputs(log_decay)
    inputs["x"] *= np.float32(magnitude)
    assert compute_error(inputs) < 2e-6


@pytest.mark.parametrize("log_decay", [[1], [20, -20], [-20, 20], [-30, -30, 30, 30]])
def test_growing_state(log_decay):
    assert compute_error(create_inputs(log_decay, length=60)) < 1e-5


@pytest.mark.parametrize(
    ("name", "value"), [*((x, np.nan) for x in ("x", "dt", "B", "log_decay")), ("log_decay", 100)]
)
@pytest.mark.parametrize("step", [99, 100, 101])
def test_nan_or_overflow_reaches_only_later_steps(name, value, step):
    inputs = create_inputs(-20, heads=1)
    inputs[name][0, step] = value
    is_finite = np.isfinite(run_kernel(inputs)[0][0])
    assert is_finite[:step].all()
    assert not is_finite[step:].any()


def test_groups_must_divide_heads():
    with pytest.raises(Exception, match="ChunkScan: B must have groups that divide heads"):
        run_kernel(create_inputs(-1, heads=3, groups=2))
