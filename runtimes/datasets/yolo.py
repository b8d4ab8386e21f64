"""YOLO's text format: one file for each photo, with a class and a normalized polygon on each line."""

from pathlib import Path

from .photo_index import PhotoIndex
from .shapes import Polygon, Shape, ShapeAnnotation, UnsupportedShape
from .text_files import parse_class_names, read_lines, read_yaml, translate_format_errors


def read_yolo(file: Path, class_names: dict[int, str]) -> ShapeAnnotation:
    """Parse a YOLO label file.

    Args:
        file: The label file.
        class_names: Names by class index. A class without one is labelled with its index.

    Returns:
        The photo's annotation.
    """
    shapes: list[tuple[str, Shape]] = []
    for line_number, line in enumerate(read_lines(file), 1):
        if line.startswith("#"):
            continue
        with translate_format_errors(file, f"YOLO on line {line_number}"):
            index, *fractions = map(float, line.split())
            if not index.is_integer() or not all(-0.5 < fraction < 1.5 for fraction in fractions):
                raise ValueError("expected a class index, then coordinates in 0..1")
            is_box = len(fractions) in (4, 5)
            shape = UnsupportedShape() if is_box else Polygon.from_points(fractions, is_relative=True)
            shapes.append((class_names.get(int(index), str(int(index))), shape))
    return ShapeAnnotation(file, None, tuple(shapes))


def read_class_lists(index: PhotoIndex) -> dict[Path, dict[int, str]]:
    """Read every classes.txt, and every YAML file's `names`.

    Args:
        index: The photos of one root.

    Returns:
        Class names by index, for each directory that a file applies to.
    """
    class_lists = {
        index.find_scope(file): dict(enumerate(read_lines(file)))
        for file in index.tree.list_files(".txt")
        if file.name.lower() == "classes.txt"
    }
    for file in index.tree.list_files(".yaml", ".yml"):
        document = read_yaml(file)
        if isinstance(document, dict) and (names := document.get("names")):
            with translate_format_errors(file, "YOLO YAML"):
                class_lists[index.find_scope(file)] = parse_class_names(names)
    return class_lists
