import base64
import io
import re

import numpy as np
import pytest
from bench_bundles import write_bundle
from PIL import Image

from tumamba.runtimes.bench.report.charts import create_accuracy_chart
from tumamba.runtimes.bench.report.render import write_report
from tumamba.runtimes.bench.results import Baseline, Device, Results, Row, Window
from tumamba.runtimes.bench.store import save_results
from tumamba.runtimes.bundle.manifest import Score, read_manifest, to_json

MARKUP = '"><script>{{ 6 * 7 }}舌'
FILES = ["model.fp32.onnx", "model.int8.onnx"]


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle", FILES, name=MARKUP)


def create_rows(bundle, *changes):
    defaults = {"device": "d", "model": "m", "runtime": "onnx", "backend": "cpu", "status": "ok"}
    artifacts = read_manifest(bundle).artifacts
    return [
        Row(**defaults | {"file": artifact.file, "sha256": artifact.sha256} | change)
        for artifact, change in zip(artifacts, changes, strict=True)
    ]


def render_page(bundle, photos=()):
    return write_report(bundle, photos).read_text(encoding="utf-8")


def test_report_without_results_shows_verification(bundle):
    text = render_page(bundle)
    for fragment in (
        *FILES,
        "run natively",
        "3.0e-07 against the reference loop",
        "chunked",
        "tumamba bench",
        "<b>model.fp32.onnx</b>",
        "1.00 ms",
    ):
        assert fragment in text
    assert not re.search(r"<script|<link|<img|https?:", text) and str(bundle) not in text


def test_recommendation_and_escaping(bundle):
    extras = {
        "baseline": Baseline(model=MARKUP, p50_ms=8, ratio=2),
        "sustained": [Window(start_s=0, p50_ms=4)],
    }
    measured = create_rows(
        bundle,
        {"device": MARKUP, "backend_used": MARKUP, "p50_ms": 4, "p90_ms": 5, "p99_ms": 8, "error": 1e-7}
        | extras,
        {"device": MARKUP, "status": "wrong", "message": MARKUP, "p50_ms": 1, "error": 0.3},
    )
    device = Device(name=MARKUP, os=MARKUP, cpu=MARKUP, details={MARKUP: MARKUP})
    save_results(bundle, Results(devices=[device], rows=measured))
    text = render_page(bundle)
    assert re.findall(r"<b>(.*?)</b>", text) == ["model.fp32.onnx"]
    assert "<script>" not in text and "&lt;script&gt;{{ 6 * 7 }}舌" in text
    assert re.findall(r"width: ([\d.]+)%; opacity", text) == ["100.0", "62.5", "50.0", "12.5"]


def test_all_rows_failed(bundle):
    save_results(bundle, Results(rows=create_rows(bundle, {"status": "failed"}, {"status": "failed"})))
    assert "No file ran" in render_page(bundle)


def test_chart_axis_orientation(bundle):
    manifest = read_manifest(bundle)
    measured = create_rows(bundle, {"p50_ms": 4, "error": 0}, {"p50_ms": 2, "error": 1e-2})
    exact, fast = create_accuracy_chart(measured, manifest).points
    assert 0 < fast.x < exact.x < 100 and 0 < fast.y < exact.y < 100
    manifest.artifacts[0].miou, manifest.artifacts[1].miou = 97.1, 97.6
    chart = create_accuracy_chart(measured, manifest)
    assert "mIoU" in chart.y_title and chart.points[0].y < chart.points[1].y


def test_overlays_are_opt_in_and_have_no_exif(bundle, tmp_path):
    rgb, exif = np.full((600, 800, 3), 90, np.uint8), Image.Exif()
    rgb[200:400, 300:500], exif[0x013B] = (230, 20, 20), "a patient"
    photo = tmp_path / "a&b.jpg"
    Image.fromarray(rgb).save(photo, exif=exif)
    text = render_page(bundle, [photo])
    jpeg = base64.b64decode(re.search(r"base64,([^\"]+)", text)[1])
    overlay = np.array(Image.open(io.BytesIO(jpeg)), int)
    assert overlay.shape == (360, 480, 3) and b"a patient" not in jpeg
    assert np.abs(overlay[180, 240] - rgb[300, 400]).max() < 15 < np.abs(overlay[20, 20] - 90).max()
    assert "a&amp;b.jpg" in text and str(tmp_path) not in text
    assert "base64" not in render_page(bundle)


def test_missing_weights_are_stated(bundle):
    assert "without weights" not in render_page(bundle)
    manifest = read_manifest(bundle)
    manifest.weights_given = False
    (bundle / "manifest.json").write_bytes(to_json(manifest))
    assert "Exported without weights" in render_page(bundle)


def test_gate_metric_and_sample_count(bundle):
    manifest = read_manifest(bundle)
    fp32, int8 = manifest.artifacts
    fp32.score = Score(metric="top-1", value=91.5, reference=91.25, sample_count=40)
    int8.score = Score(metric="top-1", value=90, sample_count=7, held_out=False)
    int8.float_layers, int8.low_precision_share = [MARKUP], 0.75
    (bundle / "manifest.json").write_bytes(to_json(manifest))
    text = render_page(bundle)
    assert "top-1 91.50, PyTorch 91.25, on 40 held-out samples" in text
    assert "top-1 90.00, on 7 samples used for training" in text and "75% of the multiply-adds" in text
    assert "<small>top-1, by p50" in text and "<script>" not in text
