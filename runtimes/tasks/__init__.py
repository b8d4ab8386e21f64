"""Pre- and postprocessing for each task."""

from ..bundle.manifest import ModelInfo
from ..errors import TumambaError, format_parameter
from .base import Task
from .classification import ClassificationTask
from .restoration import RestorationTask
from .segmentation import SegmentationTask, TongueTask

__all__ = ["Task", "create_task"]

_TASKS: dict[str, type[Task]] = {
    "tongue": TongueTask,
    "classification": ClassificationTask,
    "segmentation": SegmentationTask,
    "restoration": RestorationTask,
}


def create_task(info: ModelInfo) -> Task:
    """Create the task object of a model. Raises TumambaError if the model's shapes do not fit its task.

    Args:
        info: The model's interface.

    Returns:
        The object that converts photos to the model's input, and its output to a result.
    """
    if info.task not in _TASKS:
        raise TumambaError(
            f"{info.name} is a `{info.task}` model, which has no postprocessing. Export it with "
            f"{format_parameter('task')}, or run it on arrays with tumamba.runtimes.load_runner."
        )
    return _TASKS[info.task](info)
