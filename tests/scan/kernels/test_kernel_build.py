"""The generated libraries: their file formats, other vector widths, and the kernel's memory accesses."""

import ctypes
import struct
import sys

import numpy as np
import pytest
from fused_op_cases import assert_kernel_matches_reference, copy_beside_guard_page, generate_case

from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.kernels import reference, single_op
from tumamba.runtimes.kernels.library import list_kernel_libraries
from tumamba.runtimes.kernels.reference import compute_fused_op
from tumamba.runtimes.utils.process import get_host_platform
from tumamba.scan.kernels import schema
from tumamba.scan.kernels.arguments import list_fields
from tumamba.scan.kernels.build import PLATFORMS, build_library
from tumamba.scan.kernels.kernel import FUNCTION_TYPES

PT_LOAD, PT_DYNAMIC, DT_NEEDED = 1, 2, 1


def test_every_platform_is_installed():
    assert {name: path.name for name, path in list_kernel_libraries().items()} == {
        name: platform.file_name for name, platform in PLATFORMS.items()
    }


def test_runtime_uses_the_generators_schema():
    assert (schema.DOMAIN, schema.MIN_LOG_DECAY) == (single_op.DOMAIN, reference.MIN_LOG_DECAY)
    operands = {name: (" ".join(x.inputs), " ".join(x.outputs)) for name, x in schema.SIGNATURES.items()}
    assert operands == single_op.OPERANDS


@pytest.mark.parametrize(
    ("platform", "machine", "page_size"),
    [("linux-x86_64", 62, 4096), ("linux-arm64", 183, 65536), ("android-arm64", 183, 16384)],
)
def test_elf_library_is_page_aligned_and_has_no_dependencies(platform, machine, page_size):
    content = get_kernel_library_path(platform).read_bytes()
    actual_machine, table_offset, entry_size, count = struct.unpack_from("<18xH12xQ14xHH", content)
    assert actual_machine == machine
    segments = [
        struct.unpack_from("<I4xQ16xQ8xQ", content, table_offset + index * entry_size)
        for index in range(count)
    ]
    assert {alignment for kind, *_, alignment in segments if kind == PT_LOAD} == {page_size}
    ((offset, size),) = ((offset, size) for kind, offset, size, _ in segments if kind == PT_DYNAMIC)
    assert DT_NEEDED not in [tag for tag, _ in struct.iter_unpack("<QQ", content[offset : offset + size])]


def test_windows_and_macos_libraries_have_their_formats():
    dll, dylib = (get_kernel_library_path(name).read_bytes() for name in ("windows-x86_64", "macos-arm64"))
    assert struct.unpack_from("<4sH", dll, struct.unpack_from("<I", dll, 60)[0]) == (b"PE\0\0", 0x8664)
    assert struct.unpack_from("<II4xI", dylib) == (0xFEEDFACF, 0x0100000C, 6)
    assert b"RegisterCustomOps\0" in dll
    assert b"_RegisterCustomOps\0" in dylib


@pytest.mark.parametrize("lane_count", [4, 16])
def test_other_vector_widths_match_reference(tmp_path, lane_count):
    library = build_library(PLATFORMS[get_host_platform()], tmp_path, lane_count)
    # A process resolves equal library names to the first one loaded.
    library = library.rename(tmp_path / f"lanes_{lane_count}{library.suffix}")
    for op_name in schema.SIGNATURES:
        assert_kernel_matches_reference(library, op_name, range(60))


@pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("op_name", schema.SIGNATURES)
def test_outputs_and_workspace_beside_guard_pages(op_name, at_end):
    """Calls the kernel's C functions, since ONNX Runtime allocates these buffers itself."""
    library, signature = ctypes.CDLL(str(get_kernel_library_path())), schema.SIGNATURES[op_name]
    count_tasks, get_workspace_size, run_task = (library[f"tumamba_{op_name}_{x}"] for x in FUNCTION_TYPES)

    def pack_arguments(fields):
        return np.array([fields.get(name, 0) for name in list_fields(signature)], np.int64).ctypes

    for seed in range(400, 520):
        inputs, fields = generate_case(op_name, seed)
        expected = compute_fused_op(op_name, inputs, fields)
        outputs = {
            name: np.full(x.shape, np.nan, np.float32)
            for name, x in zip(signature.outputs, expected, strict=True)
        }
        tensors = {name: copy_beside_guard_page(x, at_end) for name, x in (inputs | outputs).items()}
        for name, x in inputs.items():
            shape = (np.moveaxis(x, 3, 1) if fields.get("channels_first") and x.ndim == 4 else x).shape
            fields |= zip(signature.inputs[name].split(), shape, strict=True)
        arguments = pack_arguments(fields := fields | {name: x.ctypes.data for name, x in tensors.items()})
        size = get_workspace_size(arguments)
        assert get_workspace_size(pack_arguments(fields | {"length": 10**6})) == size
        workspace = copy_beside_guard_page(np.full(size, 255, np.uint8), at_end)
        for index in range(count_tasks(arguments)):
            run_task(arguments, workspace.ctypes, ctypes.c_int64(index))
        assert compute_relative_error([tensors[name] for name in signature.outputs], expected) < 2e-6
