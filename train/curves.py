"""A run's loss and validation curves."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure


def draw_curves(path: Path, history: Sequence[dict[str, float]]) -> None:
    """Plot every loss and mIoU column of `history` against the step, into the image `path`."""
    figure = Figure((9, 3.2))
    figure.subplots_adjust(0.07, 0.15, 0.98, 0.9)
    for axes, suffix, title in zip(figure.subplots(1, 2), ("loss", "miou"), ("Loss", "mIoU, %"), strict=True):
        for key in history[-1]:
            if key.endswith(suffix):
                axes.plot([row["step"] for row in history], [row[key] for row in history], ".-", label=key)
        axes.set(title=title, xlabel="step")
        axes.legend()
    figure.savefig(path)
