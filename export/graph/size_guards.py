"""Record the conditions on symbolic sizes that tracing assumes, each with the user's line that caused it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import sympy
from torch import nn

from ...scan.source_location import describe_call_site, is_internal_file
from ...scan.torch_private import observe_size_guards

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class SizeGuard:
    condition: Any
    """A SymPy expression."""
    symbols: dict[Any, int]
    """The index in a `Sizes` tuple of each input size's symbol."""
    location: str
    """The module and the user's line, as `describe_call_site` gives them."""
    is_explicit: bool
    """Whether the model's Python code tests or converts the size itself, and not an op that it calls."""

    @property
    def is_equality(self) -> bool:
        return isinstance(self.condition, sympy.Eq)

    def is_satisfied(self, sizes: Sizes) -> bool:
        """Return whether the condition holds at `sizes`, the sizes of the dynamic axes."""
        try:
            values = {symbol: sympy.Integer(sizes[index]) for symbol, index in self.symbols.items()}
            return self.condition.xreplace(values) is not sympy.false
        except (ZeroDivisionError, AssertionError):  # An intermediate size would be zero or negative.
            return False


@contextmanager
def record_size_guards(
    module: nn.Module, axes: Sequence[int], input_axes: Sequence[Sequence[int]]
) -> Iterator[list[SizeGuard]]:
    """Yield a list that receives each guard while `module` is traced.

    Args:
        module: The module that the block traces.
        axes: The dynamic axes, in the order of a `Sizes` tuple.
        input_axes: The dynamic axes of each input.
    """
    guards: list[SizeGuard] = []
    symbols: dict[Any, int] = {}

    def record_symbols(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        for x, own_axes in zip(inputs, input_axes, strict=True):
            symbols.update({x.shape[axis].node.expr: axes.index(axis) for axis in own_axes})

    def record_guard(condition: Any, caller: FrameType) -> None:
        is_explicit = not is_internal_file(caller.f_code.co_filename)
        guards.append(SizeGuard(condition, symbols, describe_call_site(), is_explicit))

    with module.register_forward_pre_hook(record_symbols), observe_size_guards(record_guard):
        yield guards
