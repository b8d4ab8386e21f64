"""Validate the arguments of `export_model`, and describe the model's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtimes.bundle.manifest import PRECISIONS, TensorSpec
from ..runtimes.errors import TumambaError, format_parameter
from ..runtimes.runner import TARGETS
from .targets.base import Writer, get_writer_class
from .targets.dynamic import get_dynamic_writer_class


def list_installed_targets() -> list[str]:
    """Return the names of the targets whose extra is installed."""
    return [name for name in TARGETS if get_writer_class(name).is_installed()]


def select_writer_classes(
    targets: Sequence[str] | None, lowering: str | None, is_dynamic: bool
) -> dict[str, type[Writer]]:
    """Look up the writer of each target.

    Args:
        targets: Target names, or None for every installed target that fits the other arguments.
        lowering: A lowering that each writer must have.
        is_dynamic: Whether the inputs have dynamic axes.

    Returns:
        The writer classes by target name.
    """
    get_class = get_dynamic_writer_class if is_dynamic else get_writer_class
    targets = [*filter(get_class, list_installed_targets())] if targets is None else targets
    _validate_choices("target", targets, list(TARGETS))
    writer_classes = {}
    for name in targets:
        writer_class = get_class(name)
        if writer_class is None:
            supported = ", ".join(filter(get_class, TARGETS))
            raise TumambaError(
                f"{name} needs static shapes. Remove {format_parameter('dynamic_axes')}, or export to "
                f"{supported}."
            )
        if lowering and lowering not in writer_class.lowerings:
            choices = ", ".join(writer_class.lowerings)
            raise TumambaError(f"{name} has no lowering {lowering!r}. Choose from {choices}.")
        writer_classes[name] = writer_class
    return writer_classes


def validate_precisions(precisions: Sequence[str], has_data: bool) -> None:
    """Raise TumambaError for an unknown precision, or for int8 unless `has_data`."""
    _validate_choices("precision", precisions, PRECISIONS)
    if "int8" in precisions and not has_data:
        raise TumambaError(
            f"int8 is calibrated on real inputs. Pass 20 or more photos as {format_parameter('data')}."
        )


def _validate_choices(kind: str, names: Sequence[str], choices: Sequence[str]) -> None:
    if not names or set(names) - set(choices):
        raise TumambaError(f"Unknown {kind} in {','.join(names)!r}. Choose from {', '.join(choices)}.")


def convert_example_inputs(
    example_inputs: Tensor | Sequence[Tensor],
) -> tuple[list[Tensor], list[TensorSpec]]:
    """Copy the example inputs to the CPU, as float32 or int64.

    Args:
        example_inputs: The argument of `export_model`.

    Returns:
        The tensors, and their specifications.
    """
    inputs = [example_inputs] if isinstance(example_inputs, Tensor) else list(example_inputs)
    if not inputs or not all(
        isinstance(x, Tensor) and (x.is_floating_point() or x.dtype == torch.int64) and x.numel()
        for x in inputs
    ):
        raise TumambaError(
            "`example_inputs` must be non-empty floating-point or int64 tensors. Pass constants as "
            "`forward_kwargs`."
        )
    inputs = [(x.float() if x.is_floating_point() else x).detach().cpu().contiguous().clone() for x in inputs]
    names = ["input"] if len(inputs) == 1 else [f"input_{index}" for index in range(len(inputs))]
    return inputs, [describe_tensor(name, x) for name, x in zip(names, inputs, strict=True)]


def describe_tensor(name: str, tensor: Tensor) -> TensorSpec:
    """Return the specification of `tensor` as an artifact's input or output called `name`."""
    dtype = "float32" if tensor.is_floating_point() else "int64"
    return TensorSpec(name=name, shape=tuple(tensor.shape), dtype=dtype)
