"""The files under a data set's root, grouped by type and role."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import TumambaError
from ..images.decoding import SUFFIXES
from .names import DirectoryInfo, Role, get_natural_sort_key, parse_directory, parse_name

_IGNORED_PREFIXES = (".", "$", "@", "lost+found", "System Volume", "__MACOSX")


@dataclass(frozen=True)
class Layout:
    """Directories that the user named, which override the roles that directory names imply.

    Each is a path inside the root, or the trailing components of several: "A" matches train/A and test/A.
    """

    images: Path | None = None
    targets: Path | None = None
    """The masks or annotation files, or a restoration set's reference images."""


class FileTree:
    """A listing of one root, in natural order."""

    def __init__(self, root: Path, layout: Layout | None = None) -> None:
        self.root, self.layout = root, layout or Layout()
        self.files: dict[str, list[Path]] = defaultdict(list)
        """By lowercase suffix. All image suffixes share the key "image"."""
        self.directories: dict[Path, DirectoryInfo] = {}
        self.overrides: dict[Path, tuple[Role, Path]] = {}
        """For each directory under a `Layout` directory: its role, and its path without that directory."""
        for directory, names in _walk_directory(root, ()):
            self.directories[directory] = parse_directory(directory.relative_to(root))
            for name in names:
                suffix = os.path.splitext(name)[1].lower()
                self.files["image" if suffix in SUFFIXES else suffix].append(directory / name)
        self._apply_layout()

    def get_info(self, file: Path) -> DirectoryInfo:
        """Return the meaning of the directories that contain `file`."""
        return self.directories[file.parent]

    def list_files(self, *suffixes: str) -> list[Path]:
        """Return the files with any of `suffixes`, outside directories of renderings."""
        files = (file for suffix in suffixes for file in self.files[suffix])
        return [file for file in files if self.get_info(file).role != "rendering"]

    def list_annotation_files(self, suffix: str) -> list[Path]:
        """Return `list_files(suffix)`, limited to `Layout.targets` if that is set."""
        files = self.list_files(suffix)
        return [file for file in files if self._has_role(file, "mask")] if self.layout.targets else files

    def separate_images(self) -> tuple[list[Path], list[Path]]:
        """Classify the images by the names of their directories and files.

        Returns:
            The photos and the masks.
        """
        annotated_stems = {file.with_suffix("") for file in self.list_files(".json", ".txt")}
        images = [(image, self.get_info(image), parse_name(image.stem)) for image in self.list_files("image")]
        photo_keys = {
            (directory.keywords, stem.keywords)
            for _, directory, stem in images
            if stem.role != "mask" and not directory.is_under_masks
        }
        photos, masks = [], []
        for image, directory, stem in images:
            if (directory.keywords, stem.keywords) not in photo_keys:
                is_mask = directory.role == "mask" and image.with_suffix("") not in annotated_stems
                (masks if is_mask else photos).append(image)
            elif "mask" in (directory.role, stem.role):
                masks.append(image)
            elif not directory.is_under_masks:  # BioHit's groundtruth/images are cut-outs of its photos
                photos.append(image)
        if self.layout.images:
            photos = [photo for photo in photos if self._has_role(photo, "photo")]
        if self.layout.targets:
            masks = [mask for mask in masks if self._has_role(mask, "mask")]
        return photos, masks

    def _has_role(self, file: Path, role: Role) -> bool:
        return file.parent in self.overrides and self.overrides[file.parent][0] == role

    def _apply_layout(self) -> None:
        named: tuple[tuple[Role, Path | None], ...] = (
            ("photo", self.layout.images),
            ("mask", self.layout.targets),
        )
        matches: dict[Path, tuple[Role, Path]] = {}
        for role, path in named:
            if path is not None:
                matches |= {directory: (role, prefix) for directory, prefix in self._match_directories(path)}
        for directory, info in self.directories.items() if matches else ():
            if match := next((path for path in (directory, *directory.parents) if path in matches), None):
                role, prefix = matches[match]
                remainder = prefix / directory.relative_to(match)
                self.overrides[directory] = role, remainder
                self.directories[directory] = replace(
                    parse_directory(remainder), role=role, split=info.split, is_under_masks=role == "mask"
                )

    def _match_directories(self, path: Path) -> list[tuple[Path, Path]]:
        """Each directory that `path` names, and the components between the root and `path`."""
        matches = []
        for directory in self.directories:
            parts = directory.relative_to(self.root).parts
            start = len(parts) - len(path.parts)
            if parts[start:] == path.parts and (path.parts or not parts):
                matches.append((directory, Path(*parts[:start])))
        matches = matches or [
            (directory, Path()) for directory in self.directories if directory.resolve() == path.resolve()
        ]
        if not matches:
            raise TumambaError(f"{self.root} contains no directory {path}. Pass one inside the data set.")
        return matches


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[tuple[Path, list[str]]]:
    """Each directory with its files' names. Follows symlinks except in cycles, and skips hidden entries."""
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(_IGNORED_PREFIXES)]
    entries.sort(key=lambda entry: get_natural_sort_key(entry.name))
    yield directory, [entry.name for entry in entries if not entry.is_dir()]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(directory / entry.name, (*ancestors, resolved))
