"""Classification data sets: one directory for each class, optionally inside or around split directories."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..errors import NoMasksError, TumambaError
from .finding import search_roots
from .names import normalize_label, parse_directory, parse_name
from .photo_index import PhotoIndex
from .sample import ClassSet, Sample, format_note
from .split_assignment import assign_splits
from .tree import FileTree, Layout


def find_class_samples(
    roots: Sequence[str | Path], classes: ClassSet, layout: Layout | None = None
) -> list[Sample]:
    """Find the classification samples under each root.

    Args:
        roots: Directories that contain class directories. With class names, a class directory itself.
        classes: The model's classes. Without names, directories are numbered as in ImageFolder.
        layout: `images` is the directory that contains the class directories.

    Returns:
        The samples, each with its `class_index`.
    """
    return search_roots(roots, layout, partial(_find_samples, classes=classes))


def _find_samples(tree: FileTree, classes: ClassSet) -> list[Sample]:
    indices = _build_name_index(classes)
    directories = dict.fromkeys(image.parent for image in tree.files["image"])
    if tree.layout.images:
        paths = {path: tree.overrides[path][1].parts for path in directories if path in tree.overrides}
    else:
        paths = {path: path.relative_to(tree.root).parts for path in directories}
    # Components that every photo shares, such as images/, are not classes.
    while len({parts[:1] for parts in paths.values()}) == 1 and all(
        len(parts) > 1 for parts in paths.values()
    ):
        if normalize_label(next(iter(paths.values()))[0]) in indices:
            break
        paths = {path: parts[1:] for path, parts in paths.items()}
    root_name = tree.root.resolve().name
    positions = {path: _find_class_position(parts, indices) for path, parts in paths.items()}
    names = {path: paths[path][position] for path, position in positions.items() if position is not None}
    if normalize_label(root_name) in indices and indices.keys().isdisjoint(
        map(normalize_label, names.values())
    ):
        names, positions = dict.fromkeys(paths, root_name), dict.fromkeys(paths, -1)
    class_indices = _assign_indices(tree.root, names, classes, indices)

    photos, directory_splits, unlabeled, masks = [], {}, [], []
    for image in tree.files["image"]:
        if image.parent not in paths:
            continue
        parts, position = paths[image.parent], positions[image.parent]
        if position is None:
            unlabeled.append(image)
        elif parse_directory(Path(*parts[position + 1 :])).role in ("mask", "rendering"):
            masks.append(image)
        else:
            photos.append(image)
            # A class may be named "train" or "test tube".
            other_parts = list(image.parent.relative_to(tree.root).parts)
            if position >= 0:
                del other_parts[len(other_parts) - len(parts) + position]
            directory_splits[image] = parse_directory(Path(*other_parts)).split
    splits, notes = assign_splits(PhotoIndex(tree, photos), directory_splits=directory_splits)
    notes += format_note("Photos outside any class directory, skipped", unlabeled)
    notes += format_note("Masks and renderings, skipped", masks, limit=3)
    shared_notes = tuple(notes)
    return [
        Sample(photo, None, splits[photo], tree.root, shared_notes, class_indices[names[photo.parent]])
        for photo in photos
    ]


def _build_name_index(classes: ClassSet) -> dict[str, int]:
    """Also indexes the unique aliases in a name such as "n01440764 tench, Tinca tinca"."""
    aliases = [
        (normalize_label(alias), index)
        for index, name in enumerate(classes.names)
        for alias in {
            *name.split(","),
            *(name.split(",")[0].split(maxsplit=1) if name[1:9].isdigit() else ()),
        }
    ]
    counts = Counter(alias for alias, _ in aliases)
    return {alias: index for alias, index in aliases if counts[alias] == 1} | classes.build_index()


def _find_class_position(parts: tuple[str, ...], indices: dict[str, int]) -> int | None:
    """The index of the component that names the class. A split's name counts only as the last component."""
    candidates = [
        position
        for position, part in enumerate(parts)
        if not parse_name(part).split
        or (normalize_label(part) in indices and not parse_name(part).exact_split)
        or (position == len(parts) - 1 and (normalize_label(part) in indices or position > 0))
        or (position == len(parts) - 1 and not parse_name(part).exact_split)
    ]
    known = [position for position in candidates if normalize_label(parts[position]) in indices]
    return next(iter(known or candidates), None)


def _assign_indices(
    root: Path, names: dict[Path, str], classes: ClassSet, indices: dict[str, int]
) -> dict[str, int]:
    distinct = sorted(set(names.values()))
    assigned = {name: indices[normalize_label(name)] for name in distinct if normalize_label(name) in indices}
    if assigned:
        for directory, name in names.items():
            if name not in assigned:
                raise TumambaError(
                    f"{directory} matches none of the model's labels, such as {classes.names[0]!r}. "
                    "Rename it, or pass the other class directories one by one."
                )
        return assigned
    by_order = {name: index for index, name in enumerate(distinct)} if len(distinct) == classes.count else {}
    if distinct and all(name.isdecimal() and int(name) < classes.count for name in distinct):
        by_number = {name: int(name) for name in distinct}
        if by_order and by_order != by_number and not classes.names:
            raise TumambaError(
                f"The class directories in {root} are ambiguous: 10 may be class 10, or class "
                f"{by_order.get('10', 2)} in ImageFolder's alphabetical order. "
                "Export the model with its labels."
            )
        return by_number
    if by_order and not classes.names:
        return by_order
    hint = (
        f"Name each after one of the model's labels, such as {classes.names[0]!r}."
        if classes.names
        else "Provide one directory for each class, or export the model with its labels."
    )
    raise NoMasksError(
        f"The {len(distinct)} class directories in {root} do not match the model's "
        f"{classes.count} classes. {hint}"
    )
