"""The directories from which a model's source files may import."""

import inspect
import stat
from pathlib import Path

from torch import nn

from ...scan.source_location import is_installed_file
from ...scan.standins.unsupported import is_model_code

REPOSITORY_MARKERS = (".git", "LICENSE", "LICENSE.md", "LICENSE.txt")


def is_repository_root(directory: Path) -> bool:
    """Return whether `directory` is the top of a repository. A package's own license does not count."""
    markers = REPOSITORY_MARKERS[:1] if (directory / "__init__.py").exists() else REPOSITORY_MARKERS
    return any((directory / marker).exists() for marker in markers)


def list_parent_directories(file: Path) -> list[Path]:
    """List the parents of `file`, nearest first, up to its repository's root but below home or /tmp."""
    directories = [file.parent]
    for directory in file.parents[1:]:
        is_shared = Path.home().is_relative_to(directory) or directory.stat().st_mode & stat.S_ISVTX
        if is_shared or is_repository_root(directories[-1]):
            break
        directories.append(directory)
    return directories


def list_model_directories(model: nn.Module) -> list[Path]:
    """List the parent directories of each of the user's files that defines a layer of `model`."""
    functions = (inspect.unwrap(cls.forward) for cls in dict.fromkeys(map(type, model.modules())))
    files = (
        f.__code__.co_filename for f in functions if inspect.isfunction(f) and is_model_code(f.__globals__)
    )
    paths = (Path(file).resolve() for file in dict.fromkeys(files) if not is_installed_file(file))
    return list(
        dict.fromkeys(parent for path in paths if path.is_file() for parent in list_parent_directories(path))
    )
