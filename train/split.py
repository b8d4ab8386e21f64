"""The training, validation and test photos of a run."""

from collections.abc import Sequence
from pathlib import Path

from ..runtimes.datasets import Sample, find_samples
from ..runtimes.errors import TumambaError
from ..runtimes.splits import TEST_FRACTION, SampleSplit, compute_photo_digest, split_samples
from ..runtimes.utils.workers import map_bounded


def compute_digests(samples: Sequence[Sample]) -> dict[Path, str]:
    """Map the path of each sample's photo to its digest."""
    paths = [sample.photo for sample in samples]
    return dict(zip(paths, map_bounded(compute_photo_digest, paths), strict=True))


def split_datasets(
    roots: Sequence[Path], val_roots: Sequence[Path] = (), test_fraction: float = TEST_FRACTION
) -> SampleSplit:
    """Split data sets by the rule that `export` and `eval` use. The run's seed has no effect on it.

    Args:
        roots: The data sets.
        val_roots: Data sets to validate on. If given, no validation photos are drawn from `roots`.
        test_fraction: The fraction reserved for testing, of a data set that has no split of its own.

    Returns:
        The three parts. No test photo, nor a copy of one, is in the other two.
    """
    samples = find_samples(roots)
    split = split_samples(samples, test_fraction)
    train, val, test = split.train, split.val, split.test
    if val_roots:
        val = _select_validation_samples(find_samples(val_roots))
        val_paths = {sample.photo.resolve() for sample in val}
        test = [sample for sample in test if sample.photo.resolve() not in val_paths]
        candidates = {*train, *(sample for sample in split.val if sample.split != "val")}
        train = [x for x in samples if x in candidates and x.photo.resolve() not in val_paths]
    digests = compute_digests(train + val + test)
    test_digests = {digests[sample.photo] for sample in test}
    train, val = ([x for x in part if digests[x.photo] not in test_digests] for part in (train, val))
    if not train or not val:
        raise TumambaError(
            f"Found {len(train)} training and {len(val)} validation photos, besides {len(test)} test photos "
            "and their copies, which are never used. Provide at least two other photos, or a validation set."
        )
    return SampleSplit(train, val, test)


def _select_validation_samples(samples: list[Sample]) -> list[Sample]:
    return [x for x in samples if x.split == "val"] or [x for x in samples if x.split != "test"] or samples
