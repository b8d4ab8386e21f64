"""Adds one step to the build: compiling the fused scan kernel for every platform."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import setuptools
from setuptools.command.build_py import build_py

MIN_SETUPTOOLS_VERSION = 77
ROOT = Path(__file__).resolve().parent
LIBRARY_DIRECTORY = Path("runtimes", "kernels", "lib")


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        # A bare parent package, since `tumamba.scan` imports torch and `kernels` is a name on PyPI.
        parent = sys.modules["tumamba_scan"] = ModuleType("tumamba_scan")
        parent.__path__ = [str(ROOT / "scan")]
        build = import_module("tumamba_scan.kernels.build")
        package_directory = ROOT if self.editable_mode else Path(self.build_lib, "tumamba")
        build.build_libraries(package_directory / LIBRARY_DIRECTORY)


# pip 22, as on JetPack 6, lets the system's setuptools into the isolated build, which then installs nothing.
if int(setuptools.__version__.partition(".")[0]) < MIN_SETUPTOOLS_VERSION:
    sys.exit(f"setuptools {setuptools.__version__} is too old for this build. Run: pip install --upgrade pip")
setuptools.setup(cmdclass={"build_py": BuildWithKernels})
