"""The files of a training run."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..models import ModelConfig
from ..models.checkpoint import parse_config, read_tensors
from ..runtimes.datasets import Sample
from ..runtimes.errors import TumambaError
from .recipes import Recipe

STATE = "state.safetensors"
BEST = "best.safetensors"
LAST = "last.safetensors"
HISTORY = "history.csv"
SPLIT = "split.json"
CURVES = "curves.png"
OVERLAYS = "overlays.png"
AUGMENTED = "augmented.png"


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def list_files(self) -> list[Path]:
        """List the files of a run that exist."""
        names = (STATE, BEST, LAST, HISTORY, SPLIT, CURVES, OVERLAYS, AUGMENTED)
        return [self / name for name in names if (self / name).exists()]

    def remove_partial_files(self) -> None:
        """Delete the temporary files of atomic writes that were killed. Requires the directory's lock."""
        for path in self.path.glob(f".{'[0-9a-f]' * 32}.partial"):
            path.unlink()

    def read_settings(self) -> tuple[ModelConfig, Recipe] | None:
        """Read the run's config and recipe. Returns None if no run has reached its first step here."""
        if not (self / STATE).exists():
            if self.list_files():
                raise TumambaError(f"Cannot resume: {self / STATE} does not exist. Start a new run.")
            return None
        fields = read_tensors(self / STATE)[1]
        try:
            return parse_config(fields["config"]), Recipe(**fields["recipe"])
        except (KeyError, TypeError) as error:
            raise TumambaError(
                f"Cannot resume: {self / STATE} is not a run's state. Start a new run."
            ) from error

    def write_split(self, train: Sequence[Sample], val: Sequence[Sample]) -> None:
        names = {"train": [str(x.photo) for x in train], "val": [str(x.photo) for x in val]}
        (self / SPLIT).write_text(json.dumps(names, indent=1))

    def write_history(self, history: Sequence[dict[str, float]]) -> None:
        with (self / HISTORY).open("w", newline="") as stream:
            writer = csv.DictWriter(stream, list(history[-1]))
            writer.writeheader()
            writer.writerows(history)
