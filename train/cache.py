"""Photos decoded and downscaled once, and cached on disk so that memory does not grow with the data set."""

import mmap
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..runtimes.datasets import VOID, Sample
from ..runtimes.images.geometry import compute_content_box
from ..runtimes.utils.workers import map_bounded


class LabeledImage(NamedTuple):
    rgb: np.ndarray
    labels: np.ndarray
    """(height, width, 2), 0-255: the fraction of each pixel that is tongue, and the fraction that is void."""


def load_downscaled(sample: Sample, max_side: int) -> LabeledImage:
    """Decode `sample`, and downscale it if its longer side exceeds `max_side` pixels."""
    rgb, mask = sample.load()
    layers = [rgb, *((mask == value).view(np.uint8) * np.uint8(255) for value in (1, VOID))]
    if max(mask.shape) > max_side:
        shape = compute_content_box(mask.shape[1], mask.shape[0], max_side)[2:]
        layers = [cv2.resize(layer, shape, interpolation=cv2.INTER_AREA) for layer in layers]
    return LabeledImage(layers[0], np.dstack(layers[1:]))


class PhotoCache:
    """A sequence of `LabeledImage`s in a temporary file.

    Args:
        samples: The photos to decode.
        max_side: The maximum side of a cached photo, in pixels.
        directory: Where the temporary file is created.
        worker_count: The number of decoding threads.
    """

    def __init__(self, samples: Sequence[Sample], max_side: int, directory: Path, worker_count: int) -> None:
        # The file is unlinked, so it is freed when the process ends, even after kill -9.
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._entries: list[tuple[int, int, int]] = []
        self.positive_indices: list[int] = []
        self.negative_indices: list[int] = []
        self.checksum = 0
        images = map_bounded(lambda sample: load_downscaled(sample, max_side), samples, worker_count)
        for index, image in enumerate(images):
            self._entries.append((self._file.tell(), *image.rgb.shape[:2]))
            (self.positive_indices if image.labels[..., 0].any() else self.negative_indices).append(index)
            data = image.rgb.tobytes() + image.labels.tobytes()
            self._file.write(data)
            self.checksum = zlib.crc32(data, self.checksum)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> LabeledImage:
        offset, height, width = self._entries[index]
        # Threads and forked workers would share the file position of a plain read.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            data = np.frombuffer(view[offset : offset + height * width * 5], np.uint8)
        return LabeledImage(*(x.reshape(height, width, -1) for x in np.split(data, [height * width * 3])))

    def close(self) -> None:
        self._file.close()
