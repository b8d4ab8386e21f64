"""Discovery of segmentation samples, and the search over several roots that every task shares."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import NoMasksError, TumambaError
from .names import parse_name
from .pairing import Pairing
from .photo_index import PhotoIndex
from .sample import Annotation, ClassSet, Sample, format_note, is_compatible_size, read_header
from .split_assignment import assign_root_splits, assign_splits
from .tree import FileTree, Layout


def find_samples(
    roots: Sequence[str | Path], classes: ClassSet | None = None, layout: Layout | None = None
) -> list[Sample]:
    """Find the segmentation samples under each root, in any supported layout.

    Args:
        roots: Directories that contain photos and their annotations.
        classes: The model's classes. None reads tongue masks.
        layout: The directories of photos and annotations, if their names do not identify them.

    Returns:
        The samples, in natural order within each root. `audit` names the files that were skipped.
    """
    return search_roots(roots, layout, partial(_find_segmentation_samples, classes=classes))


def find_unlabeled_samples(roots: Sequence[str | Path]) -> list[Sample]:
    """Find the photos under each root with their splits, and read no annotations.

    Args:
        roots: Directories that contain photos. Masks among them are skipped.

    Returns:
        The samples, without ground truth.
    """

    def find_photos(tree: FileTree) -> list[Sample]:
        photos = tree.separate_images()[0] or tree.files["image"]
        splits, notes = assign_splits(PhotoIndex(tree, photos))
        return [Sample(photo, None, splits[photo], tree.root, tuple(notes)) for photo in photos]

    return search_roots(roots, None, find_photos)


def search_roots(
    roots: Sequence[str | Path], layout: Layout | None, find: Callable[[FileTree], list[Sample]]
) -> list[Sample]:
    """Search several roots.

    Args:
        roots: The directories to search.
        layout: Directory overrides for every root.
        find: Returns the samples of one root, which has at least one image.

    Returns:
        The samples. A photo under several roots is listed once.
    """
    paths = list(map(Path, roots))
    samples: dict[Path, Sample] = {}
    for root, root_split in zip(paths, assign_root_splits(paths), strict=True):
        if not root.is_dir():
            state = "is a file" if root.exists() else "does not exist"
            raise TumambaError(f"{root} {state}. Pass the data set's directory.")
        tree = FileTree(root, layout)
        if not tree.files["image"]:
            raise TumambaError(f"{root} has no photos. Pass the data set's directory.")
        resolved = root.resolve()
        for sample in find(tree):
            if root_split and (root_split == "test" or not sample.split):
                sample = replace(sample, split=root_split)
            key = resolved / sample.photo.relative_to(root)
            if key not in samples or (root_split and not samples[key].split):
                samples[key] = sample
    return list(samples.values())


def _find_segmentation_samples(tree: FileTree, classes: ClassSet | None) -> list[Sample]:
    root, (photos, masks) = tree.root, tree.separate_images()
    if not photos:
        raise TumambaError(f"{root} has no photos. Pass the directory that contains photos and their masks.")
    index = PhotoIndex(tree, photos)
    pairing = Pairing(index, masks, classes)
    annotated_directories = {photo.parent for photo in pairing.annotations}
    is_root_negative = parse_name(root.resolve().name).is_negative and not masks
    usable, unpaired, mismatches = [], [], []
    for photo in photos:
        if annotation := pairing.annotations.get(photo):
            mismatch = _describe_size_mismatch(photo, annotation)
            (mismatches if mismatch else usable).append(mismatch or photo)
        elif photo.parent not in annotated_directories and (
            is_root_negative or tree.get_info(photo).is_negative
        ):
            usable.append(photo)
        else:
            unpaired.append(photo)
    if unpaired and not pairing.annotations:
        raise NoMasksError(
            f"Found no mask or outline for {unpaired[0]} or any other photo in {root}. Expected images/ and "
            "masks/ with matching file names, or LabelMe, COCO or YOLO polygons (not boxes)."
            + ("" if classes else " If the photos show no tongue, name their directory no_tongue.")
        )
    if mismatches and len(mismatches) == len(pairing.annotations):
        raise TumambaError(f"No mask has its photo's aspect ratio: {mismatches[0]}. Save each at that size.")
    splits, split_notes = assign_splits(index, pairing.listings)
    notes = (
        *format_note("Unpaired photos with no mask, skipped", unpaired),
        *format_note("Size mismatches, skipped", mismatches),
        *pairing.notes,
        *split_notes,
    )
    return [Sample(photo, pairing.annotations.get(photo), splits[photo], root, notes) for photo in usable]


def _describe_size_mismatch(photo: Path, annotation: Annotation) -> str | None:
    mask_size, (size, orientation) = annotation.size, read_header(photo)
    if mask_size is None or is_compatible_size(mask_size, size, orientation):
        return None
    return f"{annotation.file} is {mask_size[0]}x{mask_size[1]} and {photo.name} is {size[0]}x{size[1]}"
