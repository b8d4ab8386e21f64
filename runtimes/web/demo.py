"""Assemble the demo page for a model, and write it as a static site."""

import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

from ..bench.artifacts import find_artifacts, select_portable
from ..bundle.manifest import PRECISIONS, to_json
from ..errors import TumambaError, format_parameter
from ..utils.files import open_atomic
from ..utils.locking import lock_directory
from .packages import PACKAGES_BY_TARGET, get_vendor_files
from .server import Files, get_page_files

DEMO_TASKS = ("tongue", "segmentation", "classification")
SITE_INDEX_NAME = ".tumamba-site.json"


def collect_demo_files(model: Path, log: Callable[[str], None]) -> Files:
    """Collect the page, the runtimes and the model's files.

    Args:
        model: A bundle or an artifact.
        log: Receives progress messages.

    Returns:
        The site's files.
    """
    artifacts = [artifact for artifact in find_artifacts(model) if artifact.runtime in PACKAGES_BY_TARGET]
    if not artifacts:
        raise TumambaError(f"{model} has no .onnx or .tflite file. Export with --to onnx or --to litert.")
    artifacts = select_portable(artifacts)
    for artifact in artifacts:
        artifact.verify_digest()
    info = artifacts[0].read_info()
    if info.task not in DEMO_TASKS:
        raise TumambaError(
            f"The demo shows outlines and classes, and {model} has task={info.task}. "
            "Export it with --task segmentation or --task classification."
        )
    # The page opens the first file.
    formats: list[object] = list(itertools.product((*PRECISIONS, None), PACKAGES_BY_TARGET))
    artifacts.sort(key=lambda artifact: formats.index((artifact.precision, artifact.runtime)))
    # File names come from the user, so they are shown as text and never used in a URL.
    model_files: Files = {f"model{index}{x.path.suffix}": x.path for index, x in enumerate(artifacts)}
    fields = ("name", "task", "inputs", "outputs", "tongue", "preprocessing", "labels")
    config = {
        "info": {name: getattr(info, name) for name in fields},
        "artifacts": [
            {
                "url": url,
                "file": artifact.path.name,
                "target": artifact.runtime,
                "precision": artifact.precision,
            }
            for url, artifact in zip(model_files, artifacts, strict=True)
        ],
    }
    vendor_files = get_vendor_files((artifact.runtime for artifact in artifacts), log)
    return get_page_files("demo") | vendor_files | model_files | {"config.json": to_json(config)}


def write_site(files: Files, output_directory: Path) -> None:
    """Write files as a static site, replacing an earlier site in the same directory.

    Args:
        files: The site's files.
        output_directory: The destination. A file in it that this function did not write is never changed.

    Raises:
        TumambaError: Such a file has the name of one of `files`.
    """
    contents = {name: x if isinstance(x, bytes) else x.read_bytes() for name, x in files.items()}
    digests = {name: _compute_digest(content) for name, content in contents.items()}
    with lock_directory(output_directory):
        index_path = output_directory / SITE_INDEX_NAME
        previous = _read_site_index(index_path)
        # Listed from disk, so that an edited index cannot name a file outside the directory.
        existing = {
            name: _compute_digest(path.read_bytes())
            for path in output_directory.rglob("*")
            if (name := path.relative_to(output_directory).as_posix()) in previous | digests
            and path.is_file()
        }
        for name in existing.keys() & digests.keys():
            if existing[name] not in (digests[name], previous.get(name)):
                raise TumambaError(
                    f"Refusing to overwrite {output_directory / name}: tumamba did not write its content. "
                    f"Move it, or pass another {format_parameter('out')}."
                )
        for name in existing.keys() - digests.keys():
            if existing[name] == previous[name]:
                (output_directory / name).unlink()
        for name, content in (contents | {SITE_INDEX_NAME: json.dumps(digests).encode()}).items():
            with open_atomic(output_directory / name) as stream:
                stream.write(content)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_site_index(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
