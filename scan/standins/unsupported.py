"""Placeholders for kernels that have no shim. They can be imported, and raise an error when called."""

import sys
from typing import Any, NoReturn

from torch import nn

from ..source_location import describe_call_site

# These packages detect Triton and CUDA themselves, and must see the real environment.
FRAMEWORKS = frozenset(
    {"accelerate", "functorch", "jax", "kernels", "torch", "torchao", "torchvision", "transformers", "triton"}
    | {"tumamba"}
    | sys.stdlib_module_names
)
DEFAULT_HINT = "Write this step in plain PyTorch, or add a shim with tumamba.scan.standins.register_shim"


class UncoveredKernelError(NotImplementedError):
    """The model called a GPU kernel that has no shim. The message is one line."""


def get_package_name(namespace: dict[str, Any]) -> str:
    """Return the top-level package of the module whose globals are `namespace`."""
    return str(namespace.get("__name__")).partition(".")[0]


def is_model_code(namespace: dict[str, Any]) -> bool:
    """Return whether the module whose globals are `namespace` should see the shims."""
    return get_package_name(namespace) not in FRAMEWORKS


def raise_unsupported(kernel_name: str, hint: str = DEFAULT_HINT) -> NoReturn:
    """Raise an `UncoveredKernelError` that names the kernel, the calling module and the user's line."""
    raise UncoveredKernelError(f"{kernel_name}, called{describe_call_site()}, has no shim. {hint}.")


class UnsupportedFunction:
    """A placeholder for a function. Each of its attributes is such a placeholder too."""

    def __init__(self, name: str, hint: str = DEFAULT_HINT) -> None:
        self._name, self._hint = name, hint

    def __getattr__(self, name: str) -> "UnsupportedFunction":
        if name.startswith("_"):
            raise AttributeError(name)
        return UnsupportedFunction(f"{self._name}.{name}", self._hint)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise_unsupported(self._name, self._hint)


def create_unsupported_layer(name: str) -> type[nn.Module]:
    """Return a layer class that can be built and loaded, so that calling it is the only error."""

    class UnsupportedLayer(nn.Module):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__()

        def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
            pass

        def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise_unsupported(name)

    return type(name.rpartition(".")[2], (UnsupportedLayer,), {})
