"""The summary of a data set that `train` and `eval` print."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..images.decoding import load_photo, read_photo
from ..utils.workers import map_bounded
from .sample import Sample, format_note

_EMPTY = "Empty masks, read as photos with no tongue"
_RECTANGLE = "Masks that are rectangles, possibly boxes exported as outlines"


def audit(train: Sequence[Sample], val: Sequence[Sample]) -> list[str]:
    """Read every file of a tongue data set. Raises TumambaError for a corrupt one.

    Args:
        train: The training samples.
        val: The validation and test samples.

    Returns:
        The summary's lines.
    """
    samples = [*train, *val]
    remarks, thumbnails = zip(*map_bounded(_inspect_sample, samples), strict=True) if samples else ((), ())
    pairs = _find_duplicates(np.array(thumbnails), len(train)) if train and val else ()
    duplicates = [f"{samples[first].photo} = {samples[second].photo}" for first, second in pairs]
    return [
        f"{len(train)} photos to train on and {len(val)} held out",
        *count_tongue_samples(samples),
        *summarize_samples(samples, remarks),
        *format_note("On both sides of the split", duplicates),
    ]


def inspect_tongue_mask(sample: Sample, mask: np.ndarray) -> list[str]:
    """Return remarks for the summary on a tongue mask that is empty or rectangular."""
    tongue = mask == 1
    area = np.count_nonzero(tongue)
    if not area:
        return [_EMPTY] if sample.has_annotation else []
    _, _, width, height = cv2.boundingRect(tongue.view(np.uint8))
    return [_RECTANGLE] if area == width * height else []


def count_tongue_samples(samples: Sequence[Sample]) -> list[str]:
    """Return summary lines with each root's numbers of annotated and negative photos."""
    counts = Counter((sample.root or sample.photo.parent, sample.has_annotation) for sample in samples)
    return [
        f"{root}: {count} photos {'with annotations' if is_annotated else 'with no tongue'}"
        for (root, is_annotated), count in counts.items()
    ]


def summarize_samples(samples: Sequence[Sample], remarks: Iterable[Sequence[str]]) -> list[str]:
    """Collect the notes of a search and the remarks on its samples.

    Args:
        samples: The samples.
        remarks: The remarks on each sample's annotation.

    Returns:
        The search's notes, then one line for each remark with the files that it applies to.
    """
    files: dict[str, list[Path]] = defaultdict(list)
    for sample, sample_remarks in zip(samples, remarks, strict=True):
        for remark in sample_remarks:
            if sample.annotation:
                is_json = sample.annotation.file.suffix.lower() == ".json"
                files[remark].append(sample.photo if is_json else sample.annotation.file)
    lines = [note for notes in dict.fromkeys(sample.notes for sample in samples) for note in notes]
    return lines + [line for remark, paths in files.items() for line in format_note(remark, paths)]


def _inspect_sample(sample: Sample) -> tuple[list[str], np.ndarray]:
    photo = read_photo(sample.photo, min_side=64)
    thumbnail = Image.fromarray(load_photo(photo, min_side=64)).resize((16, 16), Image.Resampling.BILINEAR)
    mask, remarks = sample.read_mask(photo)
    return remarks + inspect_tongue_mask(sample, mask), np.array(thumbnail).ravel()


def _find_duplicates(thumbnails: np.ndarray, train_count: int) -> Iterator[tuple[int, int]]:
    """Index pairs of a training photo and a held-out copy of it, even if resized or recompressed."""
    means = thumbnails.mean(axis=1)
    for index in range(train_count):
        candidates = train_count + np.flatnonzero(np.abs(means[train_count:] - means[index]) < 1.5)
        difference = np.abs(thumbnails[candidates].astype(np.int16) - thumbnails[index])
        for duplicate in candidates[(difference.mean(axis=1) < 1.5) & (difference.max(axis=1) < 10)]:
            yield index, duplicate
