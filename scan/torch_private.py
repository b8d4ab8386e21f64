"""The private PyTorch APIs that this package uses. Check each of them when upgrading torch."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType, SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
from torch._guards import ShapeGuard
from torch._ops import OpOverload
from torch.fx import proxy
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "bind_arguments",
    "get_traced_size",
    "is_mutable_op",
    "list_scalar_parameters",
    "observe_size_guards",
    "pytree",
    "record_stack_frames",
    "skip_dialect_verification",
]


def bind_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call to `op` by name, in schema order, with defaults filled in."""
    return {
        parameter.name: args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for i, parameter in enumerate(op._schema.arguments)
    }


def list_scalar_parameters(op: OpOverload) -> dict[int, str]:
    """Return the name of each parameter of `op` whose type is Scalar, by its position."""
    types = ("number", "Optional[number]")
    return {i: x.name for i, x in enumerate(op._schema.arguments) if str(x.type) in types}


def is_mutable_op(op: OpOverload) -> bool:
    """Return whether `op` writes to one of its arguments."""
    return op._schema.is_mutable


def skip_dialect_verification(program: torch.export.ExportedProgram) -> None:
    """Mark an already functional `program` as being in the ATen dialect, without tracing it again."""
    from torch._export.verifier import Verifier

    program._verifiers = [Verifier]


def get_traced_size(size: int | torch.SymInt) -> int:
    """Return the value that a possibly symbolic size had during tracing, without specializing it."""
    return size if isinstance(size, int) else cast(int, size.node.hint)


@contextmanager
def record_stack_frames(is_recorded_file: Callable[[str], bool]) -> Iterator[None]:
    """Make tracing record in each node's stack trace every frame whose file passes `is_recorded_file`.

    By default it records only functions named `forward`, which omits the helpers that they call.
    """
    is_recorded_file = functools.cache(is_recorded_file)

    def summarize_stack() -> traceback.StackSummary:
        # PyTorch's own summary reads the source line of each of about a hundred frames, for every node.
        frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1))][::-1]
        frames = itertools.dropwhile(lambda frame: frame[0].co_name != "forward", frames)
        return traceback.StackSummary.from_list(
            [(x.co_filename, line, x.co_name, "") for x, line in frames if is_recorded_file(x.co_filename)]
        )

    extractor = SimpleNamespace(extract=lambda: SimpleNamespace(summary=summarize_stack))
    with (
        patch.object(proxy, "CapturedTraceback", extractor),
        patch.object(proxy.TracerBase, "_filter_traceback_frames", lambda _, frames: frames),
        _use_lazy_graph_module(True),  # The intermediate graphs never run, so they need no Python code.
    ):
        yield


def observe_size_guards(callback: Callable[[Any, FrameType], None]) -> AbstractContextManager[Any]:
    """Call `callback` for each condition on symbolic sizes that tracing assumes.

    It receives the SymPy condition, and the frame that tested or converted the size.
    """
    own_files = torch.__file__, *(f"{name}.py" for name in ("symbolic_shapes", "sym_node", "recording"))

    def create_observed_guard(condition: Any, *args: Any, **kwargs: Any) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        callback(condition, next(x for x in frames if not x.f_code.co_filename.endswith(own_files)))
        return ShapeGuard(condition, *args, **kwargs)

    return patch.object(symbolic_shapes, "ShapeGuard", create_observed_guard)
