"""The --model option that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..runtimes.runner import Runner

ModelOption = Annotated[
    Path | None,
    typer.Option(help="A checkpoint, a bundle or one artifact. Default: the bundled tumamba-mobile."),
]


def open_model(model: Path | None, threads: int | None = None) -> "Runner":
    """Load the value of --model.

    Args:
        model: A checkpoint, which needs torch, a bundle or an artifact. None is the bundled model.
        threads: The runtime's thread count for one call.

    Returns:
        A runner.
    """
    if model is not None and model.suffix == ".safetensors":
        from ..models.torch_runner import TorchRunner

        return TorchRunner(model, threads)
    from ..runtimes.runner import load_runner

    return load_runner(model, threads)
