"""The installed mamba-ssm's own Python code, loaded without CUDA, as a reference.

Install it with no GPU: MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE
pip install --no-deps --no-build-isolation mamba-ssm
"""

import functools
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from unittest.mock import MagicMock

import pytest

KERNELS = ("selective_scan_cuda", "triton", "triton.language", "triton.testing")


@functools.cache
def load_modules():
    """Return its modules by name. None of them stays in sys.modules, so no other test sees them."""
    spec = PathFinder.find_spec("mamba_ssm")
    if spec is None:
        pytest.skip(
            "mamba-ssm is not installed; tests/helpers/upstream.py says how to install it without a GPU"
        )
    pytest.importorskip("einops")
    import_module("torch")

    def remove_modules():
        names = [name for name in sys.modules if name.split(".")[0] == "mamba_ssm" or name in KERNELS]
        return {name: sys.modules.pop(name) for name in names}

    stub = MagicMock(__version__="3.4", Config=lambda kwargs, **options: MagicMock(kwargs=kwargs, **options))
    stub.autotune = lambda configs, *_, **__: lambda kernel: MagicMock(configs=configs)
    before = remove_modules()
    # The package's __init__ is never run: it imports every kernel.
    sys.modules.update(dict.fromkeys(KERNELS, stub), mamba_ssm=module_from_spec(spec))
    try:
        for name in (
            "modules.mamba_simple",
            "modules.block",
            "modules.mamba2",
            "modules.mamba2_simple",
            "modules.mamba3",
            "ops.triton.layernorm_gated",
        ):
            import_module(f"mamba_ssm.{name}")
    finally:
        loaded = remove_modules()
        sys.modules.update(before)
    return loaded


def get_module(name):
    return load_modules()[f"mamba_ssm.{name}"]


def get_scan_interface():
    return get_module("ops.selective_scan_interface")
