"""Semantic segmentation, and the tongue task, which adds a rule for photos with no tongue."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ..bundle.manifest import ModelInfo, Preprocessing
from ..errors import TumambaError, format_parameter
from ..images.decoding import PhotoSource, load_photo_with_size
from ..images.geometry import Size, compute_crop_box, scale_box
from ..images.preprocessing import convert_to_tensor, fit_photo, resize_region
from ..images.upsampling import get_class_dtype, upsample_nearest, upsample_to_classes, upsample_to_mask
from .base import ModelFunction, Task


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One photo's mask."""

    mask: np.ndarray
    """The upright photo's (height, width): bool for a tongue model, and class indices for any other."""

    @property
    def has_tongue(self) -> bool:
        """Whether any pixel has a class other than 0."""
        return bool(self.mask.any())


class SegmentationTask(Task):
    """The output covers the input at any resolution: class scores, one foreground score, or class indices."""

    output_kinds = ("masks", "overlays")

    def __init__(self, info: ModelInfo, preprocessing: Preprocessing | None = None) -> None:
        super().__init__(info, preprocessing)
        shape = self.output_shape
        self._has_indices = info.outputs[0].dtype == "int64"
        channel_count = shape[1] if len(shape) == 4 else 1
        if len(shape) not in (3, 4) or (self._has_indices and channel_count > 1):
            raise self._create_shape_error("(batch, classes, height, width)")
        if self._has_indices and not info.labels:
            raise TumambaError(
                f"{info.name} returns class indices, so its class count is unknown. "
                f"Export it with {format_parameter('labels')}."
            )
        self.class_count = len(info.labels) if self._has_indices else max(2, channel_count)
        self.labels = self._get_labels(self.class_count)

    def predict(self, model: ModelFunction, photo: PhotoSource) -> Segmentation:
        rgb, size = load_photo_with_size(photo, self.min_side)
        if self.preprocessing.fit == "crop":
            return Segmentation(self._predict_windows(model, rgb, size))
        pixels = fit_photo(rgb, size, self.input_shape, self.preprocessing)
        return Segmentation(self._predict_mask(model, pixels, size, self.preprocessing.fit))

    def _predict_mask(self, model: ModelFunction, pixels: np.ndarray, size: Size, fit: str) -> np.ndarray:
        output = self._run_model(model, convert_to_tensor(pixels, self.input_shape, self.preprocessing))
        return self._upsample_output(output.reshape(-1, *output.shape[-2:]), size, fit)

    def _upsample_output(self, output: np.ndarray, size: Size, fit: str) -> np.ndarray:
        if self._has_indices:
            if output.min() < 0 or output.max() >= self.class_count:
                raise TumambaError(
                    f"{self.info.name} returned class indices {output.min()} to {output.max()}, but has "
                    f"{self.class_count} labels. Export it with one label for each class."
                )
            return upsample_nearest(
                output[0].astype(get_class_dtype(self.class_count)), *size, self.input_size, fit
            )
        if len(output) > 1:
            return upsample_to_classes(output, *size, self.input_size, fit)
        is_probability = output.min() >= 0 and output.max() <= 1
        return upsample_to_mask(output[0], *size, self.input_size, fit, 0.5 * is_probability).view(np.uint8)

    def _predict_windows(self, model: ModelFunction, rgb: np.ndarray, size: Size) -> np.ndarray:
        """Slides the crop over the whole photo. Each pixel takes the window whose center is nearest."""
        left, top, right, bottom = compute_crop_box(size, self.input_size, self.preprocessing.crop_fraction)
        mask = np.zeros(size[::-1], get_class_dtype(self.class_count))
        for (x_window, x_kept), (y_window, y_kept) in itertools.product(
            _plan_windows(right - left), _plan_windows(bottom - top)
        ):
            box = (x_window[0], y_window[0], x_window[1], y_window[1])
            pixels = resize_region(rgb, box, self.input_size, self.preprocessing.interpolation)
            rows, columns = scale_box(box, size)
            window_size = columns.stop - columns.start, rows.stop - rows.start
            # Later windows overwrite the far part of this one.
            kept_rows, kept_columns = scale_box((x_kept, y_kept, box[2], box[3]), size)
            window_mask = self._predict_mask(model, pixels, window_size, "stretch")
            mask[kept_rows, kept_columns] = window_mask[
                kept_rows.start - rows.stop :, kept_columns.start - columns.stop :
            ]
        return mask


class TongueTask(SegmentationTask):
    """Binary segmentation whose mask is empty below `TongueSpec.min_area`."""

    output_kinds = ("masks", "overlays", "cutouts")

    def __init__(self, info: ModelInfo) -> None:
        if info.tongue is None:
            raise TumambaError(f"{info.name} is a tongue model without `tongue` metadata. Export it again.")
        self.spec = spec = info.tongue
        super().__init__(info, Preprocessing(pixel_range=(0, 255), fit=spec.fit, pad_value=spec.pad_value))

    def _upsample_output(self, output: np.ndarray, size: Size, fit: str) -> np.ndarray:
        return upsample_to_mask(
            output[0], *size, self.input_size, fit, self.spec.threshold, self.spec.min_area
        )


def _plan_windows(length: float) -> list[tuple[tuple[float, float], float]]:
    """Along an axis of length 1: each window's extent, and where it takes over from the previous window."""
    starts = np.linspace(0, 1 - length, math.ceil(1 / length - 1e-9)).tolist()
    boundaries = [0.0] + [(first + second + length) / 2 for first, second in itertools.pairwise(starts)]
    return [
        ((start, min(1.0, start + length)), boundary)
        for start, boundary in zip(starts, boundaries, strict=True)
    ]
