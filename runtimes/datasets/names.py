"""Parsing of the names of directories, files and labels."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import Literal

from .split_names import GENERIC_WORDS, Split, find_split, fold_text, tokenize_name

Role = Literal["photo", "mask", "rendering"]
"""What a directory contains. A rendering is a visualization of a mask."""

# Chinese has no word separators, so its terms are replaced by English words before tokenization.
_CHINESE_TERMS = {
    "images": "图片|图像|原图|照片|原始|圖片|圖像|原圖",
    "masks": "掩码|掩膜|掩模|蒙版|遮罩|标签|标注|真值|標籤|標註",
    "seg": "分割",
    "notongue": "无舌头?|没有舌头|無舌",
    "negatives": "负样本",
    "background": "背景",
}
_PHOTO = r"(jpeg)?images?|imgs?|photos?|pics?|pictures?|datasets?|raw|originals?|inputs?"
_MASK = (
    r"masks?|gts?|ground|truths?|groundtruths?|labels?|anns?|annot|annotations?|targets?"
    r"|segmentationclass(png|aug)?"
)
_WEAK_MASK = r"segs?|segmentations?"
_RENDERING = r"segmentationobject.*|.*visuali[sz]ations?|viz|vis|overlays?|cutouts?|macosx"
_ROLES_BY_PRIORITY: tuple[tuple[Role, re.Pattern[str]], ...] = (
    ("rendering", re.compile(_RENDERING)),
    ("mask", re.compile(_MASK)),
    ("photo", re.compile(_PHOTO)),
    ("mask", re.compile(_WEAK_MASK)),
)
_STOP_WORD = re.compile(rf"{_PHOTO}|{_MASK}|{_WEAK_MASK}|dir|sets?|jsons?|txts?|pngs?|jpe?gs?|bmp")
_SPLIT_STOP_WORD = re.compile(GENERIC_WORDS)
_NO_TONGUE = re.compile(r"(no|non|not|without)tongues?|neg|negatives?(samples?)?|backgrounds?|bg|empty")
_TONGUE = re.compile(r"tongue|舌|shetou")


@dataclass(frozen=True)
class NameInfo:
    """The meaning of one directory name, file stem or label."""

    role: Role | None
    keywords: tuple[str, ...]
    """The words other than stop words: train_images and train_masks both give ("train",)."""
    split: Split | None
    is_negative: bool
    """The name means that no tongue is shown."""

    @property
    def exact_split(self) -> Split | None:
        """The split, if the name has no other keyword than a number: test_data, but not blood_test."""
        words = [word for word in self.keywords if not word.isdigit()]
        return self.split if words == [self.split] else None


@dataclass(frozen=True)
class DirectoryInfo:
    """The combined meaning of the directory names between a root and a file. The innermost name wins."""

    role: Role | None
    keywords: tuple[str, ...]
    split: Split | None
    is_negative: bool
    is_under_masks: bool


@lru_cache(maxsize=4096)
def parse_name(name: str) -> NameInfo:
    """Parse a directory's name, a file's stem or a label.

    Args:
        name: The text, in any letter case.

    Returns:
        Its role, keywords and split.
    """
    if not name.isascii():
        for english, chinese in _CHINESE_TERMS.items():
            name = re.sub(chinese, f" {english} ", name)
    words = tokenize_name(name)
    role: Role | None = next(
        (role for role, pattern in _ROLES_BY_PRIORITY if any(map(pattern.fullmatch, words))), None
    )
    split = find_split(words)
    keywords = tuple(
        word
        for word in words
        if not (_STOP_WORD.fullmatch(word) or (split and _SPLIT_STOP_WORD.fullmatch(word)))
    )
    return NameInfo(role, keywords, split, bool(_NO_TONGUE.fullmatch("".join(keywords))))


@lru_cache(maxsize=4096)
def parse_directory(directory: PurePath) -> DirectoryInfo:
    """Parse every component of a path.

    Args:
        directory: A path relative to the data set's root.

    Returns:
        The combined role, keywords and split.
    """
    names = [parse_name(part) for part in reversed(directory.parts)]
    roles: list[Role] = [name.role for name in names if name.role]
    splits: list[Split | None] = [*(name.exact_split for name in names), *(name.split for name in names)]
    return DirectoryInfo(
        role="rendering" if "rendering" in roles else roles[0] if roles else None,
        # COCO's year is dropped, so that val2017/ pairs with val/.
        keywords=tuple(
            word
            for name in names
            for word in name.keywords
            if not (name.exact_split and re.fullmatch(r"20\d\d", word))
        ),
        split=next((split for split in splits if split), None),
        is_negative=any(name.is_negative for name in names),
        is_under_masks="mask" in roles,
    )


def is_tongue_label(label: str) -> bool:
    """Return whether a class label names the tongue."""
    return bool(_TONGUE.search(fold_text(label))) and not parse_name(label).is_negative


def is_void_label(label: str) -> bool:
    """Return whether a class label marks pixels that are neither trained on nor scored."""
    return normalize_label(label) in ("ignore", "void")


def normalize_label(label: str) -> str:
    """Return a form of a class label that ignores letter case, and underscores in place of spaces."""
    return " ".join(fold_text(label).replace("_", " ").split())


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts 2.jpg before 10.jpg."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
