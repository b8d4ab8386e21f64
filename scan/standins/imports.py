"""Import hooks that serve the shims."""

import builtins
import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import patch

from .packages import (
    FALLBACK_PACKAGES,
    LAZY_LAYER_MODULES,
    SHIMS,
    TRITON,
    ShimModule,
    is_fallback_module,
    is_kernel_module,
    is_shimmed_module,
)
from .unsupported import is_model_code

# Text generation needs particular versions of transformers.
SKIPPED_SOURCES = ("utils.generation", "utils.hf")
MOVED_MODULES = {
    "timm.models.layers.": "timm.layers.",
    "torchvision.transforms.functional_tensor": "torchvision.transforms._functional_tensor",
}


class _ShimImporter(MetaPathFinder, Loader):
    """If mamba_ssm's source can be imported, its layers run from that source, on the kernel shims.

    Many papers ship a fork whose `Mamba` differs from upstream's under the same name.
    """

    def __init__(self) -> None:
        self.served_names: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        is_fallback = is_fallback_module(name) or name.startswith(tuple(MOVED_MODULES))
        if not is_fallback and not is_shimmed_module(name):
            return None
        other_specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        real_spec = next(filter(None, other_specs), None)
        parent = name.rpartition(".")[0]
        in_real_package = (
            parent and parent not in self.served_names and not name.startswith(tuple(MOVED_MODULES))
        )
        # A repository's directory of CUDA sources often has the extension's name, and is a namespace package.
        is_installed = real_spec and (real_spec.origin or name.partition(".")[0] not in FALLBACK_PACKAGES)
        if is_fallback and (is_installed or in_real_package):
            return None
        spec = ModuleSpec(name, self, is_package=True)
        if real_spec and name.startswith("mamba_ssm") and not is_kernel_module(name):
            spec.submodule_search_locations = list(real_spec.submodule_search_locations or [])
            if real_spec.submodule_search_locations is None and not name.partition(".")[2].startswith(
                SKIPPED_SOURCES
            ):
                spec = ModuleSpec(name, self, origin=real_spec.origin, loader_state=real_spec.loader)
                spec.has_location = True
        self.served_names.add(name)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return ShimModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if module.__spec__ and (source := module.__spec__.loader_state):
            source.exec_module(module)
        for old, new in MOVED_MODULES.items():
            if name.startswith(old):
                moved = vars(import_module(name.replace(old, new)))
                vars(module).update({key: value for key, value in moved.items() if not key.startswith("__")})
        for child in SHIMS:
            if child.rpartition(".")[0] == name and not child.startswith(tuple(LAZY_LAYER_MODULES.values())):
                import_module(child)
        if name == "mamba_ssm":
            vars(module)["Mamba"] = module.modules.mamba_simple.Mamba


def are_shims_active() -> bool:
    """Return whether a `mamba_standins` block is open."""
    return any(isinstance(finder, _ShimImporter) for finder in sys.meta_path)


@contextmanager
def install_import_hooks() -> Iterator[None]:
    """Inside, `import` returns shims. On exit, `sys.modules` and `sys.path` are restored."""
    real_import = builtins.__import__

    # Triton stays out of sys.modules, where torch would find it and cache that.
    def import_with_triton(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package, *rest = name.split(".")
        if package == "triton" and not level and globals and is_model_code(globals):
            return functools.reduce(getattr, rest if fromlist else (), TRITON)
        return real_import(name, globals, locals, fromlist, level)

    importer, search_path = _ShimImporter(), list(sys.path)
    hidden_modules = {name: sys.modules.pop(name) for name in list(sys.modules) if is_shimmed_module(name)}
    sys.meta_path.insert(0, importer)
    try:
        with patch.object(builtins, "__import__", import_with_triton):
            yield
    finally:
        sys.meta_path.remove(importer)
        sys.path[:] = search_path
        for name in importer.served_names:
            module = sys.modules.pop(name, None)
            parent, _, child = name.rpartition(".")
            if module and parent in sys.modules and parent not in importer.served_names:
                vars(sys.modules[parent]).pop(child, None)
        sys.modules.update(hidden_modules)
