import shutil

import pytest
from training_runs import write_dataset

from tumamba.runtimes.datasets import find_samples
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.splits import select_split
from tumamba.train.split import split_datasets


def count_parts(split):
    return len(split.train), len(split.val), len(split.test)


def test_dataset_split_is_preserved(tmp_path):
    for part, count in (("train", 4), ("val", 2), ("test", 3)):
        write_dataset(tmp_path / "set" / part, count)
    split = split_datasets([tmp_path / "set"] * 2)
    assert [x.split for x in split.train + split.val + split.test] == ["train"] * 4 + ["val"] * 2 + [
        "test"
    ] * 3


def test_single_photo_is_rejected(tmp_path):
    with pytest.raises(TumambaError, match="at least two"):
        split_datasets([write_dataset(tmp_path / "data", 1)])


@pytest.mark.parametrize(("use_val_root", "expected"), [(False, (14, 2, 4)), (True, (16, 3, 4))])
def test_evaluation_test_split_is_excluded(use_val_root, expected, tmp_path):
    data = write_dataset(tmp_path / "data", 20)
    split = split_datasets([data], [write_dataset(tmp_path / "other", 3)] if use_val_root else [])
    assert count_parts(split) == expected
    assert set(split.test) == set(select_split(find_samples([data]), "test"))
    assert not set(split.test) & {*split.train, *split.val}


def test_copies_of_test_photos_are_excluded(tmp_path):
    train, test = write_dataset(tmp_path / "set" / "train", 4), write_dataset(tmp_path / "set" / "test", 2)
    for directory in ("images", "masks"):
        shutil.copy(test / directory / "0.png", train / directory / "copy.png")
    split = split_datasets([tmp_path / "set"])
    assert sorted(sample.photo.stem for sample in split.train + split.val) == list("0123")


def test_validation_root_inside_training_root_is_not_trained_on(tmp_path):
    for name in ("clinic", "home"):
        write_dataset(tmp_path / "set" / name, 5)
    split = split_datasets([tmp_path / "set"], [tmp_path / "set" / "home"])
    assert {sample.photo.parts[-3] for sample in split.train} == {"clinic"}
    assert len(split.val) == 5
