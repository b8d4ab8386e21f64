"""What the CUDA binding does around mamba-ssm's kernel, with a fake that keeps the kernel's dtype rules."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tumamba.scan import cuda, selective_scan
from tumamba.scan.build_cuda import patch_setup_script
from tumamba.scan.cases import generate_scan_inputs
from tumamba.scan.shape import ScanShape


def run_strict_kernel(u, delta, A, B, C, D, z, delta_bias, *options):
    assert u.dtype in cuda.KERNEL_DTYPES
    assert {x.dtype for x in (delta, z, B, C) if x is not None and x.dim() > 2} == {u.dtype}
    assert {x.dtype for x in (A, D, delta_bias, B, C) if x is not None and x.dim() < 3} == {torch.float32}
    return selective_scan(u, delta, A, B, C, D, z, delta_bias, *options)


@pytest.mark.parametrize("half_indices", [(), (0,), (1, 3), (0, 1, 3, 4), (2, 5)])
def test_mixed_dtypes_are_converted_for_the_kernel(half_indices):
    operands = [*generate_scan_inputs(ScanShape(2, 2, 4, 9, 3)), torch.ones(4)]
    operands = [x.bfloat16() if index in half_indices else x for index, x in enumerate(operands)]
    y, _ = cuda.run_kernel(run_strict_kernel, *operands, None, None, False)
    torch.testing.assert_close(y, selective_scan(*operands))


def test_operands_that_the_kernel_rejects_are_detected():
    u, _, A, B, C = generate_scan_inputs(ScanShape(1, 2, 4, 9, 256))
    assert cuda.is_kernel_compatible(u, A, B, C)
    assert cuda.is_kernel_compatible(u.half(), A, A, C)
    assert not cuda.is_kernel_compatible(u.double(), A, B, C)
    assert not cuda.is_kernel_compatible(u, torch.ones(4, 257), B, C)
    assert not cuda.is_kernel_compatible(u, A, B, C[:, 0])


def test_any_import_failure_falls_back_with_a_warning(monkeypatch):
    def import_broken_module(name):
        raise RuntimeError("0 active drivers")

    monkeypatch.setitem(sys.modules, "selective_scan_cuda", SimpleNamespace())
    monkeypatch.setattr(cuda, "import_module", import_broken_module)
    with pytest.warns(UserWarning, match="0 active drivers.*tumamba.scan.build_cuda"):
        assert cuda.find_kernel.__wrapped__() is None


def test_setup_patch_leaves_standard_and_architectures_to_pytorch():
    script = 'flags = {"cxx": ["-O3", "-std=c++17"], "nvcc": ["-O3", "-std=c++17", "-lineinfo",] + cc_flag}'
    namespace = {"cc_flag": ["-gencode"]}
    exec(patch_setup_script(script), namespace)
    assert namespace["flags"] == {"cxx": ["-O3"], "nvcc": ["-O3"]}
