"""The binding to mamba-ssm's CUDA kernel."""

import functools
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

INSTALL_COMMAND = 'pip install ".[cuda]" && python -m tumamba.scan.build_cuda'
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_STATE_SIZE = 256


@functools.cache
def find_kernel() -> Callable[..., Any] | None:
    """Return mamba-ssm's `selective_scan_fn`, or None after one warning that says how to install it."""
    try:
        import_module("selective_scan_cuda")
        kernel = import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
        if torch.cuda.is_available():
            # A build for another GPU architecture imports, and fails at its first launch.
            with torch.no_grad():
                ones = torch.ones(1, 1, 1, dtype=torch.float32, device="cuda")
                kernel(ones, ones, -ones[0], ones, ones)
        return kernel
    except Exception as error:  # mamba-ssm imports Triton and transformers, which raise their own types.
        warnings.warn(
            f"mamba-ssm's CUDA scan is unavailable ({type(error).__name__}: {error}), so a slower scan runs. "
            f"In the checkout, run: {INSTALL_COMMAND}",
            stacklevel=3,
        )
        return None


def is_kernel_compatible(u: Tensor, A: Tensor, B: Tensor, C: Tensor) -> bool:
    """Return whether the kernel takes this dtype, state size and grouping."""
    group_counts = {x.shape[1] if x.dim() == 4 else 1 for x in (B, C) if x.dim() > 2}
    return u.dtype in KERNEL_DTYPES and A.shape[1] <= MAX_STATE_SIZE and len(group_counts) <= 1


def run_kernel(
    kernel: Callable[..., Any], u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None, z: Tensor | None, delta_bias: Tensor | None, delta_softplus: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return y and the last state. The kernel needs one dtype for all sequences, and float32 weights."""
    sequences = [x for x in (u, delta, z, B, C) if x is not None and x.dim() > 2]
    dtype = u.dtype if all(x.dtype == u.dtype for x in sequences) else torch.float32
    operands = (u, delta, A, B, C, D, z, delta_bias)
    converted = [None if x is None else x.to(dtype if x.dim() > 2 else torch.float32) for x in operands]
    y, last_state = kernel(*converted, delta_softplus, True)
    return y.to(u.dtype), last_state
