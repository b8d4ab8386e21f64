"""The split rule that `train`, `export` and `eval` share, and the digests that identify training photos."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .datasets import Sample
from .datasets.names import get_natural_sort_key
from .errors import TumambaError
from .utils.workers import map_bounded

PAPER_SEED = 717750
TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.1
_DIGEST_LENGTH = 12


@dataclass(frozen=True)
class SampleSplit:
    """Three disjoint parts of a list of samples."""

    train: list[Sample]
    val: list[Sample]
    test: list[Sample]


@dataclass(frozen=True)
class CalibrationSplit:
    """The samples that an export is calibrated on and scored on. They overlap only if there is one sample."""

    calibration: list[Sample]
    evaluation: list[Sample]
    is_held_out: bool | None
    """Whether no photo of `evaluation` is a training photo. None if the model has no training digests."""


def compute_photo_digest(path: str | Path) -> str:
    """Identify a photo by its bytes, whatever its name or directory.

    Args:
        path: The photo's file.

    Returns:
        The first 12 hexadecimal digits of the file's SHA-256.
    """
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:_DIGEST_LENGTH]


def exclude_training_photos(samples: Sequence[Sample], training_digests: Collection[str]) -> list[Sample]:
    """Remove the photos that a model was trained or selected on.

    Args:
        samples: The candidates.
        training_digests: The model's `ModelInfo.training_digests`.

    Returns:
        The other samples, in order.
    """
    known_digests = set(training_digests)
    if not known_digests:
        return list(samples)
    digests = map_bounded(compute_photo_digest, (sample.photo for sample in samples))
    return [sample for sample, digest in zip(samples, digests, strict=True) if digest not in known_digests]


def split_with_paper_seed(
    samples: Sequence[Sample], seed: int = PAPER_SEED, held_out: float = TEST_FRACTION
) -> tuple[list[Sample], list[Sample]]:
    """Split one data set as scikit-learn's `train_test_split` does over its paths in natural order.

    Args:
        samples: The samples of one root.
        seed: `random_state`. The default gives BioHit's published test split: 17, 26, 33, 40, 44...
        held_out: `test_size`, as a fraction.

    Returns:
        The training samples and the test samples.
    """
    ordered = sorted(samples, key=lambda sample: get_natural_sort_key(sample.photo.as_posix()))
    permutation = np.random.RandomState(seed).permutation(len(ordered))
    test_indices = set(permutation[: math.ceil(held_out * len(ordered))].tolist())
    return (
        [sample for index, sample in enumerate(ordered) if index not in test_indices],
        [sample for index, sample in enumerate(ordered) if index in test_indices],
    )


def split_samples(samples: Sequence[Sample], test_fraction: float = TEST_FRACTION) -> SampleSplit:
    """Split each root by its own lists or directories, and draw the parts that it lacks with the paper seed.

    A root with no split gives `test_fraction` of its photos to `test`, if at least two photos remain. A root
    with no validation photos gives a tenth of its training photos to `val`, if at least one remains.

    Args:
        samples: The result of one `find_samples` call over all roots.
        test_fraction: The size of `test` in a root with no split.

    Returns:
        The parts, over all roots.
    """
    result = SampleSplit([], [], [])
    for members in _group_by_root(samples).values():
        train = [sample for sample in members if sample.split in ("train", None)]
        val, test = ([sample for sample in members if sample.split == name] for name in ("val", "test"))
        if len(members) > 2 and not any(sample.split for sample in members):
            train, test = split_with_paper_seed(train, held_out=test_fraction)
        if not val and len(train) > 1:
            train, val = split_with_paper_seed(train, held_out=VALIDATION_FRACTION)
        result.train.extend(train)
        result.val.extend(val)
        result.test.extend(test)
    return result


def select_split(samples: Sequence[Sample], split: str) -> list[Sample]:
    """Select one part of each root, by the rule of `split_samples`.

    Args:
        samples: The result of `find_samples`.
        split: "train", "val" or "test". Validation photos that were drawn from the training photos are in
            "train" too, so that a root with no split has the papers' 80/20.

    Returns:
        The samples of that part, in the order given.
    """
    selected = []
    for root, members in _group_by_root(samples).items():
        drawn = split_samples(members)
        parts = {
            "train": {*drawn.train, *(sample for sample in drawn.val if sample.split != "val")},
            "val": set(drawn.val),
            "test": set(drawn.test),
        }
        if not parts.get(split):
            available = " or ".join(name for name, part in parts.items() if part)
            raise TumambaError(f"{root} has no {split} split. Choose {available}.")
        selected += [sample for sample in members if sample in parts[split]]
    return selected


def split_for_calibration(
    samples: Sequence[Sample], training_digests: Collection[str], calibration_count: int
) -> CalibrationSplit:
    """Choose the photos to calibrate an export on, and those that are held out from the model to score it on.

    Args:
        samples: The result of `find_samples`.
        training_digests: The model's `ModelInfo.training_digests`.
        calibration_count: The maximum number of calibration photos. A test photo is one only if all are.

    Returns:
        Both parts, each shuffled, so that a prefix is a fair sample. `evaluation` starts with the test split
        and has training photos only if no other photo is left.
    """
    parts = split_samples(samples)
    train, val, test = map(_shuffle_samples, (parts.train, parts.val, parts.test))
    unseen = set(exclude_training_photos(samples, training_digests))
    reserved = test or val
    candidates = train + val if test else train
    if not (reserved and candidates):
        ordered = reserved + candidates
        boundary = max(1, len(ordered) - max(1, min(calibration_count, len(ordered) // 2)))
        reserved, candidates = ordered[:boundary], ordered[boundary:] or ordered
    # Training photos go first, which leaves the most photos that are held out.
    candidates.sort(key=lambda sample: sample in unseen)
    calibration, remainder = candidates[:calibration_count], candidates[calibration_count:]
    # Without digests, a data set's own training split is the only record of what the model has seen.
    extra = [sample for sample in remainder if training_digests or sample.split != "train"]
    held_out = [sample for sample in reserved + extra if sample in unseen]
    return CalibrationSplit(calibration, held_out or reserved, bool(held_out) if training_digests else None)


def _shuffle_samples(samples: Sequence[Sample]) -> list[Sample]:
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples)).tolist()]


def _group_by_root(samples: Sequence[Sample]) -> dict[Path | None, list[Sample]]:
    groups: dict[Path | None, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.root].append(sample)
    return groups
