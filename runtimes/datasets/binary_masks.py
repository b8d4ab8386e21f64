"""The rules for a set of masks with one foreground class."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import TumambaError
from .mask_colors import (
    BLACK,
    COLOR_TOLERANCE,
    WHITE,
    Color,
    MaskColors,
    compute_color_distance,
    create_class_count_error,
    is_class_index,
)
from .mask_file import MaskFile, apply_values, format_color

INVERTED = "Inverted masks (a dark foreground on a light background), read accordingly"

_SOFT_COLOR_TOLERANCE = 64
# Tools write a single class as 1, as white or in VOC's first color, and one set may mix them.
_FIRST_CLASS_COLORS = ((1, 1, 1), WHITE, (128, 0, 0))


def resolve_binary_masks(masks: Sequence[MaskColors], is_tongue: bool) -> Iterator[MaskFile]:
    """Decide which of a set's two values is the foreground. Raises TumambaError if the set has more.

    Args:
        masks: Every mask of one set.
        is_tongue: Whether the foreground is a tongue, whose shape shows when a mask is inverted.

    Yields:
        Each mask's annotation.
    """
    for mask in masks:
        if len(mask.colors) > 2:
            raise create_class_count_error(mask.file)
    masks = _resolve_lone_void(masks)
    two_color = [mask for mask in masks if len(mask.colors) == 2]
    counts = Counter(mask.colors for mask in two_color)
    reference = max(two_color, key=lambda mask: (counts[mask.colors], not mask.is_soft), default=None)
    light_corners = [mask for mask in two_color if mask.corner_tone == "light" and not mask.void]
    # A tongue can fill most of a frame, but never lines the whole border around a large hole.
    is_set_inverted = (
        is_tongue
        and 2 * len(light_corners) > len(two_color)
        and any(mask.is_enclosed for mask in light_corners)
    )
    # Any other class can, so there only rare exceptions in a set of painted masks count as inverted.
    may_invert = is_tongue or sum(mask.corner_tone == "dark" for mask in two_color) >= 0.9 * len(two_color)
    for mask in masks:
        tones = [_match_tone(color, mask, reference) for color in mask.colors]
        if len(set(tones)) < len(tones):
            raise _create_mismatch_error(mask, mask.colors[-1], reference)
        is_indexed = all(map(is_class_index, mask.colors))
        is_inverted, ambiguity = is_set_inverted, None
        if mask.corner_tone == ("dark" if is_set_inverted else "light") and not mask.void:
            if mask.is_enclosed and may_invert and (is_tongue or not is_indexed):
                is_inverted = not is_set_inverted
            elif not is_indexed:
                ambiguity = "has the tongue's color in all four corners, so it may be inverted or a close-up"
        values = {
            color: int(is_light != is_inverted) for color, is_light in zip(mask.colors, tones, strict=True)
        }
        if list(values.values()) == [1] and (is_inverted or not is_indexed or not reference):
            ambiguity = "has no background, so it may be all tongue or an inverted empty mask"
        (annotation,) = apply_values([mask], values, 2, (INVERTED,) if is_inverted else ())
        if ambiguity and is_tongue:
            error = f"{mask.file} {ambiguity}. Save it with the tongue as 1 and the rest as 0."
            annotation = replace(annotation, error=error)
        yield annotation


def _resolve_lone_void(masks: Sequence[MaskColors]) -> list[MaskColors]:
    """Decides whether 255 is void in a mask that has no class index beside it."""
    with_void = next((mask for mask in masks if mask.void == WHITE), None)
    has_indices = any(is_class_index(color) and color != BLACK for mask in masks for color in mask.colors)
    resolved = []
    for mask in masks:
        if WHITE in mask.colors and not mask.is_soft:
            if has_indices and re.search("segmentationclass", mask.file.parent.name, re.IGNORECASE):
                mask = MaskColors(mask.file, mask.size, mask.colors[:-1], WHITE)
            elif with_void:
                raise TumambaError(
                    f"255 is void in {with_void.file}, so in {mask.file} it may be void or foreground. "
                    "Save all masks of the set with the same values."
                )
        resolved.append(mask)
    return resolved


def _match_tone(color: Color, mask: MaskColors, reference: MaskColors | None) -> bool:
    """Whether `color` is the lighter of the set's two colors. Raises if it is neither."""
    if reference is None:
        return color != BLACK
    is_soft = mask.is_soft or reference.is_soft
    dark, light = reference.colors

    def is_near(first: Color, second: Color) -> bool:
        if is_class_index(first) and is_class_index(second) and not is_soft:
            return first == second
        return compute_color_distance(first, second) <= (
            _SOFT_COLOR_TOLERANCE if is_soft else COLOR_TOLERANCE
        )

    if color in reference.colors:
        return color == light
    if mask.colors == (BLACK,):
        return False
    is_first_class = is_near(dark, BLACK) and any(is_near(light, first) for first in _FIRST_CLASS_COLORS)
    is_light = is_near(color, light) or (
        is_first_class and any(is_near(color, first) for first in _FIRST_CLASS_COLORS)
    )
    if is_light and is_near(color, dark):
        return color == mask.colors[-1] and len(mask.colors) == 2
    if is_light or is_near(color, dark):
        return is_light
    raise _create_mismatch_error(mask, color, reference)


def _create_mismatch_error(mask: MaskColors, color: Color, reference: MaskColors | None) -> TumambaError:
    assert reference is not None
    return TumambaError(
        f"{mask.file} has the value {format_color(color)}, but {reference.file} has "
        f"{' and '.join(map(format_color, reference.colors))}, so it may be another class. Save all masks of "
        "the set with the same two values, or name the classes in labelmap.txt or class_names.txt."
    )
