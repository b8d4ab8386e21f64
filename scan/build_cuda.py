"""Build mamba-ssm's CUDA scan for the installed PyTorch, and install it.

    python -m tumamba.scan.build_cuda

Needs nvcc of the same major version as PyTorch's CUDA. mamba-ssm's own build compiles as C++17, which current
PyTorch's headers reject, and for nine GPU architectures.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

REQUIREMENT = "mamba-ssm==2.3.2.post1"
SETUP_PATCHES = {
    # Without these flags, PyTorch picks the C++ standard, and the architectures of TORCH_CUDA_ARCH_LIST or
    # of the visible GPUs.
    r'"-std=c\+\+17",?': "",
    r"\+ cc_flag": "",
    # Line numbers double the size.
    r'"-lineinfo",': "",
}


def download_source(directory: Path) -> Path:
    options = "--no-deps", "--no-build-isolation", "--no-binary", "mamba-ssm", "--dest", str(directory)
    _run_pip("download", *options, REQUIREMENT, MAMBA_SKIP_CUDA_BUILD="TRUE")
    return next(directory.glob("*.tar.gz"))


def patch_setup_script(script: str) -> str:
    for pattern, replacement in SETUP_PATCHES.items():
        script = re.sub(pattern, replacement, script)
    return script


def build_wheel(archive: Path, output_directory: Path) -> Path:
    """Compile mamba-ssm's source archive, and return the path of its wheel in `output_directory`."""
    with TemporaryDirectory() as directory:
        shutil.unpack_archive(archive, directory)
        script = next(Path(directory).glob("*/setup.py"))
        script.write_text(patch_setup_script(script.read_text(encoding="utf-8")), encoding="utf-8")
        options = "--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", str(output_directory)
        _run_pip("wheel", *options, str(script.parent), MAMBA_FORCE_BUILD="TRUE")
    return next(output_directory.glob("mamba_ssm-*.whl"))


def _run_pip(*arguments: str, **environment: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *arguments], env=os.environ | environment).returncode:
        sys.exit(f"error: pip {arguments[0]} failed for {REQUIREMENT}. Its output is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, help="mamba-ssm's source archive, instead of downloading it")
    parser.add_argument("--wheel-directory", type=Path, help="write the wheel here, and do not install it")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        parser.error("no GPU is visible. Name its architecture, as in TORCH_CUDA_ARCH_LIST=8.9")
    with TemporaryDirectory() as directory:
        archive = arguments.source or download_source(Path(directory))
        wheel = build_wheel(archive, arguments.wheel_directory or Path(directory))
        if not arguments.wheel_directory:
            # Its other requirements serve Mamba-3's kernels, and would replace installed packages.
            _run_pip("install", "--no-deps", "--force-reinstall", str(wheel))


if __name__ == "__main__":
    main()
