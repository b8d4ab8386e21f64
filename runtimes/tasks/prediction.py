"""Running a model on many photos, and writing the results to an output directory."""

import csv
import errno
import io
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from isal import isal_zlib

from ..errors import TumambaError, format_parameter
from ..images.decoding import open_image, read_photo
from ..images.encoding import write_cutout, write_image, write_mask, write_overlay
from ..utils.files import open_atomic
from ..utils.workers import map_bounded
from .classification import Classification, ClassificationTask
from .csv_cells import escape_path, escape_text
from .output_directory import (
    PhotoOutputs,
    Record,
    compute_file_checksum,
    open_output_directory,
    reserve_stems,
    translate_write_errors,
)
from .predictor import Predictor
from .segmentation import SegmentationTask, TongueTask

TABLE_NAME = "predictions.csv"

# Larger photos are processed one at a time, so that eight workers need no more memory than one 200 MP photo.
_LARGE_PIXEL_COUNT = 30_000_000
_large_photo_lock = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    """What happened to one photo."""

    photo: Path
    stem: str | None = None
    """The stem of its output files, if it has any."""
    has_foreground: bool = False
    classification: Classification | None = None
    kept: Sequence[Path] = ()
    """Its output files that the user modified, which were left in place."""
    error: str | None = None


def predict_photos(
    predictor: Predictor,
    photos: Sequence[Path],
    out: Path,
    kinds: Collection[str],
    workers: int | None = None,
) -> Generator[Outcome, None, None]:
    """Write each photo's outputs. A photo that cannot be read does not stop the others.

    Args:
        predictor: The model.
        photos: The photos' files.
        out: The output directory, which is locked until the generator is exhausted or closed.
        kinds: The outputs to write, from `predictor.task.output_kinds`.
        workers: The number of photos to process concurrently. None is one for each core.

    Yields:
        Each photo's outcome, in order.
    """
    with open_output_directory(out) as record:
        if isinstance(predictor.task, ClassificationTask):
            yield from _classify_photos(predictor, photos, out, record, workers)
            return
        is_segmentation = isinstance(predictor.task, SegmentationTask)
        managed_kinds = TongueTask.output_kinds if is_segmentation else predictor.task.output_kinds
        # A single photo has the other cores to encode its outputs on.
        map_kinds = map_bounded if len(photos) == 1 else map

        def write_outputs(photo: Path, stem: str) -> Outcome:
            outputs, has_foreground = PhotoOutputs(out, record, stem, photo), False
            if is_segmentation:
                has_foreground = _write_segmentation(predictor, photo, outputs, kinds, map_kinds)
            else:
                outputs.write_file("restored", partial(write_image, pixels=predictor(photo).image))
            outputs.commit_record()
            return Outcome(photo, stem, has_foreground, kept=outputs.kept)

        jobs = zip(photos, reserve_stems(out, record, photos, managed_kinds), strict=True)
        yield from map_bounded(
            lambda job: _process_photo(job[0], out, partial(write_outputs, *job)), jobs, workers
        )


def _process_photo(photo: Path, out: Path, process: Callable[[], Outcome]) -> Outcome:
    """Runs `process`, and turns an error that concerns this photo alone into its outcome."""
    with translate_write_errors(out):
        try:
            with open_image(photo) as image:
                is_large = image.width * image.height > _LARGE_PIXEL_COUNT
            with _large_photo_lock if is_large else nullcontext():
                return process()
        except TumambaError as error:
            return Outcome(photo, error=str(error) if str(photo) in str(error) else f"{photo}: {error}")
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return Outcome(photo, error=f"The name of {photo} is too long for its outputs. Rename it.")


