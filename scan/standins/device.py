"""Run code that requests CUDA or mixed precision on the CPU in float32."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .assertions import get_asserted_value
from .cross_scan import TritonKernel
from .imports import are_shims_active
from .packages import SHIMS, ShimModule, is_kernel_module
from .sorting import STABLE_SORTS
from .unsupported import is_model_code


def _map_to_cpu(device: Any) -> Any:
    is_cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return torch.device("cpu") if is_cuda or type(device) is int else device


class _CudaToCpuMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _map_to_cpu(kwargs["device"])}
        if func is Tensor.to and len(args) > 1:
            args = (args[0], _map_to_cpu(args[1]), *args[2:])
        return (STABLE_SORTS.get(func) or func)(*args, **kwargs)


def _imports_shimmed_kernel(frame: FrameType) -> bool:
    """Return whether the frame's file has a GPU path that the shims can run."""
    functions = {
        id(x) for members in SHIMS.values() for x in members.values() if not isinstance(x, type | str)
    }
    return any(
        id(value) in functions
        or (type(value) is ShimModule and value.__name__ in SHIMS and is_kernel_module(value.__name__))
        or (type(value) is TritonKernel and value.is_cross_scan)
        for value in frame.f_globals.values()
    )


def _is_cuda(tensor: Tensor) -> bool:
    caller = sys._getframe(1)
    if not is_model_code(caller.f_globals):
        return tensor.device.type == "cuda"
    if (asserted_value := get_asserted_value(caller)) is not None:
        return asserted_value
    return _imports_shimmed_kernel(caller) or tensor.device.type == "cuda"


_load = torch.load

# Each entry is (owner, attribute, replacement).
GLOBAL_PATCHES: list[tuple[Any, str, Any]] = [
    (Tensor, "cuda", lambda tensor, *_, **__: tensor),
    (Tensor, "is_cuda", property(_is_cuda)),
    (torch.cuda, "FloatTensor", torch.FloatTensor),
    (torch.cuda, "LongTensor", torch.LongTensor),
    # The artifacts hold the float32 model, and each target chooses its own lower precision.
    (torch.autocast, "__enter__", lambda self: self),
    (torch.autocast, "__exit__", lambda self, *_: False),
]

# These apply only to calls from model code. Frameworks keep the real function.
MODEL_CODE_PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    # A negative index makes `with torch.cuda.device(...)` a no-op.
    (torch.cuda.device, "__init__", lambda self, device: setattr(self, "idx", -1)),
    (torch.cuda, "is_available", lambda: bool(get_asserted_value(sys._getframe(2)))),
    (torch.cuda, "current_device", lambda: 0),
    (torch.cuda, "set_device", lambda device: None),
    (torch.cuda, "synchronize", lambda device=None: None),
    (torch, "compile", lambda model=None, **_: (lambda model: model) if model is None else model),
    (torch, "load", lambda f, map_location=None, **options: _load(f, "cpu", **options)),
]


def _dispatch_by_caller(original: Callable[..., Any], shim: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        # `from torch import load` keeps this function after the block has ended.
        use_shim = are_shims_active() and is_model_code(sys._getframe(1).f_globals)
        return (shim if use_shim else original)(*args, **kwargs)

    return dispatch


@contextmanager
def redirect_cuda_to_cpu() -> Iterator[None]:
    """Apply `GLOBAL_PATCHES` and `MODEL_CODE_PATCHES`, map CUDA devices to the CPU, and sort stably."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(_CudaToCpuMode())
        for owner, name, replacement in GLOBAL_PATCHES:
            stack.enter_context(patch.object(owner, name, replacement))
        for owner, name, shim in MODEL_CODE_PATCHES:
            stack.enter_context(patch.object(owner, name, _dispatch_by_caller(getattr(owner, name), shim)))
        yield
