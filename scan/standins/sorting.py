"""Order ties by index, as ONNX does. PyTorch leaves their order open, and its CPU sort permutes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None, **options: Any) -> Any:
    return torch.sort(input, stable=True, dim=options.pop("axis", dim), descending=descending, **options)


def _argsort(*args: Any, **kwargs: Any) -> Tensor:
    return _sort(*args, **kwargs).indices


def _find_top_k(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **options: Any
) -> Any:
    dim = options.pop("axis", dim)
    if torch.compiler.is_exporting() or options or not input.dim():
        return torch.topk(input, k, dim, largest, True, **options)
    values, indices = (x.narrow(dim, 0, k).contiguous() for x in _sort(input, dim, largest))
    return torch.return_types.topk((values, indices))


STABLE_SORTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.sort, Tensor.sort), _sort),
    **dict.fromkeys((torch.argsort, Tensor.argsort), _argsort),
    **dict.fromkeys((torch.topk, Tensor.topk), _find_top_k),
}
