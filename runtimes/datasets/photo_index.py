"""Lookup of photos by name, in time independent of how many photos share that name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ..errors import TumambaError
from ..images.decoding import SUFFIXES
from .names import parse_directory, parse_name
from .split_names import fold_text
from .tree import FileTree

_Key = str | tuple[str, ...]
_Postings = dict[tuple[Any, ...], list[Path]]


class PhotoIndex:
    """The photos of one root, indexed by stem, directory keywords and path suffix."""

    def __init__(self, tree: FileTree, photos: Sequence[Path]) -> None:
        self.tree, self.photos = tree, photos
        self._by_directory: _Postings = defaultdict(list)
        self._by_keyword: _Postings = defaultdict(list)
        self._by_scope: dict[Path, list[Path]] = defaultdict(list)
        self._by_suffix: dict[Path, _Postings] = {}
        siblings: dict[Path, list[Path]] = defaultdict(list)
        for photo in photos:
            siblings[photo.parent].append(photo)
            keywords = tree.get_info(photo).keywords
            for key in _get_keys(photo.stem):
                self._by_directory[key, keywords].append(photo)
                for keyword in {None, *keywords}:
                    self._by_keyword[key, keyword].append(photo)
        for directory, members in siblings.items():
            for ancestor in (directory, *directory.parents):
                self._by_scope[ancestor] += members

    def find_by_stem(self, file: Path) -> Path | None:
        """Find the photo that a mask or label file is named after.

        Args:
            file: The annotation file.

        Returns:
            A photo in a directory with the same keywords, or else in one with more, since masks/ may serve
            images/train/. None if there is none.
        """
        inner = Path(file.stem)  # as in 1.jpg.png
        keys = _get_keys(inner.stem if inner.suffix.lower() in SUFFIXES else file.stem)
        keywords = self.tree.get_info(file).keywords
        candidates = [self._by_directory.get((key, keywords), []) for key in keys]
        for key in () if any(candidates) else keys:
            rarest = min((self._by_keyword.get((key, word), []) for word in (None, *keywords)), key=len)
            candidates.append(
                [photo for photo in rarest if set(keywords) <= set(self.tree.get_info(photo).keywords)]
            )
        return _select_best(
            file,
            next(filter(None, candidates), []),
            lambda photo: (photo.parent == file.parent, not self.tree.get_info(photo).is_negative),
        )

    def find_by_reference(self, reference: str, file: Path) -> Path | None:
        """Find the photo that an annotation file or a list mentions.

        Args:
            reference: A stem, a file name, or a path from any machine.
            file: The file that contains `reference`.

        Returns:
            The photo in `file`'s scope with the longest matching path suffix, or None.
        """
        path = PureWindowsPath(fold_text(reference))
        parts = (*path.parent.parts, path.stem if path.suffix in SUFFIXES else path.name)
        postings = self._get_suffix_postings(self.find_scope(file))
        suffix = next((parts[start:] for start in range(len(parts)) if parts[start:] in postings), None)
        if suffix is None:
            return None
        directory = parse_directory(path.parent)
        hints = {*self.tree.get_info(file).keywords, *parse_name(file.stem).keywords, *directory.keywords}
        candidates = postings[suffix]
        if len(candidates) > 1:
            narrowed = (postings.get((hint, None, *suffix)) for hint in sorted(hints))
            candidates = min(filter(None, narrowed), key=len, default=candidates)
        # A reference to a missing test/1.jpg must not select train/1.jpg.
        if len(suffix) == 1 and path.parent.name and (split := parse_name(path.parent.name).exact_split):
            candidates = [photo for photo in candidates if self.tree.get_info(photo).split in (split, None)]

        def rank_photo(photo: Path) -> tuple[int, bool, bool]:
            shared_keywords = hints.intersection(self.tree.get_info(photo).keywords)
            return len(shared_keywords), photo.parent == file.parent, photo.suffix.lower() == path.suffix

        return _select_best(file, candidates, rank_photo)

    def find_scope(self, file: Path) -> Path:
        """Return the nearest ancestor of `file` that has photos in or below it."""
        return next((directory for directory in file.parents if directory in self._by_scope), self.tree.root)

    def list_photos(self, directory: Path) -> list[Path]:
        """Return the photos in or below `directory`."""
        return self._by_scope.get(directory, [])

    def _get_suffix_postings(self, scope: Path) -> _Postings:
        """The scope's photos by each path suffix, and by (directory keyword, None, *suffix)."""
        if scope not in self._by_suffix:
            postings: _Postings = defaultdict(list)
            for photo in self.list_photos(scope):
                parts = tuple(map(fold_text, (*photo.parent.parts[len(self.tree.root.parts) :], photo.stem)))
                for start in range(len(parts)):
                    postings[parts[start:]].append(photo)
                    for keyword in set(self.tree.get_info(photo).keywords):
                        postings[(keyword, None, *parts[start:])].append(photo)
            self._by_suffix[scope] = postings
        return self._by_suffix[scope]


def _get_keys(stem: str) -> tuple[_Key, _Key]:
    """The stem itself, then its keywords, which img_7 and 7_mask share."""
    return fold_text(stem), parse_name(stem).keywords


def _select_best(file: Path, photos: Iterable[Path], rank: Callable[[Path], Any]) -> Path | None:
    ranked = sorted(photos, key=rank, reverse=True)
    if len(ranked) > 1 and rank(ranked[0]) == rank(ranked[1]):
        raise TumambaError(f"{file} matches both {ranked[0]} and {ranked[1]}. Rename or remove one of them.")
    return ranked[0] if ranked else None
