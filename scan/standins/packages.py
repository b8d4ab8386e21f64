"""The shims by module and attribute name, and the module type that serves them."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from ..chunk_op import chunk_scan
from . import forward_passes, kernels, layers, mamba2, mamba3, norms, spatial_mamba, updates
from .cross_scan import TritonKernel
from .unsupported import DEFAULT_HINT, UnsupportedFunction, create_unsupported_layer

_NORMS = {"RMSNorm": norms.RMSNorm, "layer_norm_fn": norms.layer_norm_fn, "rms_norm_fn": norms.rms_norm_fn}
_CONV = {
    "causal_conv1d_fn": kernels.causal_conv1d_fn,
    "causal_conv1d_ref": kernels.causal_conv1d_ref,
    **dict.fromkeys(("causal_conv1d_update", "causal_conv1d_update_ref"), updates.causal_conv1d_update),
}
_SCANS = {"selective_scan_fn": kernels.selective_scan_fn, "mamba_inner_fn": kernels.mamba_inner_fn}

# Imported on first use: Mamba-2's source needs torch.distributed and huggingface_hub, which Mamba-1 does not.
LAZY_LAYER_MODULES = {"Mamba2": "mamba_ssm.modules.mamba2", "Mamba3": "mamba_ssm.modules.mamba3"}

SHIMS: dict[str, dict[str, Any]] = {
    "mamba_ssm": {"__version__": "2.2.4", **_SCANS},
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": {
        **_SCANS,
        "selective_scan_ref": kernels.selective_scan_fn,
        "mamba_inner_ref": kernels.mamba_inner_fn,
        "mamba_inner_fn_no_out_proj": kernels.mamba_inner_fn_no_out_proj,
        "bimamba_inner_fn": kernels.bimamba_inner_fn,
        "bimamba_inner_ref": kernels.bimamba_inner_fn,
        "causal_conv1d_fn": kernels.causal_conv1d_fn,
    },
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
    "mamba_ssm.ops.triton.layernorm": _NORMS,
    "mamba_ssm.ops.triton.layernorm_gated": {
        "LayerNorm": norms.GatedLayerNorm,
        "RMSNorm": norms.GatedRMSNorm,
        "layernorm_fn": norms.gated_norm_fn,
        "rmsnorm_fn": norms.gated_rms_norm_fn,
        "_layer_norm_fwd": forward_passes.gated_norm_fwd,
    },
    "mamba_ssm.ops.triton.k_activations": dict.fromkeys(("_swiglu_fwd", "swiglu"), forward_passes.swiglu_fwd),
    "mamba_ssm.ops.triton.selective_state_update": dict.fromkeys(
        ("selective_state_update", "selective_state_update_ref"), updates.selective_state_update
    ),
    "mamba_ssm.ops.triton.ssd_combined": {
        "mamba_chunk_scan_combined": chunk_scan,
        "_mamba_chunk_scan_combined_fwd": forward_passes.chunk_scan_fwd,
        "mamba_chunk_scan": mamba2.mamba_chunk_scan,
        "ssd_chunk_scan_combined_ref": mamba2.mamba_chunk_scan,
        "mamba_split_conv1d_scan_combined": mamba2.mamba_split_conv1d_scan_combined,
    },
    "mamba_ssm.ops.triton.mamba3": {},
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": {"mamba3_siso_combined": mamba3.mamba3_siso_combined},
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.mamba2": {"Mamba2": mamba2.Mamba2},
    "mamba_ssm.modules.mamba3": {"Mamba3": mamba3.Mamba3},
    "mamba_ssm.modules.mamba2_simple": {"Mamba2Simple": mamba2.Mamba2Simple},
    "mamba_ssm.modules.mamba_simple": {
        "Mamba": layers.Mamba,
        "Block": layers.BlockWithoutMlp,
        **_SCANS,
        **_NORMS,
    },
    "mamba_ssm.modules.block": {"Block": layers.Block},
    "mamba_ssm.utils.generation": {"GenerationMixin": type("GenerationMixin", (), {})},
    "causal_conv1d": _CONV,
    "causal_conv1d.causal_conv1d_interface": _CONV,
    "causal_conv1d.cpp_functions": {"causal_conv1d_fwd_function": kernels.causal_conv1d_fwd},
    "causal_conv1d_cuda": {"causal_conv1d_fwd": kernels.causal_conv1d_fwd},
    "selective_scan_cuda": {"fwd": kernels.scan_fwd},
    "selective_scan_cuda_core": {"fwd": kernels.vmamba_scan_fwd},
    "selective_scan_cuda_oflex": {"fwd": kernels.vmamba_scan_fwd},
    "selective_scan_cuda_oflex_rh": {"fwd": spatial_mamba.state_scan_fwd},
    "dwconv2d": {
        "dwconv2d_fp32": lambda x, weight, *pads: spatial_mamba.convolve_depthwise(x, weight, None, *pads),
        "dwconv2dbias_fp32": spatial_mamba.convolve_depthwise,
    },
    "Dwconv": {},
    "Dwconv.dwconv_layer": {"DepthwiseFunction": spatial_mamba.DepthwiseFunction},
    "selective_scan": dict.fromkeys(("selective_scan_fn", "selective_scan_ref"), kernels.vmamba_scan_fn),
}

# Model files import these to count FLOPs under `if __name__ == "__main__"`.
PROFILERS = (
    "calflops",
    "fvcore",
    "ptflops",
    "thop",
    "torchinfo",
    "torchprofile",
    "torchstat",
    "torchsummary",
)


KERNEL_PACKAGES = ("mamba_ssm", "causal_conv1d", "causal_conv1d_cuda", "dwconv2d")
# Other code uses these names too, so their shims apply only if no such module can be imported.
FALLBACK_PACKAGES = (*PROFILERS, "selective_scan", "Dwconv")

_registered_modules: set[str] = set()


def register_shim(module_name: str, /, **members: Any) -> None:
    """Serve plain PyTorch code in place of a GPU kernel's module, during export and in `mamba_standins`.

    Args:
        module_name: The dotted name under which the model imports the kernel. It replaces a real module
            of that name. For a module of mamba-ssm, its other shims remain.
        **members: The module's attributes, each with the signature of the kernel that it replaces.
    """
    SHIMS[module_name] = {**SHIMS.get(module_name, {}), **members}
    _registered_modules.add(module_name)


def is_shimmed_module(name: str) -> bool:
    """Return whether the module `name` is replaced even if it is installed."""
    package = name.partition(".")[0]
    return (
        package in KERNEL_PACKAGES or package.startswith("selective_scan_cuda") or name in _registered_modules
    )


def is_fallback_module(name: str) -> bool:
    """Return whether the module `name` has a shim that applies only if it is not installed."""
    is_registered_parent = any(module.startswith(f"{name}.") for module in _registered_modules)
    return not is_shimmed_module(name) and (
        name.partition(".")[0] in FALLBACK_PACKAGES or is_registered_parent
    )


def is_kernel_module(name: str) -> bool:
    """Return whether the module's functions need a GPU, unlike the layers that mamba-ssm builds from them."""
    return is_shimmed_module(name) and (name.startswith("mamba_ssm.ops") or not name.startswith("mamba_ssm"))


