"""Files that assign photos to splits: lists, tables, JSON mappings and YOLO's YAML."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ..errors import TumambaError
from ..images.decoding import SUFFIXES
from .names import parse_name
from .photo_index import PhotoIndex
from .split_names import Split, fold_text
from .text_files import read_json, read_lines, read_text, read_yaml, translate_format_errors

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
_NOT_A_LIST = re.compile(r"logs?|notes?|readme|results?|metrics?|scores?|history|loss|predictions?")
_SPLIT_FILE = re.compile(r"split|partition|划分", re.IGNORECASE)
_YOLO_LINE = re.compile(r"\d+(\s+[-+.\deE]+){4,}")
_SPLIT_COLUMN = re.compile(r"(data.?)?(split|set)|subset|partition|usage|phase|stage|mode|划分|数据集")
_PHOTO_COLUMN = re.compile(r"(image|img|photo|file)?[ _-]?(name|path|id)?(?<=\w)s?|文件名?|图片名?|图像名?")
_IMAGE_PATH = re.compile(rf".+?(?:{'|'.join(map(re.escape, SUFFIXES))})(?=$|[\s,;])", re.IGNORECASE)


class Listing(NamedTuple):
    """One mention of a photo in a file that assigns splits."""

    photo: Path
    split: Split
    file: Path


class SplitLists:
    """Every listing under one root."""

    def __init__(self, index: PhotoIndex) -> None:
        self.index = index
        self.listings: list[Listing] = []
        self.missing: list[str] = []
        """The entries that match no photo."""
        tree = index.tree
        files = tree.list_files(*_LIST_SUFFIXES)
        # VOC has other lists for detection, in a sibling of ImageSets/Segmentation.
        voc_roots = {file.parent.parent for file in files if fold_text(file.parent.name) == "segmentation"}
        for file in files:
            if file.parent.parent in voc_roots and fold_text(file.parent.name) != "segmentation":
                continue
            if is_split_list(file):
                self._read_list(file, parse_name(file.stem).split)
            elif file.suffix.lower() in (".csv", ".tsv") or _SPLIT_FILE.search(file.stem):
                self._read_list(file, None)
        for file in tree.list_files(".json"):
            if _has_list_name(file) or _SPLIT_FILE.search(file.stem):
                self._read_document(file, read_json(file))
        for file in tree.list_files(".yaml", ".yml"):
            if re.search(r"^(train|val|test)\w*\s*:", read_text(file, "replace"), re.MULTILINE):
                self._read_document(file, read_yaml(file))

    def _add_listing(self, references: list[str], split: Split, file: Path) -> None:
        """Lists the photo of the first reference that matches one."""
        for reference in references:
            if photo := self.index.find_by_reference(reference, file):
                self.listings.append(Listing(photo, split, file))
                return
        if "\ufffd" in references[0]:
            raise TumambaError(f"{file} is not UTF-8 text. Save it as UTF-8.")
        self.missing.append(f"{references[0]} in {file}")

    def _read_list(self, file: Path, file_split: Split | None) -> None:
        # A table that is no list may be in any encoding.
        lines = [line for line in read_lines(file, "replace") if not line.startswith("#")]
        delimiter = max(",;\t", key="".join(lines[:20]).count)
        photo_column, split_column = 0, None
        has_header, listing_count, unknown_values = False, len(self.listings), []
        for line in lines:
            with translate_format_errors(file, "CSV"):
                fields = _split_fields(line, delimiter)
            if not has_header and (columns := _parse_header(fields)):
                has_header, (photo_column, split_column) = True, columns
                continue
            split = file_split
            if split_column is not None and split_column < len(fields):
                split = parse_name(fields[split_column]).split or file_split
                if fields[split_column] and not split:
                    unknown_values.append(fields[split_column])
            elif not split and _SPLIT_FILE.search(file.stem):
                split = parse_name(re.split(r"[\s,;]+", line)[-1]).exact_split
            if split and any(fields):
                # The photo precedes its mask or class, and its path may contain spaces.
                paths = [match[0] for field in fields if (match := _IMAGE_PATH.match(field))]
                name = fields[min(photo_column, len(fields) - 1)]
                self._add_listing([*paths[:1], line, name, *name.split()[:1]], split, file)
        if unknown_values and len(self.listings) > listing_count:
            raise TumambaError(
                f"{file} has the unknown split {unknown_values[0]!r}. Use train, val, test or an empty cell."
            )

    def _read_document(self, file: Path, document: Any) -> None:
        if isinstance(document, list):
            document = {file.stem: document}
        if not isinstance(document, dict):
            return
        # `val` may repeat `train`'s directory, which then splits nothing.
        use_counts = Counter(value for value in document.values() if isinstance(value, str))
        for key, value in document.items():
            if split := parse_name(str(key)).exact_split:
                if not isinstance(value, str) or use_counts[value] == 1:
                    for reference in _iterate_references(value):
                        self._read_reference(reference, split, file)
            elif (
                isinstance(value, str)
                and _SPLIT_FILE.search(file.stem)
                and (split := parse_name(value).exact_split)
            ):
                self._add_listing([str(key)], split, file)

    def _read_reference(self, reference: str, split: Split, file: Path) -> None:
        """`reference` is a photo or, as in YOLO's YAML, a directory or a list file."""
        path = file.parent.joinpath(*PureWindowsPath(reference).parts)
        if photos := self.index.list_photos(path):
            # `val: images/train` and `test: images/val` reuse a directory, whose own name then decides.
            if not self.index.tree.get_info(photos[0]).split:
                self.listings += [Listing(photo, split, file) for photo in photos]
        elif path.suffix.lower() in _LIST_SUFFIXES and path.is_file():
            if not parse_name(path.stem).split and path.parent in self.index.tree.directories:
                self._read_list(path, split)
        elif file.suffix.lower() == ".json" or path.suffix.lower() in SUFFIXES:
            self._add_listing([reference], split, file)


def is_split_list(file: Path) -> bool:
    """Return whether a text file lists the photos of one split, and is not a log or a YOLO label file."""
    if not _has_list_name(file):
        return False
    lines = read_lines(file, "replace")
    return bool(lines) and not any(map(_YOLO_LINE.fullmatch, lines))


def _has_list_name(file: Path) -> bool:
    name = parse_name(file.stem)
    return name.split is not None and not any(map(_NOT_A_LIST.fullmatch, name.keywords))


def _split_fields(line: str, delimiter: str) -> list[str]:
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error as error:
        raise ValueError(error) from error


def _parse_header(fields: list[str]) -> tuple[int, int | None] | None:
    """The photo column and the split column, if `fields` is a header row."""
    names = [fold_text(field) for field in fields]
    photo_columns = [index for index, name in enumerate(names) if name and _PHOTO_COLUMN.fullmatch(name)]
    split_columns = [index for index, name in enumerate(names) if _SPLIT_COLUMN.fullmatch(name)]
    if not (photo_columns or split_columns):
        return None
    photo_column = min(photo_columns, key=lambda index: names[index] == "id", default=0)
    return photo_column, next(iter(split_columns), None)


def _iterate_references(value: Any) -> Iterator[str]:
    """The photo of each item: a name, a [photo, mask] pair, or a record with a photo field."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            columns = _parse_header(list(map(str, item)))
            item = list(item.values())[columns[0]] if columns else None
        elif isinstance(item, list):
            item = next(iter(item), None)
        if isinstance(item, str | int) and item != "":
            yield str(item)