def _write_segmentation(
    predictor: Predictor, path: Path, outputs: PhotoOutputs, kinds: Collection[str], map_kinds: Callable
) -> bool:
    photo = read_photo(path, predictor.min_side)
    mask = predicted = predictor(photo).mask
    is_mask_modified = outputs.is_modified("masks")
    if is_mask_modified:
        mask = _read_corrected_mask(predictor, path, outputs, predicted)
    outputs.source_checksum = isal_zlib.crc32(np.ascontiguousarray(mask).data, outputs.photo_checksum)
    if mask is not predicted:
        outputs.kept.append(outputs.paths["masks"])
    elif is_mask_modified:
        outputs.record_file("masks")

    has_foreground = bool(mask.any())
    pending = [kind for kind in TongueTask.output_kinds if kind != "masks" or not is_mask_modified]
    requested = [kind for kind in pending if kind in kinds and (has_foreground or kind != "cutouts")]
    if photo.is_reduced and set(requested) - {"masks"}:
        photo = read_photo(path)
    encoders = {
        "masks": partial(write_mask, mask=mask),
        "overlays": partial(write_overlay, mask=mask, photo=photo),
        "cutouts": partial(write_cutout, mask=mask, photo=photo),
    }
    for kind in pending:
        if kind not in requested:
            outputs.remove_if_stale(kind)
    list(map_kinds(lambda kind: outputs.write_file(kind, encoders[kind]), requested))
    return has_foreground


def _read_corrected_mask(
    predictor: Predictor, photo: Path, outputs: PhotoOutputs, predicted: np.ndarray
) -> np.ndarray:
    """The modified mask file's content, or `predicted` itself if the pixels are equal."""
    from ..datasets.masks import read_mask_sets
    from ..datasets.sample import ClassSet

    task, path = predictor.task, outputs.paths["masks"]
    assert isinstance(task, SegmentationTask)
    classes = ClassSet(task.class_count)
    annotation = read_mask_sets([path], path.parent, None if isinstance(task, TongueTask) else classes)[path]
    mask = annotation.rasterize(annotation.size)[0]
    mask = np.where(mask == classes.void_value, 0, mask).astype(predicted.dtype)
    if np.array_equal(mask, predicted):
        return predicted
    if mask.shape != predicted.shape or outputs.has_photo_changed("masks"):
        raise TumambaError(
            f"Refusing to overwrite {path}: it was modified, and the content or size of {photo} no longer "
            "matches it. Move or delete the mask."
        )
    return mask


def _classify_photos(
    predictor: Predictor, photos: Sequence[Path], out: Path, record: Record, workers: int | None
) -> Iterator[Outcome]:
    def classify_photo(photo: Path) -> Outcome:
        return _process_photo(photo, out, lambda: Outcome(photo, classification=predictor(photo)))

    with _open_table(out, record) as rows:
        for outcome in map_bounded(classify_photo, photos, workers):
            file = escape_path(outcome.photo).encode(errors="backslashreplace").decode()
            if result := outcome.classification:
                rows[file] = [file, escape_text(result.label), f"{result.score:.6f}"]
            else:
                rows.pop(file, None)
            yield outcome


@contextmanager
def _open_table(out: Path, record: Record) -> Iterator[dict[str, list[str]]]:
    """The rows of predictions.csv by file, which are saved on exit, even after an interruption."""
    path, rows = out / TABLE_NAME, {}
    if path.exists():
        if compute_file_checksum(path) != record.table_checksum:
            raise TumambaError(
                f"Refusing to overwrite {path}: it was modified, or predict did not write it. "
                f"Move it, or pass another {format_parameter('out')}."
            )
        with path.open(encoding="utf-8-sig", newline="") as stream:
            rows = {row[0]: row for row in list(csv.reader(stream))[1:]}
    try:
        yield rows
    finally:
        csv.writer(text := io.StringIO()).writerows([["file", "label", "score"], *rows.values()])
        # Excel needs a byte-order mark to read other characters than ASCII.
        content = text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")
        with translate_write_errors(out), open_atomic(path) as stream:
            stream.write(content)
        record.table_checksum = isal_zlib.crc32(content)
