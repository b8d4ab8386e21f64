"""The public classes that run a model on photos."""

from pathlib import Path
from typing import Any

from ..errors import TumambaError
from ..images.decoding import PhotoSource
from ..runner import Runner, load_runner
from . import create_task
from .segmentation import Segmentation, TongueTask


class Predictor:
    """Runs a model of any task on photos, without torch. One instance may be called from several threads.

    Args:
        model: A bundle, an artifact or a runner. None is the bundled tongue model.
        threads: The runtime's thread count for one call.
    """

    def __init__(self, model: str | Path | Runner | None = None, threads: int | None = None) -> None:
        self.runner = load_runner(model, threads) if isinstance(model, str | Path | None) else model
        self.task = create_task(self.runner.info)
        self.min_side = self.task.min_side

    def __call__(self, photo: PhotoSource) -> Any:
        """Run the model on one photo.

        Args:
            photo: A path, a file's bytes, a PIL image, or a uint8 RGB array of shape (height, width, 3).

        Returns:
            A `Classification`, a `Segmentation` or a `Restoration`, by the model's task.
        """
        return self.task.predict(self.runner, photo)


class Segmenter(Predictor):
    """A `Predictor` for tongue models only, with the same arguments."""

    def __init__(self, model: str | Path | Runner | None = None, threads: int | None = None) -> None:
        super().__init__(model, threads)
        if not isinstance(self.task, TongueTask):
            info = self.runner.info
            raise TumambaError(f"{info.name} is a `{info.task}` model, not a tongue model. Use Predictor.")
        self.spec = self.task.spec

    def __call__(self, photo: PhotoSource) -> Segmentation:
        """Segment the tongue in one photo, which is given as for `Predictor`."""
        return super().__call__(photo)
