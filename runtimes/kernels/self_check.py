"""Decide whether the kernel library works here. A subprocess tries it once, and the answer is cached."""

import functools
import hashlib
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..bundle.check import compute_relative_error
from ..errors import TumambaError
from ..utils.files import get_cache_directory, open_atomic
from ..utils.isolation import WorkerTimeoutError, run_in_worker
from .library import get_kernel_library_path
from .reference import SEQUENCES, compute_fused_op
from .single_op import run_single_op

TOLERANCE = 1e-5
TIMEOUT_S = 60
PASSED = "passed"


@functools.cache
def find_kernel_problem() -> str | None:
    """Return why the kernel library cannot be used on this machine, or None if it can."""
    try:
        library = get_kernel_library_path()
    except TumambaError as error:
        return str(error)
    cache_path = get_cache_directory() / "kernel-checks" / _compute_cache_key(library)
    try:
        outcome = cache_path.read_text(encoding="utf-8")
    except OSError:
        try:
            run_in_worker(
                functools.partial(check_library, library), name="The kernel's self-check", timeout_s=TIMEOUT_S
            )
            outcome = PASSED
        except WorkerTimeoutError as error:
            return str(error)  # A busy machine may pass next time.
        except TumambaError as error:
            outcome = str(error)
        with suppress(OSError), open_atomic(cache_path) as stream:
            stream.write(outcome.encode())
    return None if outcome == PASSED else f"{outcome} Delete {cache_path} to check again."


def _compute_cache_key(library: Path) -> str:
    import onnxruntime

    # Machines with different CPUs can share a home directory.
    identity = f"{onnxruntime.__file__} {onnxruntime.__version__} {platform.node()}"
    return hashlib.sha256(library.read_bytes() + identity.encode(errors="replace")).hexdigest()[:32]


def _generate_calls() -> Iterator[tuple[str, dict[str, np.ndarray], dict[str, int]]]:
    """Yield the name, inputs and attributes of calls that run every part of each kernel."""
    random = np.random.default_rng(0)
    batch, length, groups, width, state, rank = 2, 141, 2, 43, 9, 3

    def sample(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    sequence, projection, channels = (
        (batch, length, groups, width),
        (batch, length, groups, state),
        (groups, width),
    )
    shared = sample(B=projection, C=projection, D=channels, z=sequence)
    inputs = shared | sample(
        u=sequence,
        delta=(*sequence[:3], rank),
        A=(groups, state, width),
        delta_bias=channels,
        delta_weight=(groups, rank, width),
    )
    inputs["A"] = -np.exp(inputs["A"] * 2)
    order = np.stack([random.permutation(length) for _ in range(groups)]).astype(np.int32)
    yield "SelectiveScan", inputs | {"order": order}, {"delta_softplus": 1, "sum_groups": 1}
    channels_first = {name: np.moveaxis(inputs[name], 1, 3).copy() for name in SEQUENCES}
    yield "SelectiveScan", inputs | channels_first, {"delta_softplus": 1, "channels_first": 1}
    inputs = shared | sample(x=sequence, dt=sequence[:3], initial_states=(batch, *channels, state))
    yield "ChunkScan", inputs | {"A": np.array([-0.1, -9], np.float32)}, {"dt_softplus": 1}
    yield (
        "TokenConvolution",
        sample(x=(batch, length, width), weight=(4, width), bias=(width,)),
        {"left_padding": 3},
    )
    yield "RmsNorm", sample(x=(length, width), weight=(width,)) | {"epsilon": np.ones(1, np.float32)}, {}


def check_library(library: Path) -> None:
    """Run each kernel in this process, and raise TumambaError if a result is wrong."""
    for case in _generate_calls():
        try:
            actual = run_single_op(library, *case, threads=2)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            cause = str(error).partition("\n")[0]
            raise TumambaError(
                f"The kernel needs ONNX Runtime 1.17, and AVX2 on x86-64 ({cause})."
            ) from error
        if not (error := compute_relative_error(actual, compute_fused_op(*case))) <= TOLERANCE:
            raise TumambaError(f"The kernel's self-check gave a relative error of {error:.1e}.")
