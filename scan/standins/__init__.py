"""Shims that let code written for mamba-ssm's CUDA kernels be imported, run and exported on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from torch import nn

from .. import op
from .device import redirect_cuda_to_cpu
from .imports import are_shims_active, install_import_hooks
from .packages import register_shim
from .reroute import reroute_module
from .unsupported import UncoveredKernelError

__all__ = ["UncoveredKernelError", "mamba_standins", "register_shim"]


@contextmanager
def mamba_standins(module: nn.Module | None = None) -> Iterator[None]:
    """Replace mamba-ssm, causal-conv1d, VMamba's kernels and Triton by shims, and CUDA by the CPU.

    Blocks nest, and each undoes its changes on exit. The changes are process-wide while they last.

    Args:
        module: A model that was built outside the block. The kernels that its code has already imported
            are replaced too.
    """
    with ExitStack() as stack:
        if not are_shims_active():
            stack.enter_context(install_import_hooks())
            stack.enter_context(redirect_cuda_to_cpu())
            # It would find the shim, which calls `selective_scan` recursively.
            stack.enter_context(patch.object(op, "find_kernel", lambda: None))
        if module is not None:
            stack.enter_context(reroute_module(module))
        yield
