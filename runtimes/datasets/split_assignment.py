"""Assignment of a data set's own splits, from its lists, its directories or its file names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .names import parse_name
from .photo_index import PhotoIndex
from .sample import format_note
from .split_lists import Listing, SplitLists
from .split_names import SPLITS_BY_PRIORITY, Split


def assign_splits(
    index: PhotoIndex,
    listings: Sequence[Listing] = (),
    directory_splits: Mapping[Path, Split | None] | None = None,
) -> tuple[dict[Path, Split | None], list[str]]:
    """Give each photo the split of its lists, or else of its directory, or else of its file name.

    Args:
        index: The photos of one root.
        listings: Listings from annotation files, in addition to those of `SplitLists`.
        directory_splits: Each photo's split by directory, if not every directory name may name a split.

    Returns:
        Each photo's split, and notes for the summary.
    """
    lists = SplitLists(index)
    notes = format_note("List entries with no photo", lists.missing)
    listings = [*listings, *lists.listings]
    listed = _group_listings(listings)
    if any(len(splits) > 1 for splits in listed.values()) and {"train"} not in listed.values():
        folds = {item.file: None for item in listings if _is_fold(index.tree.root, item.file)}
        notes += format_note("Cross-validation lists, ignored", list(folds))
        listings = [item for item in listings if item.file not in folds]
        listed = _group_listings(listings)

    splits = dict(directory_splits) if directory_splits is not None else _read_directory_splits(index)
    if not any(splits.values()):
        by_stem: dict[Path, Split | None] = {photo: parse_name(photo.stem).split for photo in index.photos}
        if "train" in by_stem.values() and not {"val", "test"}.isdisjoint(by_stem.values()):
            splits = by_stem
    for photo, names in listed.items():
        splits[photo] = next(split for split in SPLITS_BY_PRIORITY if split in names)
    # trainval.txt overlaps val.txt by design.
    conflicts = {
        item.photo: None
        for item in listings
        if item.split == "train" != splits[item.photo] and "val" not in item.file.stem.lower()
    }
    return splits, notes + format_note(
        "Listed on both sides of the split, so not trained on", list(conflicts)
    )


def assign_root_splits(roots: Sequence[Path]) -> list[Split | None]:
    """Read splits from the names of sibling roots, as in `train data/train data/test`.

    Args:
        roots: All the directories that the user passed.

    Returns:
        Each root's split. All are None unless some roots, but not all, are named as validation or test sets.
    """
    names = [parse_name(root.resolve().name) for root in roots]
    has_train = any(name.split == "train" for name in names)
    splits: list[Split | None] = [name.split if has_train else name.exact_split for name in names]
    return (
        splits if 0 < sum(split in ("val", "test") for split in splits) < len(roots) else [None] * len(roots)
    )


def _read_directory_splits(index: PhotoIndex) -> dict[Path, Split | None]:
    splits: dict[Path, Split | None] = {photo: index.tree.get_info(photo).split for photo in index.photos}
    # A name such as blood_test that covers every photo separates nothing, so it is the data set's title.
    if len(set(splits.values())) == 1:
        parts = index.photos[0].parent.relative_to(index.tree.root).parts
        if not any(parse_name(part).exact_split for part in parts):
            return dict.fromkeys(splits)
    return splits


def _group_listings(listings: Sequence[Listing]) -> dict[Path, set[Split]]:
    splits: dict[Path, set[Split]] = defaultdict(set)
    for item in listings:
        splits[item.photo].add(item.split)
    return splits


def _is_fold(root: Path, file: Path) -> bool:
    return bool(re.search(r"fold|(?<!\d)\d\d?(?!\d)", file.relative_to(root).as_posix(), re.IGNORECASE))
