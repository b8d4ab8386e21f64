"""Trace through Tensor subclasses, which torch.export cannot construct from its fake tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from ...scan.standins.unsupported import is_model_code


@contextmanager
def bypass_tensor_subclasses() -> Iterator[None]:
    """Inside, wrapping a tensor in one of the model's subclasses returns the plain tensor.

    Methods that a subclass adds remain callable. Methods that it overrides are not traced, so verification
    against the eager model fails if they change the result.
    """
    subclasses = [cls for cls in _list_subclasses(Tensor) if is_model_code({"__name__": cls.__module__})]
    as_subclass = Tensor.as_subclass

    def cast_tensor(tensor: Tensor, cls: Any) -> Tensor:
        return tensor if cls in subclasses else as_subclass(tensor, cls)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Tensor, "as_subclass", cast_tensor))
        for cls in subclasses:
            # A subclass with __torch_dispatch__ changes what ops compute, and torch.export traces that.
            if "__torch_dispatch__" in vars(cls):
                continue
            stack.enter_context(patch.object(cls, "__new__", staticmethod(_get_plain_tensor)))
            for name, member in vars(cls).items():
                if not name.startswith("__") and not hasattr(Tensor, name):
                    stack.enter_context(patch.object(Tensor, name, member, create=True))
        yield


def _get_plain_tensor(cls: type, data: Any, *args: Any, **kwargs: Any) -> Tensor:
    return data if isinstance(data, Tensor) else Tensor(data, *args)


def _list_subclasses(cls: type) -> list[type]:
    return [descendant for child in cls.__subclasses__() for descendant in (child, *_list_subclasses(child))]
