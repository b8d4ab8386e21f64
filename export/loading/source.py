"""Build a user's model from FILE.py:FACTORY, importing the file as its own repository would."""

import functools
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ...runtimes.errors import TumambaError, format_parameter
from ...scan.source_location import find_user_line, is_installed_file
from ...scan.standins import UncoveredKernelError
from .search_paths import is_repository_root, list_parent_directories
from .weights import load_weights

RELATIVE_IMPORT = re.compile(rb"^\s*from\s+(\.+)[\w.]*\s+import\b", re.MULTILINE)


def load_module(spec: str, kwargs: dict[str, Any], weights: Path | None) -> nn.Module:
    """Import a source file and build its model. Call this inside `mamba_standins()`.

    Args:
        spec: "FILE.py:FACTORY", where FACTORY names a class, a function or a model instance.
        kwargs: The keyword arguments of the factory.
        weights: A checkpoint to load. Without it, the factory initializes the weights from a fixed seed.

    Returns:
        The model, in eval mode.

    Raises:
        TumambaError: If the file cannot be imported, the factory fails or the weights do not match.
    """
    name, _, factory_name = spec.rpartition(":")
    if not name.endswith(".py") or not factory_name:
        raise TumambaError(
            f"{spec} is not FILE.py:FACTORY. Name the class or function that builds the model."
        )
    file = Path(name).expanduser().resolve()
    if not file.is_file():
        raise TumambaError(f"{name} does not exist. Pass the path of the file that defines {factory_name}.")
    with _emulate_script_environment(file), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with _translate_source_errors(f"Importing {name}"):
            source = _import_file(file)
        factory = _find_factory(source, factory_name, name)
        if isinstance(factory, nn.Module) and kwargs:
            raise TumambaError(
                f"{factory_name} is a model instance, so it takes no {format_parameter('kwargs')}."
            )
        with _translate_source_errors(
            f"Calling {factory_name}", f"Check its arguments in {format_parameter('kwargs')}."
        ):
            module = factory if isinstance(factory, nn.Module) else factory(**kwargs)
    if isinstance(module, nn.DataParallel):
        module = module.module
    if not isinstance(module, nn.Module):
        raise TumambaError(f"{factory_name} returned a {type(module).__name__}; expected a torch.nn.Module.")
    if weights is not None:
        load_weights(module, weights)
    module.eval()  # Some models override train() and return nothing.
    return module


def _find_factory(source: ModuleType, name: str, file: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), source)
    except AttributeError:
        defined_names = [
            k for k, v in vars(source).items() if getattr(v, "__module__", "") == source.__name__
        ]
        choices = ", ".join(defined_names[::-1][:12]) or "no class or function"
        raise TumambaError(f"{file} has no {name}. It defines {choices}.") from None


@contextmanager
def _translate_source_errors(action: str, hint: str = "") -> Iterator[None]:
    """Turn an exception in the user's code into a one-line error that names its source line."""
    try:
        yield
    except UncoveredKernelError as error:
        raise TumambaError(str(error)) from error
    except (Exception, SystemExit) as error:
        line = find_user_line((x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__))
        location = f" at {line}" if line else ""
        if isinstance(error, ModuleNotFoundError):
            hint = "Install it, or put its directory on PYTHONPATH. For a GPU kernel, register a shim."
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise TumambaError(f"{action} failed{location} with {cause}. {hint}".strip()) from error


def _list_package_directories(file: Path) -> list[Path]:
    """Return the directories that make up the file's dotted name, outermost first."""
    sources = (sibling.read_bytes() for sibling in file.parent.glob("*.py") if sibling.is_file())
    depth = max((len(dots) for source in sources for dots in RELATIVE_IMPORT.findall(source)), default=0)
    while depth < len(file.parents) - 1 and (file.parents[depth] / "__init__.py").exists():
        depth += 1
    return list(file.parents[:depth])[::-1]


@contextmanager
def _emulate_script_environment(file: Path) -> Iterator[None]:
    """Provide the search path, argv and fresh modules that the repository's training script would have."""
    directories = list_parent_directories(file)
    root = [*_list_package_directories(file), file][0].parent
    preferred = [directory for directory in dict.fromkeys([Path.cwd(), root]) if directory in directories]
    searched = directories if is_repository_root(directories[-1]) else preferred
    forks = [
        layer.parents[2]
        for directory in searched
        for pattern in ("", "*/")
        for layer in sorted(directory.glob(f"{pattern}mamba_ssm/modules/mamba_simple.py"))
    ][:1]
    for fork in forks:
        warnings.warn(f"Using mamba_ssm's layers from the repository's own copy in {fork}", stacklevel=1)
    _unload_modules(
        ["mamba_ssm", *(entry.stem for directory in directories for entry in directory.iterdir())]
    )
    # The path is restored, so that its profile.py or onnx/ cannot shadow a library that export imports.
    path = [*map(str, forks + preferred), *sys.path, *map(str, directories)]
    # Its prints must not mix with --json, and it may parse arguments as it is imported.
    with redirect_stdout(sys.stderr), patch.multiple(sys, path=path, argv=[str(file)]):
        yield


def _is_library(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.stdlib_module_names or name in ("__main__", "tumamba") or is_installed_file(file)


def _unload_modules(names: list[str]) -> None:
    """Unload modules such as `models` and `utils` that another repository left under the same names."""
    stale_packages = {name for name in names if name in sys.modules and not _is_library(name)}
    for name in [name for name in sys.modules if name.partition(".")[0] in stale_packages]:
        del sys.modules[name]
    invalidate_caches()


def _import_file(file: Path) -> ModuleType:
    packages = _list_package_directories(file)
    try:
        return _import_in_packages(packages, file, run_inits=True)
    except ImportError as error:
        if not any((package / "__init__.py").exists() for package in packages):
            raise
        # A package's __init__ often imports training dependencies that the model does not need.
        try:
            return _import_in_packages(packages, file, run_inits=False)
        except Exception:
            raise error from None


def _import_in_packages(packages: list[Path], file: Path, run_inits: bool) -> ModuleType:
    paths = packages if packages and file.name == "__init__.py" else [*packages, file]
    parts = [(path.stem if path is file else path.name).replace(".", "_") for path in paths]
    if _is_library(parts[0]):
        parts[0] += "_"
    _unload_modules(parts[:1])
    for depth, path in enumerate(paths, 1):
        name = ".".join(parts[:depth])
        if name in sys.modules:
            continue
        source_file = path if path is file else path / "__init__.py"
        is_executed = source_file == file or (run_inits and source_file.exists())
        spec = (is_executed and spec_from_file_location(name, source_file)) or ModuleSpec(
            name, None, is_package=True
        )
        if path is not file:
            spec.submodule_search_locations = [str(path)]
        module = sys.modules[name] = module_from_spec(spec)
        if is_executed and spec.loader:
            spec.loader.exec_module(module)
        if depth > 1:
            vars(sys.modules[name.rpartition(".")[0]]).setdefault(parts[depth - 1], module)
    return import_module(".".join(parts))
