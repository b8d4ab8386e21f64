"""The shared split rule, and the digests of training photos."""

import pytest

from tumamba.runtimes.datasets import Sample
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.splits import compute_photo_digest, select_split, split_for_calibration, split_samples


def create_samples(root, splits):
    root.mkdir(exist_ok=True)
    for number in range(1, len(splits) + 1):
        (root / f"{number}.jpg").write_text(f"{root.name} {number}")
    return [Sample(root / f"{number}.jpg", None, split, root) for number, split in enumerate(splits, 1)]


def compute_digests(samples):
    return [compute_photo_digest(sample.photo) for sample in samples]


def test_digest_is_sha256_prefix(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"abc")
    assert compute_photo_digest(tmp_path / "a.jpg") == "ba7816bf8f01"


def test_unsplit_root_has_paper_test_split(tmp_path):
    samples = create_samples(tmp_path, [None] * 300)
    parts = split_samples(samples[::-1])
    assert [len(part) for part in (parts.train, parts.val, parts.test)] == [216, 24, 60]
    assert [int(sample.photo.stem) for sample in parts.test[:5]] == [17, 26, 33, 40, 44]
    assert select_split(samples, "test") == parts.test
    assert select_split(samples, "val") == parts.val
    assert set(select_split(samples, "train")) == {*parts.train, *parts.val}


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ([None], [1, 0, 0]),
        ([None] * 2, [1, 1, 0]),
        ([None] * 3, [1, 1, 1]),
        (["train"] * 10 + ["test"] * 3, [9, 1, 3]),
        (["train"] * 10 + ["val"] * 3 + [None], [11, 3, 0]),
    ],
)
def test_split_sizes(tmp_path, splits, expected):
    parts = split_samples(create_samples(tmp_path, splits))
    assert [len(part) for part in (parts.train, parts.val, parts.test)] == expected


def test_missing_split_raises(tmp_path):
    with pytest.raises(TumambaError, match=r"no test split\. Choose train or val"):
        select_split(create_samples(tmp_path, ["train", "val"]), "test")


def test_evaluation_excludes_training_photos_after_set_grows(tmp_path):
    parts = split_samples(create_samples(tmp_path, [None] * 50))
    seen = parts.train + parts.val
    grown = create_samples(tmp_path, [None] * 70)
    result = split_for_calibration(grown, compute_digests(seen), 16)
    assert result.is_held_out is True
    assert set(result.evaluation) == set(grown) - set(seen)
    assert len(result.calibration) == 16
    assert not set(result.calibration) & {*result.evaluation, *split_samples(grown).test}


def test_evaluation_on_validation_photos_is_not_held_out(tmp_path):
    samples = create_samples(tmp_path, ["train"] * 6 + ["val"] * 2)
    result = split_for_calibration(samples, compute_digests(samples), 4)
    assert (result.is_held_out, set(result.evaluation)) == (False, set(samples[6:]))


@pytest.mark.parametrize(
    ("splits", "expected"),
    [([None], (1, 1)), ([None] * 2, (1, 1)), (["test"] * 9, (4, 5)), (["train"] * 9 + ["test"] * 2, (4, 2))],
)
def test_calibration_split_without_digests(tmp_path, splits, expected):
    result = split_for_calibration(create_samples(tmp_path, splits), [], 4)
    assert (len(result.calibration), len(result.evaluation)) == expected
    assert result.is_held_out is None
