"""Run mamba-ssm's own Triton kernels on the CPU, through Triton's interpreter.

Triton selects the interpreter when it is imported, so the kernels run in a subprocess.
"""

import os
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

import torch
import torch.nn.functional as F


def run_kernels(calls, directory):
    """Return the result of each (module, function, args, kwargs) in `calls`, a dict, under the same key."""
    import pytest

    for package in ("mamba_ssm", "triton", "einops"):
        if PathFinder.find_spec(package) is None:
            pytest.skip(
                f"{package} is not installed; tests/helpers/upstream.py says how to install mamba-ssm"
            )
    torch.save(calls, path := directory / "calls.pt")
    subprocess.run([sys.executable, __file__, path], check=True, env={**os.environ, "TRITON_INTERPRET": "1"})
    return torch.load(path)


def convolve_causally(x, weight, bias, seq_idx, initial_states, final_states, silu):
    """causal-conv1d is CUDA C++, which the interpreter cannot run."""
    y = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))[..., : x.shape[2]]
    return (F.silu(y) if silu else y).mT.contiguous().mT


def run_mamba3_in_float32(*operands, Input_States=(None,) * 4, return_final_states=False):
    """`mamba3_siso_combined` without its casts to bfloat16, whose rounding would hide a wrong shim."""
    function = import_module("mamba_ssm.ops.triton.mamba3.mamba3_siso_combined")._Mamba3Function
    return function.apply(*operands, *Input_States, None, 16, return_final_states)


def replace_ptx_approximations():
    """The interpreter runs no inline assembly, in which Mamba-3 approximates these three functions."""
    import triton.language as tl

    utilities = import_module("mamba_ssm.ops.triton.mamba3.utils")
    utilities.cos_approx, utilities.sin_approx = (lambda x: tl.cos(x)), (lambda x: tl.sin(x))
    utilities.tanh_approx = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1


def select_one_config(configs, key, **options):
    """Replace `triton.autotune`, which would time each configuration on a GPU."""
    from triton.runtime.autotuner import autotune

    return autotune(configs[-1:], key)


def main(path):
    import triton

    triton.autotune = select_one_config
    torch.cuda.device = lambda index: nullcontext()
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda device=None: type("Properties", (), {"warp_size": 32})
    # The package's __init__ imports the CUDA extension.
    sys.modules["mamba_ssm"] = module_from_spec(PathFinder.find_spec("mamba_ssm"))
    import_module("mamba_ssm.ops.triton.ssd_combined").causal_conv1d_fwd_function = convolve_causally
    replace_ptx_approximations()
    import_module(
        "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined"
    ).mamba3_siso_combined = run_mamba3_in_float32
    results = {}
    with torch.no_grad():
        for key, (module, function, args, kwargs) in torch.load(path).items():
            result = getattr(import_module(f"mamba_ssm.ops.triton.{module}"), function)(*args, **kwargs)
            results[key] = result, args
    torch.save(results, path)


if __name__ == "__main__":
    main(sys.argv[1])
