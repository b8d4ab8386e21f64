"""The targets that can write artifacts with dynamic axes."""

from importlib import import_module
from importlib.util import find_spec

from .base import Writer


def get_dynamic_writer_class(target: str) -> type[Writer] | None:
    """Return `WRITER` from `export/targets/<target>/dynamic_writer.py`, or None if it has no such file."""
    name = f"{__package__}.{target}.dynamic_writer"
    return import_module(name).WRITER if find_spec(name) else None
