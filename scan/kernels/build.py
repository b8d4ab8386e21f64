"""Compile and link the kernel library for each platform, with the clang and lld in the ziglang wheel.

The libraries import nothing, not even a C library, so building them needs no platform's SDK.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from llvmlite import ir

from .chunk_scan import ChunkScanKernel
from .emitter import INT32
from .litert_delegate import ENTRY_POINTS, generate_delegate
from .ort_binding import ENTRY_POINT, generate_binding
from .rms_norm import RmsNormKernel
from .selective_scan import SelectiveScanKernel
from .token_convolution import TokenConvolutionKernel

LIBRARY_NAME = "tumamba_kernels"
KERNEL_CLASSES = (SelectiveScanKernel, ChunkScanKernel, TokenConvolutionKernel, RmsNormKernel)
# Without these, zig first compiles its own runtime libraries.
MACHO_OPTIONS = f"--name {LIBRARY_NAME} -OReleaseFast -fstrip -fno-compiler-rt -fno-ubsan-rt"


@dataclass(frozen=True)
class Platform:
    triple: str
    file_name: str
    link_command: tuple[str, ...]
    """`{output}` stands for the library's path."""


def _create_elf_platform(triple: str, page_size: int) -> Platform:
    file_name = f"lib{LIBRARY_NAME}.so"
    options = f"-shared -s -Bsymbolic --no-undefined -z nodelete -z max-page-size={page_size} -soname"
    return Platform(triple, file_name, ("ld.lld", *options.split(), file_name, "-o", "{output}"))


PLATFORMS = {
    "linux-x86_64": _create_elf_platform("x86_64-unknown-linux-gnu", 4096),
    "linux-arm64": _create_elf_platform("aarch64-unknown-linux-gnu", 65536),
    "android-arm64": _create_elf_platform("aarch64-unknown-linux-android24", 16384),
    "macos-arm64": Platform(
        "arm64-apple-macos11",
        f"lib{LIBRARY_NAME}.dylib",
        tuple(f"build-lib -dynamic -target aarch64-macos.11.0 {MACHO_OPTIONS} -femit-bin={{output}}".split()),
    ),
    "windows-x86_64": Platform(
        "x86_64-pc-windows-msvc",
        f"{LIBRARY_NAME}.dll",
        (
            "lld-link",
            "/dll",
            "/noentry",
            "/nodefaultlib",
            "/brepro",
            *(f"/export:{name}" for name in (ENTRY_POINT, *ENTRY_POINTS)),
            "/out:{output}",
        ),
    ),
}
# The generator has already vectorized and unrolled, and no loop may become a call of memset or memcpy.
COMPILE_OPTIONS = (
    *("-c", "-O2", "-Wno-override-module", "-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops"),
    *("-mllvm", "-disable-loop-idiom-all"),
)
# LLVM's scheduler would undo the generator's interleaving to save registers.
X86_KERNEL_OPTIONS = ("-mavx2", "-mfma", "-mtune=znver3", "-mllvm", "-enable-misched=false")


def build_libraries(output_directory: Path, platforms: Iterable[str] = tuple(PLATFORMS)) -> list[Path]:
    """Build the kernel library.

    Args:
        output_directory: Receives one subdirectory for each platform.
        platforms: Keys of `PLATFORMS`.

    Returns:
        The libraries' paths.
    """
    return [build_library(PLATFORMS[name], output_directory / name) for name in platforms]


def build_library(platform: Platform, output_directory: Path, lane_count: int | None = None) -> Path:
    """Build one library. `lane_count` defaults to the floats in an AVX2 or NEON register."""
    is_x86 = platform.triple.startswith("x86_64")
    kernels = [kernel_class(lane_count or (8 if is_x86 else 4)) for kernel_class in KERNEL_CLASSES]
    binding, delegate = generate_binding(kernels, is_x86), generate_delegate(kernels[0], is_x86)
    kernel_module = ir.Module("kernel")
    for kernel in kernels:
        kernel.define_functions(kernel_module)
    options = ["-target", platform.triple, *COMPILE_OPTIONS]
    if "windows" in platform.triple:
        # The C runtime would define this symbol, which any code with floats references.
        ir.GlobalVariable(binding, INT32, "_fltused").initializer = ir.Constant(INT32, 0)  # pyright: ignore
    else:
        options.append("-fPIC")
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output_directory) as directory:
        kernel_options = X86_KERNEL_OPTIONS if is_x86 else []
        for module, cpu_options in ((binding, []), (delegate, []), (kernel_module, kernel_options)):
            Path(directory, f"{module.name}.ll").write_text(str(module))
            _run_zig(
                directory, "clang", *options, *cpu_options, f"{module.name}.ll", "-o", f"{module.name}.o"
            )
        link_command = (part.format(output=platform.file_name) for part in platform.link_command)
        _run_zig(directory, *link_command, "binding.o", "delegate.o", "kernel.o")
        return Path(directory, platform.file_name).replace(output_directory / platform.file_name)


def _run_zig(directory: str, *arguments: str) -> None:
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(Path(directory).resolve()))
    subprocess.run(
        [sys.executable, "-m", "ziglang", *arguments], cwd=directory, env=os.environ | caches, check=True
    )
