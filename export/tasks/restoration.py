"""Image restoration, gated by PSNR."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ...runtimes import Predictor
from ...runtimes.evaluation.metrics import compute_psnr
from ...runtimes.images.decoding import load_photo
from ...runtimes.images.preprocessing import convert_channels
from .gate import FunctionRunner, MetricGate
from .inputs import ModelFunction
from .photos import PhotoTask

MIN_AGREEMENT_DB = 40.0


class RestorationGate(MetricGate):
    """Scores each photo's central tile, since a whole photo may take hundreds of model calls."""

    metric = "dB PSNR"
    default_max_drop = 0.3
    min_agreement_with_labels = 30.0

    def compute_score(self, run: ModelFunction) -> float:
        predictor, scores = Predictor(FunctionRunner(self.info, run)), []
        tile_shape = self.info.inputs[0].shape[2:]
        scale = self.info.outputs[0].shape[-1] // tile_shape[-1]
        for sample in self.input_set.samples:
            assert sample.target
            photo = load_photo(sample.photo)
            top, left = (
                max(0, side - tile) // 2 for side, tile in zip(photo.shape, tile_shape, strict=False)
            )
            image = np.atleast_3d(predictor(photo[top:, left:][: tile_shape[0], : tile_shape[1]]).image)
            target = load_photo(sample.target)[scale * top :, scale * left :][: len(image), : image.shape[1]]
            scores.append(compute_psnr(image, convert_channels(np.ascontiguousarray(target), image.shape[2])))
        return fmean(scores)

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        assert self.info.preprocessing
        black, white = self.info.preprocessing.pixel_range
        return ((output[0] - black) / (white - black)).clip(0, 1)

    def compute_agreement(self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
        return compute_psnr(np.stack(actual), np.stack(expected), data_range=1)

    def get_min_agreement(self) -> float:
        return MIN_AGREEMENT_DB

    def compute_agreement_loss(self, agreement: float, minimum: float) -> float:
        return 10 ** ((minimum - agreement) / 20)


class RestorationTask(PhotoTask):
    evaluation_count = 32
    gate_class = RestorationGate