class ShimModule(ModuleType):
    """A module in which every attribute exists: as its shim, or as a placeholder that raises when called."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self).update(SHIMS.get(name, {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        full_name, package = f"{self.__name__}.{name}", self.__name__.partition(".")[0]
        if full_name in LAZY_LAYER_MODULES.values():
            return import_module(full_name)
        if self.__name__ == "mamba_ssm" and name in LAZY_LAYER_MODULES:
            return getattr(import_module(LAZY_LAYER_MODULES[name]), name)
        if package == "mamba_ssm" and name[0].isupper() and not name.endswith("Fn"):
            return vars(self).setdefault(name, create_unsupported_layer(full_name))
        return UnsupportedFunction(
            full_name, f"Run: pip install {package}" if package in PROFILERS else DEFAULT_HINT
        )


def _compile_kernel(fn: Any = None, **options: Any) -> Any:
    return TritonKernel if fn is None else TritonKernel(fn)


def _skip_tuning(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda kernel: kernel


TRITON = ShimModule("triton")
vars(TRITON).update(
    __version__="3.0.0",
    jit=_compile_kernel,
    autotune=_skip_tuning,
    heuristics=_skip_tuning,
    Config=lambda kwargs, num_warps=4, *_, **rest: SimpleNamespace(
        kwargs=kwargs, num_warps=num_warps, **rest
    ),
    cdiv=lambda a, b: -(-a // b),
    next_power_of_2=lambda n: 1 << (n - 1).bit_length(),
    language=ShimModule("triton.language"),
)
vars(TRITON.language)["constexpr"] = lambda value: value
