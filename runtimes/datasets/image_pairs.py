"""Restoration data sets: degraded inputs and their reference images, paired by name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..errors import NoMasksError, TumambaError, format_parameter
from .finding import search_roots
from .names import parse_name
from .photo_index import PhotoIndex
from .sample import Sample, format_note, read_header
from .split_assignment import assign_splits
from .split_names import tokenize_name
from .tree import FileTree, Layout

_INPUT = re.compile(
    r"inputs?|l[qr](bic)?(x\d)?|low(res)?|nois[ey]|blur(ry|red)?|degraded|corrupted|haz[ey]|rainy?|sources?|输入"
)
_TARGET = re.compile(
    r"targets?|gts?|gtmod\d+|ground|truths?|groundtruths?|h[qr]|high(res)?|clean|clear|sharp|norain|refs?"
    r"|references?|originals?|labels?|目标|真值"
)
_NEUTRAL = re.compile(r"bicubic|unknown|x\d|res|resolution|quality|images?|imgs?|photos?")


def find_image_pairs(roots: Sequence[str | Path], scale: int, layout: Layout | None = None) -> list[Sample]:
    """Find the restoration samples under each root.

    Args:
        roots: Directories that contain an input directory and a target directory, such as lr/ and hr/.
        scale: The ratio of the model's output size to its input size.
        layout: The two directories, if their names do not identify them.

    Returns:
        The samples, each with its `target`.
    """
    return search_roots(roots, layout, partial(_find_samples, scale=scale))


def _find_samples(tree: FileTree, scale: int) -> list[Sample]:
    inputs, targets = _separate_images(tree)
    by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for target in targets:
        by_key[_get_key(tree, target)].append(target)
    pairs, unpaired, mismatches = {}, [], []
    for photo in inputs:
        matches = by_key.get(_get_key(tree, photo), [])
        if len(matches) > 1:
            raise TumambaError(
                f"{photo} matches both {matches[0]} and {matches[1]}. Remove one, or name the target "
                f"directory with {format_parameter('layout', flag='--targets')}."
            )
        if not matches:
            unpaired.append(photo)
            continue
        size, target_size = read_header(photo)[0], read_header(matches[0])[0]
        # Downscaling drops the remainder of a target's side.
        if size == (target_size[0] // scale, target_size[1] // scale):
            pairs[photo] = matches[0]
        else:
            mismatches.append(
                f"{photo} is {size[0]}x{size[1]} and {matches[0]} {target_size[0]}x{target_size[1]}"
            )
    if mismatches and not pairs:
        raise TumambaError(f"No target is {scale} times the size of its input: {mismatches[0]}.")
    if not pairs:
        raise NoMasksError(
            f"Found no pairs of images in {tree.root}. Expected directories such as input/ and target/ with "
            f"matching file names. Name others with "
            f"{format_parameter('layout', flag='--images and --targets')}."
        )
    splits, notes = assign_splits(PhotoIndex(tree, list(pairs)))
    notes += format_note("Inputs with no target, skipped", unpaired)
    notes += format_note(f"Size mismatches at scale {scale}, skipped", mismatches)
    shared_notes = tuple(notes)
    return [
        Sample(photo, None, splits[photo], tree.root, shared_notes, target=pairs[photo]) for photo in pairs
    ]


def _separate_images(tree: FileTree) -> tuple[list[Path], list[Path]]:
    """The inputs and the targets. If names identify only one of the two, the other images are the rest."""
    by_role: dict[str | None, list[Path]] = defaultdict(list)
    for image in tree.files["image"]:
        if image.parent in tree.overrides:
            by_role["input" if tree.overrides[image.parent][0] == "photo" else "target"].append(image)
            continue
        names = (*reversed(image.parent.relative_to(tree.root).parts), image.stem)
        role = next(filter(None, map(_find_role, names)), None)
        is_overridden = tree.layout.images if role == "input" else tree.layout.targets
        by_role[None if is_overridden else role].append(image)
    return by_role["input"] or by_role[None], by_role["target"] or (by_role[None] if by_role["input"] else [])


def _find_role(name: str) -> str | None:
    words = tokenize_name(name)
    if any(map(_TARGET.fullmatch, words)):
        return "target"
    return "input" if any(map(_INPUT.fullmatch, words)) else None


def _get_key(tree: FileTree, image: Path) -> tuple[str, ...]:
    """The words that an input shares with its target: DIV2K_LR/X2/0001x2 and DIV2K_HR/0001 have one key."""
    override = tree.overrides.get(image.parent)
    directory = override[1] if override else image.parent.relative_to(tree.root)
    names = (*directory.parts, re.sub(r"(?<=\d)x\d$", "", image.stem))
    return tuple(
        word
        for name in names
        for word in parse_name(name).keywords
        if not any(pattern.fullmatch(word) for pattern in (_INPUT, _TARGET, _NEUTRAL))
    )
