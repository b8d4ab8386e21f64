"""The base class of the tasks that run on photos and have a metric."""

from pathlib import Path
from typing import ClassVar

from ...runtimes.bundle.manifest import ModelInfo
from ...runtimes.datasets import Sample
from ...runtimes.evaluation import find_task_samples
from ...runtimes.images.decoding import find_photos
from ...runtimes.tasks import create_task
from .gate import MetricGate
from .inputs import Arrays, InputSet, ModelFunction, TaskData
from .tensors import TensorTask


class PhotoTask(TensorTask):
    """Reads photos with the same code as `predict` and `eval`, which also validates the model's shapes."""

    gate_class: ClassVar[type[MetricGate]]

    def __init__(self, info: ModelInfo, max_drop: float | None = None) -> None:
        super().__init__(info, max_drop)
        self.runtime_task = create_task(info)

    def load_data(self, directory: Path) -> TaskData:
        return self.load_photos(directory) if find_photos([directory]) else super().load_data(directory)

    def find_samples(self, directory: Path) -> list[Sample]:
        return find_task_samples(self.info, [directory])

    def preprocess_photo(self, path: Path) -> Arrays:
        return self.runtime_task.preprocess(path)

    def create_gate(self, run_reference: ModelFunction, input_set: InputSet) -> MetricGate:
        return self.gate_class(self.info, run_reference, input_set, self.max_drop)
