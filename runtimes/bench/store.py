"""Read, merge and save benchmark results, and recommend a file."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ..bundle.manifest import PRECISIONS, Manifest, parse_versioned, read_manifest
from ..errors import TumambaError
from ..utils.files import open_atomic
from .results import FORMAT_VERSION, RESULTS_NAME, Results, Row

# A lower-precision file is recommended only if it is this much faster, which exceeds timing noise.
MIN_SPEEDUP = 1.05


def read_results(path: Path) -> Results:
    """Read a file that `tumamba bench --json` or the Android app wrote."""
    hint = "Pass a file that `tumamba bench --json` or the Android app wrote."
    if not path.is_file():
        raise TumambaError(f"{path} is not a file. {hint}")
    text = path.read_bytes()
    results = parse_versioned(Results, text, path, FORMAT_VERSION)
    if "rows" not in json.loads(text):
        raise TumambaError(f"{path} contains no results. {hint}")
    return results


def merge_results(parts: Iterable[Results]) -> Results:
    """Join results. A later row replaces an earlier one with the same device, file, backend and threads."""
    devices, rows = {}, {}
    for part in parts:
        devices |= {device.name: device for device in part.devices}
        rows |= {
            (row.device, row.sha256 or row.model, row.file, row.backend, row.threads): row
            for row in part.rows
        }
    names = {row.device for row in rows.values()}
    return Results(devices=[devices[name] for name in devices if name in names], rows=list(rows.values()))


def filter_results(results: Results, manifest: Manifest) -> Results:
    """Keep the rows of the manifest's artifacts, and the PyTorch rows of the same devices."""
    digests = {artifact.sha256 for artifact in manifest.artifacts}
    devices = {row.device for row in results.rows if row.sha256 in digests}
    rows = [
        row for row in results.rows if (row.sha256 in digests if row.is_artifact else row.device in devices)
    ]
    return merge_results([Results(devices=results.devices, rows=rows)])


def read_bundle_results(bundle: Path) -> Results:
    """Read the rows of a bundle's bench.json that were measured on its current artifacts."""
    return filter_results(_read_stored_results(bundle), read_manifest(bundle))


def save_results(bundle: Path, results: Results) -> None:
    """Merge results into a bundle's bench.json. The caller holds the bundle's lock.

    Args:
        bundle: The bundle directory. Stored rows of its earlier artifacts stay in the file.
        results: The new results. Rows of files that are not in the bundle are ignored.
    """
    manifest, stored = read_manifest(bundle), _read_stored_results(bundle)
    added, current_rows = filter_results(results, manifest), filter_results(stored, manifest).rows
    # A PyTorch row has no digest, so an earlier model's would be shown beside the device's new rows.
    devices = {row.device for row in added.rows}
    stored.rows = [x for x in stored.rows if x.is_artifact or x.device not in devices or x in current_rows]
    with open_atomic(bundle / RESULTS_NAME) as stream:
        stream.write(format_json(merge_results([stored, added])).encode())


def _read_stored_results(bundle: Path) -> Results:
    path = bundle / RESULTS_NAME
    # `--json > bench.json` truncates the file before the command starts.
    if not path.exists() or not path.stat().st_size:
        return Results()
    try:
        return read_results(path)
    except TumambaError as error:
        raise TumambaError(f"{error} Or delete it, to start with no results.") from error


def format_json(results: Results) -> str:
    """Encode results as ASCII, which every console encoding can print."""
    return json.dumps(msgspec.to_builtins(results), indent=1)


def group_by_device(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Group rows by device name, in order of first appearance."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.device, []).append(row)
    return groups


def recommend_row(rows: Sequence[Row]) -> Row | None:
    """Return the fastest artifact row that passed its check, or the fastest of all if none was checked."""
    timed = [row for row in rows if row.is_artifact and row.typical_ms is not None]
    required_status = "ok" if any(row.status in ("ok", "wrong") for row in timed) else "unchecked"
    passed = [row for row in timed if row.status == required_status]
    candidates = [
        (row.typical_ms or 0.0, row) for row in [row for row in passed if not row.fell_back] or passed
    ]
    if not candidates:
        return None
    limit_ms = MIN_SPEEDUP * min(ms for ms, _ in candidates)
    ranked = [(_get_precision_rank(row), ms, row) for ms, row in candidates if ms <= limit_ms]
    return min(ranked, key=lambda entry: entry[:2])[2]


def _get_precision_rank(row: Row) -> int:
    return PRECISIONS.index(row.precision) if row.precision in PRECISIONS else 0
