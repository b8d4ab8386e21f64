"""Tongue segmentation: the task of tumamba's own networks."""

import numpy as np

from .inputs import Arrays, InputSet
from .segmentation import SegmentationGate, SegmentationTask
from .synthetic import generate_mouth_images


class TongueGate(SegmentationGate):
    default_max_drop = 0.3
    min_agreement_with_labels = 99.0

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        assert self.info.tongue
        return (output[0, 0] > self.info.tongue.threshold).view(np.uint8)

    def get_min_agreement(self) -> float:
        return self.min_agreement_with_labels


class TongueTask(SegmentationTask):
    gate_class = TongueGate

    @property
    def pixel_range(self) -> tuple[float, float]:
        return 0.0, 255.0

    def generate_inputs(self, example: Arrays, seed: int = 0) -> InputSet:
        size = self.info.inputs[0].shape[-1]
        images = [*generate_mouth_images(size), *(np.full((size, size, 3), level) for level in (0, 255))]
        inputs = [[np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)] for image in images]
        return InputSet("drawn mouths, a black and a white frame", [*inputs])
