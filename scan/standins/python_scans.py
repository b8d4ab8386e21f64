"""Replace scans that are written in plain PyTorch by the scan ops, while a model is traced.

Eager runs keep the original code, so verification compares the replacement with it.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..cases import generate_scan_inputs
from ..chunk_op import chunk_scan
from ..op import selective_scan
from ..shape import ScanShape


def _create_keyword_filter(function: Any) -> Any:
    """Wrap `function` to ignore the unknown keyword arguments that transformers passes along."""
    parameters = inspect.signature(function).parameters
    return lambda *args, **kwargs: function(*args, **{k: v for k, v in kwargs.items() if k in parameters})


def _scan_channels_last(
    layer: nn.Module, x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    y = selective_scan(x.mT, delta.mT, A, B.mT, C.mT, D)
    assert isinstance(y, Tensor)
    return y.mT.contiguous()


# The fallback functions in transformers' modeling files, which have the signatures of mamba-ssm's kernels.
TRANSFORMERS_FUNCTIONS = {
    "mamba_selective_scan": _create_keyword_filter(selective_scan),
    "mamba2_chunk_scan": _create_keyword_filter(chunk_scan),
}
# The scan methods of mambapy and mamba-minimal, whose files are often copied into a repository and edited.
SCAN_METHOD_NAMES = ("selective_scan", "selective_scan_seq")
PROBE_LENGTH = 5
PROBE_TOLERANCE = 1e-5


@contextmanager
def replace_python_scans(model: nn.Module) -> Iterator[None]:
    """Inside, the scans of transformers, mambapy and copies of their layers in `model` call the scan ops."""
    with ExitStack() as stack:
        for cls, layer in {type(layer): layer for layer in model.modules()}.items():
            for base in cls.__mro__:
                source_module = sys.modules.get(base.__module__)
                if source_module and base.__module__.startswith("transformers"):
                    for name in TRANSFORMERS_FUNCTIONS.keys() & vars(source_module).keys():
                        stack.enter_context(patch.object(source_module, name, TRANSFORMERS_FUNCTIONS[name]))
            for name in SCAN_METHOD_NAMES:
                if inspect.isfunction(inspect.getattr_static(cls, name, None)) and _is_standard_scan(
                    layer, name
                ):
                    stack.enter_context(patch.object(cls, name, _scan_channels_last))
        yield


def _is_standard_scan(layer: nn.Module, method_name: str) -> bool:
    """Return whether the method computes what `_scan_channels_last` does, on a short random sequence."""
    rates = getattr(layer, "A_log", None)
    if not isinstance(rates, Tensor) or rates.dim() != 2:
        return False
    channels, state_size = rates.shape
    u, delta, A, B, C = generate_scan_inputs(ScanShape(1, 1, channels, PROBE_LENGTH, state_size), (0.01, 2.0))
    arguments = (
        u.mT.contiguous(),
        delta.mT.contiguous(),
        A,
        B[:, 0].mT,
        C[:, 0].mT,
        torch.linspace(-1, 1, channels),
    )
    expected = _scan_channels_last(layer, *arguments)
    try:
        actual = getattr(layer, method_name)(*arguments)
        return actual.shape == expected.shape and bool(
            (actual - expected).norm() < PROBE_TOLERANCE * expected.norm()
        )
    except Exception:  # The method takes other arguments, so it is traced as it is.
        return False
