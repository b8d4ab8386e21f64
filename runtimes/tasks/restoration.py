"""Image restoration and super-resolution."""

from dataclasses import dataclass

import numpy as np

from ..bundle.manifest import ModelInfo
from ..errors import TumambaError
from ..images.decoding import MAX_PIXELS, PhotoSource, load_photo
from ..images.preprocessing import convert_to_tensor
from ..images.tiling import apply_tiled, pad_to_tile
from .base import ModelFunction, Task


@dataclass(frozen=True, eq=False)
class Restoration:
    """One restored photo."""

    image: np.ndarray
    """uint8, upright: (height, width, 3) in RGB, or (height, width) for a one-channel model."""


class RestorationTask(Task):
    """The output is an image in the input's pixel range, `scale` times as large. Photos are never resized."""

    output_kinds = ("restored",)

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape, (width, height) = self.output_shape, self.input_size
        self.scale = shape[-1] // width if shape else 0
        if (
            len(shape) != 4
            or shape[1] not in (1, 3)
            or shape[2:] != (self.scale * height, self.scale * width)
        ):
            raise self._create_shape_error("(batch, 1 or 3, scale * height, scale * width)")
        self.min_side = None

    def preprocess(self, photo: PhotoSource) -> list[np.ndarray]:
        """Convert a photo's central tile to the model's inputs, as `Task.preprocess` does a whole photo."""
        rgb, (width, height) = pad_to_tile(load_photo(photo), self.input_size), self.input_size
        top, left = (rgb.shape[0] - height) // 2, (rgb.shape[1] - width) // 2
        tile = rgb[top : top + height, left : left + width]
        return [convert_to_tensor(tile, self.input_shape, self.preprocessing)]

    def predict(self, model: ModelFunction, photo: PhotoSource) -> Restoration:
        rgb, (black, white) = load_photo(photo), self.preprocessing.pixel_range
        if rgb.shape[0] * rgb.shape[1] * self.scale**2 > MAX_PIXELS:
            raise TumambaError(
                f"A {rgb.shape[1]}x{rgb.shape[0]} photo at scale {self.scale} exceeds the limit of "
                f"{MAX_PIXELS // 10**6} megapixels. Crop or downscale it."
            )

        def restore_tile(tile: np.ndarray) -> np.ndarray:
            output = self._run_model(model, convert_to_tensor(tile, self.input_shape, self.preprocessing))
            return (output.transpose(1, 2, 0) - black) * (255 / (white - black))

        image = apply_tiled(restore_tile, rgb, self.input_size, self.scale)
        return Restoration(image if image.shape[2] == 3 else image[..., 0])
