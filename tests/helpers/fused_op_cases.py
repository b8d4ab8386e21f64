"""Seeded calls of the fused ops. Needs no torch, so that devices can run it."""

import ctypes
import mmap
from functools import partial

import numpy as np

from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.kernels.reference import SEQUENCES, compute_fused_op
from tumamba.runtimes.kernels.single_op import OPERANDS, run_single_op

PROT_NONE = 0
INPUTS = OPERANDS["SelectiveScan"][0].split()


def generate_case(op_name, seed):
    """Inputs by name and attributes, with sizes on both sides of every vector, block and tile boundary."""
    inputs, attributes = GENERATORS[op_name](np.random.default_rng(seed))
    types = {name: np.int32 if name == "order" else np.float32 for name in inputs}
    return {name: np.ascontiguousarray(x, types[name]) for name, x in inputs.items()}, attributes


def draw_log_uniform(random, *shape, low=1e-4, high=20.0):
    return np.exp(random.uniform(np.log(low), np.log(high), shape))


def generate_selective_scan(random):
    b, g = random.integers(1, 4, 2)
    length = random.choice([1, 2, 7, 8, 9, 63, 127, 128, 129, 263])
    w, n = random.choice([1, 3, 4, 8, 9, 16, 23, 32, 33, 71]), random.choice([1, 2, 5, 8, 16, 19, 32])
    attributes = {
        name: int(random.random() < 0.4) for name in ("channels_first", "sum_groups", "delta_softplus")
    }
    optional = {name for name in INPUTS[5:] if random.random() < 0.5}
    if attributes["channels_first"]:
        optional.discard("order")
    r = random.choice([1, 3, 8, 13, 32]) if "delta_weight" in optional else w

    draw_positive = partial(draw_log_uniform, random)

    def draw_normal(*shape):
        return random.standard_normal(shape)

    is_raw = attributes["delta_softplus"]
    inputs = {
        "u": draw_normal(b, length, random.choice([1, g]), w),
        "delta": 4 * draw_normal(b, length, g, r) if is_raw else draw_positive(b, length, g, r),
        "A": -draw_positive(g, n, w, low=0.5, high=16),
        "B": draw_normal(b, length, g, n),
        "C": draw_normal(b, length, g, n),
        "delta_weight": draw_positive(g, r, w, low=0.1, high=1) / r,
        "delta_bias": draw_normal(g, w) - 3 if is_raw else draw_positive(g, w, high=0.1),
        "D": draw_normal(g, w),
        "z": 3 * draw_normal(b, length, random.choice([1, g]), w),
        "order": np.stack([random.permutation(length) for _ in range(g)]),
    }
    inputs = {name: x for name, x in inputs.items() if name in {*INPUTS[:5], *optional}}
    if attributes["channels_first"]:
        inputs |= {name: np.moveaxis(inputs[name], 1, 3) for name in SEQUENCES if name in inputs}
    return inputs, attributes


def generate_chunk_scan(random):
    b, g, m = random.integers(1, 4, 3)
    length, h = random.choice([1, 2, 3, 4, 47, 48, 49, 98]), g * m
    p, n = random.choice([1, 3, 8, 16, 17, 48, 64, 71]), random.choice([1, 2, 3, 8, 19, 32])
    shapes = {"x": (b, length, h, p), "B": (b, length, g, n), "C": (b, length, g, n)}
    optional = {"D": (h, p), "z": shapes["x"], "initial_states": (b, h, p, n)}
    shapes |= {name: shape for name, shape in optional.items() if random.random() < 0.5}
    inputs = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    is_raw, dt = int(random.random() < 0.5), draw_log_uniform(random, b, length, h)
    inputs["dt"] = np.log(np.expm1(dt)) if is_raw else dt
    if random.random() < 0.6:
        inputs["A"] = -draw_log_uniform(random, h, low=0.5, high=16)
    if random.random() < 0.5:
        inputs["log_decay"] = -draw_log_uniform(random, b, length, h, high=40)
    return inputs, {"dt_softplus": is_raw}


def generate_token_convolution(random):
    length, width, taps = (
        random.choice([1, 2, 5, 64, 67]),
        random.choice([1, 7, 8, 32, 75]),
        random.integers(1, 8),
    )
    shapes = {"x": (random.integers(1, 4), length, width), "weight": (taps, width), "bias": width}
    inputs = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    return inputs, {"left_padding": int(random.integers(taps + 2))}


def generate_rms_norm(random):
    rows, width = random.choice([1, 63, 64, 130]), random.choice([1, 7, 8, 32, 75, 384])
    x = random.standard_normal((rows, width)) * draw_log_uniform(random, rows, 1)
    return {"x": x, "weight": random.standard_normal(width), "epsilon": [1e-5]}, {}


GENERATORS = {
    "SelectiveScan": generate_selective_scan,
    "ChunkScan": generate_chunk_scan,
    "TokenConvolution": generate_token_convolution,
    "RmsNorm": generate_rms_norm,
}


def assert_kernel_matches_reference(library, op_name, seeds, prepare_inputs=dict):
    for seed in seeds:
        inputs, attributes = generate_case(op_name, seed)
        actual = run_single_op(library, op_name, prepare_inputs(inputs), attributes)
        error = compute_relative_error(actual, compute_fused_op(op_name, inputs, attributes))
        assert error < 2e-6, (seed, error, attributes, {name: x.shape for name, x in inputs.items()})


def copy_beside_guard_page(array, at_end):
    """A copy whose first or last byte borders on a page that cannot be read."""
    page, size = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, page + size):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + offset), ctypes.c_size_t(page), PROT_NONE)
            == 0
        )
    copy = np.frombuffer(memory, array.dtype, array.size, page + at_end * (size - array.nbytes))
    copy[:] = array.ravel()
    return copy.reshape(array.shape)
