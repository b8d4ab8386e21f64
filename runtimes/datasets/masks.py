"""Mask images. The meaning of their values is decided once for each set of masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import TumambaError
from ..images.color import create_class_palette
from ..utils.workers import map_bounded
from .binary_masks import resolve_binary_masks
from .mask_colors import (
    BLACK,
    VOC_VOID,
    WHITE,
    Color,
    MaskColors,
    inspect_binary_mask,
    inspect_class_mask,
)
from .mask_file import MaskFile, apply_values, format_color
from .names import is_tongue_label, is_void_label, normalize_label, parse_name
from .sample import VOID, ClassSet
from .text_files import read_lines, translate_format_errors

RENUMBERED = "Masks whose values are not class indices, mapped to the classes in ascending order"

_MIN_SET_SIZE = 8


def read_mask_sets(
    files: Sequence[Path], root: Path, classes: ClassSet | None, label_maps: Sequence[Path] = ()
) -> dict[Path, MaskFile]:
    """Decode every mask of a root, and decide which class each value means.

    Args:
        files: The mask images.
        root: The directory that contains them all.
        classes: The model's classes. None for a tongue model.
        label_maps: Files that name the masks' values: CVAT's labelmap.txt and LabelMe's class_names.txt.

    Returns:
        Each file's annotation.
    """
    class_count = classes.count if classes else 2
    inspect_mask = inspect_binary_mask if class_count == 2 else inspect_class_mask
    label_maps_by_directory = {file.parent: file for file in label_maps}
    annotations = {}
    for members in _group_into_sets(list(map_bounded(inspect_mask, files)), root):
        ancestors = [path for path in members[0].file.parents if path in label_maps_by_directory]
        label_map = label_maps_by_directory[ancestors[0]] if ancestors else None
        if label_map and (values := _read_label_map(label_map, members, classes)):
            resolved = apply_values(members, values, class_count)
        elif classes and class_count > 2:
            resolved = _resolve_class_masks(members, classes)
        else:
            resolved = resolve_binary_masks(members, is_tongue=classes is None)
        annotations |= {annotation.file: annotation for annotation in resolved}
    return annotations


def _group_into_sets(masks: Sequence[MaskColors], root: Path) -> list[list[MaskColors]]:
    """One set for each mask directory, across splits. Small ones, such as per-patient ones, are merged."""
    groups: dict[tuple[str, ...], list[MaskColors]] = defaultdict(list)
    for mask in masks:
        key: list[str] = []
        for part in mask.file.parent.relative_to(root).parts:
            name = parse_name(part)
            key.append("" if name.split else part)
            if name.role == "mask":
                break
        groups[tuple(key)].append(mask)
    merged = [mask for group in groups.values() if len(group) < _MIN_SET_SIZE for mask in group]
    return [group for group in groups.values() if len(group) >= _MIN_SET_SIZE] + ([merged] if merged else [])


def _read_label_map(file: Path, masks: Sequence[MaskColors], classes: ClassSet | None) -> dict[Color, int]:
    """Each color's class. Empty unless `file` names every color in `masks`, and the model's classes."""
    rows = [line.split(":") for line in read_lines(file) if not line.startswith("#")]
    void_value = classes.void_value if classes else VOID
    indices = classes.build_index() if classes else {}
    values: dict[Color, int] = {WHITE: void_value, VOC_VOID: void_value}
    palette = create_class_palette(len(rows)).tolist()
    # LabelMe numbers __ignore__ as -1.
    for index, (label, *fields) in enumerate(row for row in rows if row[0] != "__ignore__"):
        if is_void_label(label):
            value = void_value
        elif classes is None or classes.count == 2:
            value = indices.get(normalize_label(label), int(classes is None and is_tongue_label(label)))
        elif (
            value := indices.get(normalize_label(label), 0 if parse_name(label).is_negative else None)
        ) is None:
            continue
        if index == 0 and not parse_name(label).is_negative and not fields:
            return {}  # Without a background entry, line numbers are not mask values.
        with translate_format_errors(file, "label map"):
            color = tuple(map(int, fields[0].split(","))) if fields and fields[0] else tuple(palette[index])
        values |= {(index,) * 3: value, color: value}
    used = {color for mask in masks for color in mask.colors}
    has_foreground = any(values.get(color) not in (None, 0, void_value) for color in used)
    return values if has_foreground and used <= values.keys() else {}


def _resolve_class_masks(masks: Sequence[MaskColors], classes: ClassSet) -> Iterator[MaskFile]:
    palette = create_class_palette(classes.count).tolist()
    values: dict[Color, int] = dict.fromkeys((WHITE, VOC_VOID, (65535,) * 3), classes.void_value)
    values |= {tuple(color): index for index, color in enumerate(palette) if len(set(color)) > 1}
    values |= {(index,) * 3: index for index in range(classes.count)}
    used = {color for mask in masks for color in mask.colors}
    if any(len(set(color)) > 1 for color in used):  # VOC's palette has grays too.
        values |= {tuple(color): index for index, color in enumerate(palette)}
    if used <= values.keys() and used != {BLACK, WHITE}:
        return apply_values(masks, values, classes.count)
    levels = sorted(used if len(used) == classes.count else used - {WHITE})
    if len(levels) == classes.count and all(len(set(level)) == 1 for level in levels):
        values = {WHITE: classes.void_value} | {level: index for index, level in enumerate(levels)}
        return apply_values(masks, values, classes.count, (RENUMBERED,))
    unknown = used - values.keys() or {WHITE}
    file, color = next((mask.file, color) for mask in masks for color in mask.colors if color in unknown)
    raise TumambaError(
        f"{file} has the value {format_color(color)}, but the model's classes are 0 to {classes.count - 1}. "
        "Save the masks as class indices, or name their colors in labelmap.txt."
    )
