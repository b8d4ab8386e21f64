"""Everything that runs on a device. Nothing here imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .kernels.library import get_kernel_library_path
    from .runner import load_runner
    from .tasks.predictor import Predictor, Segmenter

__all__ = ["Predictor", "Segmenter", "get_kernel_library_path", "load_runner"]

_MODULES = {
    "Predictor": ".tasks.predictor",
    "Segmenter": ".tasks.predictor",
    "get_kernel_library_path": ".kernels.library",
    "load_runner": ".runner",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `tumamba --help` and training load no inference runtime.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
