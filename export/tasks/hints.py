"""What a task asks of the writers, so that no writer branches on a task."""

from dataclasses import dataclass, field

from ...runtimes.bundle.manifest import ModelInfo


@dataclass(frozen=True)
class TargetHints:
    """Optional features of an artifact. A writer ignores those that its format lacks."""

    image_input: bool = False
    """The only input is an RGB image with integer values in 0..255."""
    input_description: str | None = None
    output_description: str | None = None
    mask_threshold: float | None = None
    """If set, previews use an additional int32 output, `first output > mask_threshold`."""
    mask_labels: list[str] = field(default_factory=list)
    """The class names of that output."""
    fp16_gpu: bool = False
    """Apps may run the fp32 artifact on a GPU in fp16, so that path must be verified too."""


def get_target_hints(info: ModelInfo) -> TargetHints:
    """Look up the hints for a model's task.

    Args:
        info: The model's interface.

    Returns:
        The hints, which are all defaults for a model of plain tensors.
    """
    if info.tongue is None:
        return TargetHints()
    return TargetHints(
        image_input=True,
        input_description=f"An upright photo, fitted by {info.tongue.fit}",
        output_description=f"Tongue where above {info.tongue.threshold:g}",
        mask_threshold=info.tongue.threshold,
        mask_labels=["background", "tongue"],
        fp16_gpu=True,
    )
