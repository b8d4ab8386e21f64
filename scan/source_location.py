"""Find the line of the user's code in a stack, for error messages."""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INTERNAL_PREFIXES = (
    "<",
    f"{Path(torch.__file__).parent}{os.sep}",
    *(f"{_PACKAGE_DIRECTORY / name}{os.sep}" for name in ("cli", "export", "scan")),
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WRAPPER_PACKAGES = ("tumamba.export.", "torch.export.", "torch._")


def is_installed_file(file: str) -> bool:
    """Return whether `file` belongs to a package in site-packages or dist-packages."""
    return re.search(r"[\\/](site|dist)-packages[\\/]", file) is not None


def is_internal_file(file: str) -> bool:
    """Return whether `file` is part of Python, PyTorch or the exporter, and so never of a model."""
    is_standard_library = file.startswith(_STANDARD_LIBRARY) and not is_installed_file(file)
    return is_standard_library or file.startswith(_INTERNAL_PREFIXES)


def find_user_line(frames: Iterable[tuple[str, int | str | None]]) -> str | None:
    """Select the line that a user can edit to fix an error.

    Args:
        frames: The file and line number of each stack frame, outermost first.

    Returns:
        "file:line" of the innermost frame outside the installed packages or, for a model that is entirely
        installed, of the innermost frame of its package. None if every frame is internal.
    """
    candidates = [(file, line) for file, line in frames if not is_internal_file(file)]
    candidates = [(file, line) for file, line in candidates if not is_installed_file(file)] or candidates
    return "{}:{}".format(*candidates[-1]) if candidates else None


def describe_call_site(error: BaseException | None = None) -> str:
    """Name the innermost module and the user's line, where `error` was raised or in the current stack.

    Args:
        error: An exception whose traceback is searched. The default is the caller's stack.

    Returns:
        Text such as " in Block (layers.0 at net.py:41)". Parts that are unknown are omitted.
    """
    stack = [*traceback.walk_tb(error.__traceback__)] if error else [*traceback.walk_stack(None)][::-1]
    owners: list[Any] = [frame.f_locals.get("self") for frame, _ in stack]
    # A module has no `_modules` until its constructor has called that of nn.Module.
    depths = [
        i for i, owner in enumerate(owners) if isinstance(owner, nn.Module) and "_modules" in vars(owner)
    ]
    # The wrappers that export adds are not part of the user's module tree.
    modules = [owners[i] for i in depths if not type(owners[i]).__module__.startswith(_WRAPPER_PACKAGES)]
    class_name = path = ""
    if modules:
        paths = (path for root in modules for path, module in root.named_modules() if module is modules[-1])
        class_name, path = type(modules[-1]).__name__, next(paths)
    frames = [(frame.f_code.co_filename, line) for frame, line in stack]
    # Frames outside the outermost module are the script that started the export.
    line = find_user_line(frames[depths[0] :] if depths and not error else frames) or find_user_line(frames)
    details = " at ".join(filter(None, (path, line)))
    return (f" in {class_name}" if class_name else "") + (f" ({details})" if details else "")
