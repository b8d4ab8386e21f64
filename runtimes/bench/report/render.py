"""Render a bundle's report.html: one file, with no scripts or external resources."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import msgspec

from ...bundle.manifest import REPORT_NAME, Manifest, read_manifest
from ...utils.files import open_atomic
from ..profiling.tree import build_profile_tree
from ..results import Row
from ..store import group_by_device, read_bundle_results, recommend_row
from .charts import compute_axis_limit, create_accuracy_chart

EXPORTING_MACHINE = "the exporting machine"
MAX_OVERLAYS = 12
OVERLAY_SIDE = 480


def write_report(bundle: Path, photos: Sequence[Path] = ()) -> Path:
    """Write a bundle's report from its manifest and bench.json. The caller holds the bundle's lock.

    Args:
        bundle: The bundle directory.
        photos: Photos to embed as overlays. Those of an earlier call are removed, because bundles are shared.

    Returns:
        The report's path.
    """
    manifest, results = read_manifest(bundle), read_bundle_results(bundle)
    devices = {device.name: device for device in results.devices}
    sections = [
        {
            "name": name,
            "device": devices.get(name),
            "rows": rows,
            "best": recommend_row(rows),
            "chart": create_accuracy_chart(rows, manifest),
            "limit_ms": compute_axis_limit(max(row.p99_ms or row.typical_ms or 0 for row in rows)),
        }
        for name, rows in group_by_device(results.rows or _create_export_rows(manifest)).items()
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "format_number": format_number,
        "format_error": lambda value: "–" if value is None else f"{value:.1e}",
    }
    template = environment.from_string(Path(__file__).with_name(REPORT_NAME).read_text(encoding="utf-8"))
    page = template.render(
        manifest=manifest,
        sections=sections,
        build_profile_tree=build_profile_tree,
        benchmarked=bool(results.rows),
        overlays=_render_overlays(bundle, photos[:MAX_OVERLAYS]) if photos else [],
        photo_count=len(photos),
    )
    with open_atomic(bundle / REPORT_NAME) as stream:
        stream.write(page.encode(errors="replace"))
    return bundle / REPORT_NAME


def format_number(value: float | None) -> str:
    """Format `value` to about three significant digits, and None as a dash."""
    return "–" if value is None else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _create_export_rows(manifest: Manifest) -> list[Row]:
    """Convert the latencies that export measured into rows, which are shown until `bench` has run."""
    return [
        msgspec.convert(
            artifact.latency
            | {"device": EXPORTING_MACHINE, "model": manifest.name, "file": artifact.file}
            | {"precision": artifact.precision, "runtime": artifact.target, "backend": "cpu", "threads": 1}
            | {"status": "ok", "error": artifact.verification.error},
            Row,
            strict=False,
        )
        for artifact in manifest.artifacts
        if artifact.latency
    ]


def _render_overlays(bundle: Path, photos: Sequence[Path]) -> list[tuple[str, str]]:
    """Return each photo's name and its overlay as base64 JPEG, re-encoded without EXIF."""
    import numpy as np
    from PIL import Image

    from ...images.decoding import load_photo
    from ...images.encoding import draw_overlay
    from ...tasks.predictor import Segmenter

    segmenter, overlays = Segmenter(bundle), []
    for photo in photos:
        thumbnail, jpeg = Image.fromarray(load_photo(photo, OVERLAY_SIDE)), io.BytesIO()
        thumbnail.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE))
        mask = Image.fromarray(segmenter(photo).mask).resize(thumbnail.size)
        Image.fromarray(draw_overlay(np.array(thumbnail), np.array(mask))).save(jpeg, "JPEG", quality=85)
        overlays.append((photo.name, base64.b64encode(jpeg.getvalue()).decode()))
    return overlays
