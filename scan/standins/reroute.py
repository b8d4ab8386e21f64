"""Rebind the kernels that a model imported before the shims were installed."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ..source_location import is_installed_file
from .cross_scan import TritonKernel
from .packages import ShimModule, is_kernel_module, is_shimmed_module
from .unsupported import get_package_name, is_model_code


@contextmanager
def reroute_module(module: nn.Module) -> Iterator[None]:
    """Inside, every reference to a real kernel that the code of `module` can reach is its shim."""
    with ExitStack() as stack:
        for namespace in _find_namespaces(module):
            for name, value in list(namespace.items()):
                if (shim := _get_shim(value)) is not value:
                    stack.callback(namespace.__setitem__, name, value)
                    namespace[name] = shim
        yield


def _get_shim(value: Any) -> Any:
    """Return the shim for `value`, or `value` itself. Classes are kept, so that `isinstance` still works."""
    value_type = type(value)
    if value_type is ModuleType and is_kernel_module(value.__name__):
        return ShimModule(value.__name__)
    if value_type in (FunctionType, BuiltinFunctionType) and is_kernel_module(value.__module__ or ""):
        return getattr(ShimModule(value.__module__), value.__name__)
    if value_type is functools.partial and (shim := _get_shim(value.func)) is not value.func:
        return functools.partial(shim, *value.args, **value.keywords)
    if value_type.__module__.startswith("triton.runtime") and hasattr(value, "fn"):
        while not inspect.isfunction(value):
            value = value.fn
        return TritonKernel(value)
    return value


def _find_namespaces(module: nn.Module) -> list[dict[str, Any]]:
    """Return the attributes of every layer, and the globals of all model code that is reachable from them."""
    layers = list(module.modules())
    model_packages = {cls.__module__.partition(".")[0] for layer in layers for cls in type(layer).__mro__}

    def is_followed(namespace: dict[str, Any]) -> bool:
        package = get_package_name(namespace)
        installed = is_installed_file(str(namespace.get("__file__")))
        return is_model_code(namespace) and (
            not installed or package in model_packages or is_shimmed_module(package)
        )

    namespaces = [vars(layer) for layer in layers]
    pending: list[Any] = [*map(type, layers), *(value for names in namespaces for value in names.values())]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        namespace = vars(value) if type(value) is ModuleType else None
        namespace = value.__globals__ if type(value) is FunctionType else namespace
        if (
            namespace is not None
            and not any(namespace is known for known in namespaces)
            and is_followed(namespace)
        ):
            namespaces.append(namespace)
            pending += namespace.values()
        pending += _list_referents(value)
    return namespaces


def _list_referents(value: Any) -> list[Any]:
    value_type = type(value)
    if issubclass(value_type, type) and is_model_code({"__name__": value.__module__}):
        return [*value.__bases__, *vars(value).values()]
    if value_type in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if value_type is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if value_type is not FunctionType:
        return []
    referents = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():  # A decorator keeps the function that it wraps in one.
        with suppress(ValueError):
            referents.append(cell.cell_contents)
    return referents
