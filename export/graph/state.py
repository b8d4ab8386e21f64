"""Reject a model whose output depends on earlier calls, and name the state that it writes."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...runtimes.errors import TumambaError
from ...scan.standins.unsupported import is_model_code
from .capture import Exportable, translate_model_errors

# Parallel reductions may round differently from one call to the next.
REPEAT_TOLERANCE = 1e-6
MAX_LISTED_NAMES = 5
MODULE_REGISTRIES = ("_buffers", "_parameters", "_modules")


def check_stateless(exportable: Exportable, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Check that the model's output depends on its inputs alone. Call this before the model first runs.

    Writes that do not affect the output, such as caches and stored activations, are accepted.

    Args:
        exportable: The wrapped model.
        inputs: Example inputs.

    Returns:
        The named outputs of the model for `inputs`.

    Raises:
        TumambaError: If an earlier call changes the output. The model's state is restored first.
    """
    shapes = ", ".join(str(tuple(x.shape)) for x in inputs)

    def run_model(arguments: Sequence[Tensor]) -> dict[str, Tensor]:
        with (
            translate_model_errors(exportable.model, f"run the model on inputs of {shapes}"),
            torch.random.fork_rng(devices=[]),  # Capture reports PyTorch's random ops, with their lines.
        ):
            return {name: x.clone() for name, x in exportable.named_outputs(*arguments).items()}

    if any(map(is_lazy, (*exportable.parameters(), *exportable.buffers()))):
        run_model(inputs)
    snapshot = _StateSnapshot(exportable.model)
    expected = run_model(inputs)
    if written_names := snapshot.list_changes():
        # A different first input exposes state that only the first call writes.
        snapshot.restore()
        run_model(
            [x * 0.5 + 0.25 if x.is_floating_point() else x.flatten().roll(1).view_as(x) for x in inputs]
        )
    actual = run_model(inputs)
    if actual.keys() == expected.keys() and all(map(_is_repeated, actual.values(), expected.values())):
        return expected
    snapshot.restore()
    if not written_names:
        raise TumambaError(
            "Two calls of the model with the same input give different outputs, so no file can match it. "
            "Remove global state, and random numbers from Python or NumPy, from forward."
        )
    more = ", ..." if len(written_names) > MAX_LISTED_NAMES else ""
    raise TumambaError(
        f"The model's forward writes {', '.join(written_names[:MAX_LISTED_NAMES])}{more}, so its output "
        "depends on earlier calls. Make that state an input of forward, and return its new value."
    )


def _is_repeated(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = (x.double().nan_to_num(0.0, 0.0, 0.0) for x in (actual, expected))
    return bool((actual - expected).norm() <= REPEAT_TOLERANCE * expected.norm())


class _StateSnapshot:
    """A shallow copy of every container, and a copy of every tensor, that a module's attributes reach."""

    def __init__(self, module: nn.Module) -> None:
        self._copies: dict[int, tuple[str, Any, Any]] = {}
        self._record("", module)

    def _record(self, name: str, value: Any) -> None:
        is_user_object = not callable(value) and is_model_code({"__name__": type(value).__module__})
        if isinstance(value, nn.Module) or (is_user_object and not isinstance(value, Tensor | dict | list)):
            value = getattr(value, "__dict__", None)
        if id(value) in self._copies:
            return
        if isinstance(value, Tensor):
            self._copies[id(value)] = name, value, value.detach().clone()
        elif isinstance(value, dict | list | deque | tuple):
            items = _get_items(value)
            self._copies[id(value)] = name, value, items
            for key, item in items.items():
                self._record(_join_name(name, key), item)

    def _find_changes(self) -> Iterator[tuple[list[str], Any, Any]]:
        for name, value, copy in self._copies.values():
            if isinstance(value, Tensor):
                names = [] if _is_equal(value, copy) else [name]
            else:
                items = _get_items(value)
                keys = [key for key in {**copy, **items} if items.get(key, self) is not copy.get(key, self)]
                names = (
                    [_join_name(name, key) for key in keys]
                    if isinstance(value, dict)
                    else [name][: len(keys)]
                )
            if names:
                yield names, value, copy

    def list_changes(self) -> list[str]:
        """Return the dotted name of each attribute that differs from the snapshot."""
        return [name for names, _, _ in self._find_changes() for name in names]

    def restore(self) -> None:
        """Undo every change in place."""
        for _, value, copy in list(self._find_changes()):
            if isinstance(value, Tensor):
                value.data = copy.clone()
            else:
                value.clear()
                value.update(copy) if isinstance(value, dict) else value.extend(copy.values())


def _get_items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _join_name(prefix: str, key: Any) -> str:
    return prefix if key in MODULE_REGISTRIES else f"{prefix}.{key}".lstrip(".")


def _is_equal(tensor: Tensor, copy: Tensor) -> bool:
    tensor, copy = tensor.detach().to_dense(), copy.to_dense()
    return torch.equal(tensor, copy) or (
        tensor.shape == copy.shape and torch.equal(tensor.nan_to_num(), copy.nan_to_num())
    )
