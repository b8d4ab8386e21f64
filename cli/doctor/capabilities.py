"""Detect what works on this machine. Packages are looked up without importing them where possible."""

import os
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ...runtimes.bench.android import TOOL_URL
from ...runtimes.errors import format_install_command
from ...runtimes.kernels.library import get_kernel_library_path
from ...runtimes.kernels.self_check import find_kernel_problem
from ...runtimes.runner import TARGETS, OptionalFeature, Target
from ...runtimes.utils.process import get_host_platform

CUDA_SCAN_HINT = 'pip install ".[cuda]" && python -m tumamba.scan.build_cuda'
UNSUPPORTED_HINT = "not available on this platform"


@dataclass(frozen=True)
class Capability:
    name: str
    works: bool
    detail: str
    """The packages or backends that provide it, or how to install it."""


def find_capabilities(has_gpu: bool) -> list[Capability]:
    """Return the capabilities that `doctor` prints. `has_gpu` says whether there is an NVIDIA GPU."""
    targets = TARGETS.values()
    return [
        _check_packages("train", ("torch", "torchvision", "timm", "accelerate"), format_install_command()),
        _check_cuda_scan(has_gpu),
        *map(_check_export, targets),
        *(_check_feature(feature) for target in targets for feature in target.optional_features),
        *map(_check_runtime, targets),
        _check_fused_kernel(),
        _check_android_tools(),
    ]


def _check_packages(name: str, packages: tuple[str, ...], hint: str) -> Capability:
    try:
        versions = [f"{package} {metadata.version(package)}" for package in packages]
    except metadata.PackageNotFoundError:
        return Capability(name, False, hint)
    return Capability(name, True, ", ".join(versions))


def _check_export(target: Target) -> Capability:
    hint = format_install_command(target.extra) if target.is_exportable else UNSUPPORTED_HINT
    return _check_packages(f"export {target.name}", ("torch", *target.export_packages), hint)


def _check_feature(feature: OptionalFeature) -> Capability:
    installed = list(filter(find_spec, feature.modules))
    is_supported = get_host_platform().startswith(feature.platforms)
    hint = format_install_command(feature.extra) if is_supported else UNSUPPORTED_HINT
    return Capability(feature.name, bool(installed), ", ".join(installed) or hint)


def _check_cuda_scan(has_gpu: bool) -> Capability:
    name = "CUDA scan kernel"
    if sys.platform != "linux":
        return Capability(name, False, "needs Linux and an NVIDIA GPU")
    if not has_gpu:
        return Capability(name, False, f"needs an NVIDIA GPU and {CUDA_SCAN_HINT}")
    if find_spec("selective_scan_cuda") is None:
        return Capability(name, False, CUDA_SCAN_HINT)
    return _check_packages(name, ("torch", "mamba-ssm"), CUDA_SCAN_HINT)


def _check_runtime(target: Target) -> Capability:
    name, hint = f"run and time {target.name}", target.runner_class.install_hint
    try:
        backends = [backend.name for backend in target.runner_class.detect_backends()]
    except Exception as error:  # A broken install can raise anything, and this command must report it.
        return Capability(name, False, f"{hint} ({type(error).__name__}: {error})".partition("\n")[0])
    return Capability(name, bool(backends), ", ".join(backends) or hint)


def _check_fused_kernel() -> Capability:
    try:
        problem = find_kernel_problem()
    except Exception as error:  # It imports ONNX Runtime, which may be broken.
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
    return Capability("fused CPU scan kernel", problem is None, problem or str(get_kernel_library_path()))


def _check_android_tools() -> Capability:
    adb, tool = shutil.which("adb"), Path(os.environ.get("TUMAMBA_BENCHMARK_TOOL", ""))
    missing = ["install adb (Android's platform-tools)"] * (adb is None)
    missing += [f"set TUMAMBA_BENCHMARK_TOOL to a copy of {TOOL_URL}"] * (not tool.is_file())
    return Capability("time on Android", not missing, "; ".join(missing) or f"{adb}, {tool}")
