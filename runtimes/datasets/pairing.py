"""Pairing of the photos under a root with their segmentation annotations."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import TumambaError
from .coco import read_coco
from .labelme import read_labelme
from .masks import read_mask_sets
from .names import parse_name
from .photo_index import PhotoIndex
from .sample import Annotation, ClassSet, format_note
from .shapes import ShapeAnnotation, assign_classes
from .split_lists import Listing, is_split_list
from .split_names import Split
from .text_files import read_json
from .yolo import read_class_lists, read_yolo

_LABEL_MAP_NAMES = ("labelmap.txt", "class_names.txt", "classes.txt")


class Pairing:
    """The annotations of one root. A photo takes the first that it has of: a mask, LabelMe, COCO, YOLO."""

    def __init__(self, index: PhotoIndex, masks: Sequence[Path], classes: ClassSet | None) -> None:
        self.index, self.tree, self.classes = index, index.tree, classes
        self.annotations: dict[Path, Annotation] = {}
        self.listings: list[Listing] = []
        """The splits that the names of COCO files give."""
        self.notes: list[str] = []
        self._orphans: list[object] = []
        self._redundant_files: dict[Path, None] = {}
        self._add_masks(masks)
        self._add_json_files()
        self._add_yolo_files()
        self.notes += format_note("Unpaired annotations with no photo", self._orphans)
        self.notes += format_note("Ignored, as the photo has another annotation", list(self._redundant_files))

    def _pair_files(self, files: Iterable[Path]) -> dict[Path, Path]:
        """The file of each photo that has no annotation yet."""
        pairs: dict[Path, Path] = {}
        matches = self._reject_coincidences({file: self.index.find_by_stem(file) for file in files})
        for file, photo in matches.items():
            if photo is None:
                if file.suffix.lower() != ".txt" or self.tree.get_info(file).role == "mask":
                    self._orphans.append(file)
            elif photo in self.annotations:
                self._redundant_files[file] = None
            elif pairs.setdefault(photo, file) != file:
                raise _create_duplicate_error(photo, pairs[photo], file)
        return pairs

    def _reject_coincidences(self, matches: dict[Path, Path | None]) -> dict[Path, Path | None]:
        """Drops each match with a photo that only shares its stem, in an unrelated directory."""
        get_info = self.tree.get_info
        pairs = {file: photo for file, photo in matches.items() if photo}
        distant = {
            file: photo
            for file, photo in pairs.items()
            if get_info(file).keywords != get_info(photo).keywords
        }
        has_own_photos = {file.parent for file in pairs.keys() - distant.keys()}
        match_counts = Counter(photo.parent for photo in pairs.values())
        photo_counts = Counter(photo.parent for photo in self.index.photos)
        for file, photo in distant.items():
            info = get_info(photo)
            is_rare = 2 * match_counts[photo.parent] < photo_counts[photo.parent]
            # negative/ may be a diagnosis, but no_tongue/ is explicit.
            if (info.is_negative and "tongue" in "".join(info.keywords)) or (
                is_rare and (info.is_negative or file.parent in has_own_photos)
            ):
                matches[file] = None
        return matches

    def _add_masks(self, masks: Sequence[Path]) -> None:
        pairs = self._pair_files(masks)
        label_maps = [file for file in self.tree.list_files(".txt") if file.name.lower() in _LABEL_MAP_NAMES]
        annotations = read_mask_sets(list(pairs.values()), self.tree.root, self.classes, label_maps)
        self.annotations |= {photo: annotations[file] for photo, file in pairs.items()}

    def _add_json_files(self) -> None:
        labelme: dict[Path, ShapeAnnotation] = {}
        coco: dict[Path, dict[str, Any]] = {}
        for file in self.tree.list_annotation_files(".json"):
            document = read_json(file)
            if isinstance(document, dict) and "shapes" in document:
                labelme[file] = read_labelme(file, document)
            elif isinstance(document, dict) and "images" in document and "annotations" in document:
                coco[file] = document
        self._add_shapes({photo: labelme[file] for photo, file in self._pair_files(labelme).items()})
        self._add_coco_documents(coco)

    def _add_coco_documents(self, documents: Mapping[Path, dict[str, Any]]) -> None:
        annotations: dict[Path, ShapeAnnotation] = {}
        for file, document in documents.items():
            split: Split | None = parse_name(file.stem).split
            directory_split = self.tree.get_info(file).split
            for name, annotation in read_coco(file, document):
                if (photo := self.index.find_by_reference(name, file)) is None:
                    self._orphans.append(f"{name} in {file}")
                    continue
                if split:
                    self.listings.append(Listing(photo, split, file))
                elif directory_split and directory_split != self.tree.get_info(photo).split:
                    self.listings.append(Listing(photo, directory_split, file))
                if photo in self.annotations:
                    self._redundant_files[file] = None
                elif annotations.setdefault(photo, annotation).shapes != annotation.shapes:
                    raise _create_duplicate_error(photo, annotations[photo].file, file)
        self._add_shapes(annotations)

    def _add_yolo_files(self) -> None:
        pairs = self._pair_files(
            file
            for file in self.tree.list_annotation_files(".txt")
            if file.name.lower() not in _LABEL_MAP_NAMES and not is_split_list(file)
        )
        class_lists = read_class_lists(self.index) if pairs else {}
        annotations = {}
        for photo, file in pairs.items():
            class_names = next((class_lists[path] for path in photo.parents if path in class_lists), {})
            annotations[photo] = read_yolo(file, class_names)
        self._add_shapes(annotations)

    def _add_shapes(self, annotations: Mapping[Path, ShapeAnnotation]) -> None:
        assigned, notes = assign_classes(annotations, self.classes)
        self.annotations |= assigned
        self.notes += notes


def _create_duplicate_error(photo: Path, first: Path, second: Path) -> TumambaError:
    return TumambaError(f"{photo} has two annotations, {first} and {second}. Remove one of them.")
