"""Reading of text, JSON and YAML files, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import TumambaError


@contextmanager
def translate_format_errors(file: Path, format_name: str) -> Iterator[None]:
    """Translate the exceptions that malformed content causes in the block to a TumambaError.

    Args:
        file: The file being parsed.
        format_name: Its expected format, for the message.
    """
    try:
        yield
    except UnicodeError as error:
        raise TumambaError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise TumambaError(f"{file} is not valid {format_name} ({cause}). Export it again.") from error


def read_text(file: Path, errors: str = "strict") -> str:
    """Read a UTF-8 or UTF-16 file, with or without a byte-order mark. `errors` is `bytes.decode`'s."""
    content = file.read_bytes()
    with translate_format_errors(file, "text"):
        return content.decode(json.detect_encoding(content), errors)


def read_lines(file: Path, errors: str = "strict") -> list[str]:
    """Return the stripped, non-empty lines of `read_text`'s result."""
    return [line.strip() for line in read_text(file, errors).splitlines() if line.strip()]


def read_json(file: Path) -> Any:
    """Return a JSON file's document."""
    with translate_format_errors(file, "JSON"):
        return json.loads(file.read_bytes())


def read_yaml(file: Path) -> Any:
    """Return a YAML file's document, with every scalar as a string, so that a class may be named `no`."""
    import yaml

    with translate_format_errors(file, "YAML"):
        try:
            return yaml.load(file.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(str(error)) from error


def read_labels(path: str | Path) -> list[str]:
    """Read a model's class names.

    Args:
        path: A text file with one name a line, or a JSON or YAML file with a list, an index-to-name mapping
            or a name-to-index mapping, at the top level or under `names` or `id2label`.

    Returns:
        The names, by class index.
    """
    file = Path(path)
    if not file.is_file():
        raise TumambaError(f"Labels file {file} does not exist. Pass a file with one class name a line.")
    reader = {".json": read_json, ".yaml": read_yaml, ".yml": read_yaml}.get(file.suffix.lower(), read_lines)
    document = reader(file)
    with translate_format_errors(file, "class names"):
        if isinstance(document, dict):
            document = document.get("names") or document.get("id2label") or document
        names = parse_class_names(document)
        if not names or sorted(names) != list(range(len(names))):
            raise ValueError("expected one name for each index from 0")
        return [names[index] for index in range(len(names))]


def parse_class_names(document: Any) -> dict[int, str]:
    """Convert a list of names, or a mapping between indices and names, to names by index."""
    if isinstance(document, list):
        pairs = enumerate(document)
    elif all(str(key).isdigit() for key in document):
        pairs = document.items()
    else:
        pairs = ((index, name) for name, index in document.items())
    # torchvision's and Keras's ImageNet index maps to [synset, name].
    return {int(index): " ".join(name) if isinstance(name, list) else str(name) for index, name in pairs}
