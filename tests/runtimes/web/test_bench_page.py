"""`tumamba bench --device browser` in Chromium, on the real runtimes."""

import msgspec
import pytest
from bench_bundles import write_bundle
from browser_driver import SOFTWARE_GPU_FLAGS, launch_chromium, open_page, start_command

from tumamba.runtimes.bench.results import Results
from tumamba.runtimes.bench.store import read_bundle_results

pytestmark = pytest.mark.slow
FILES = ["model.fp32.onnx", "model.fp32.tflite"]


def test_closed_tab_ends_the_run_and_saves_completed_rows(tmp_path):
    bundle = write_bundle(tmp_path / "bundle")
    arguments = ("bench", bundle, "--device", "browser", "--threads", "1,2", "--seconds", "1")
    with launch_chromium() as browser, start_command(*arguments) as (process, url):
        page = open_page(browser, url)
        page.get_by_text("wasm, 2 threads").wait_for()
        page.close()
        assert "tab was closed" in process.communicate()[1] and process.returncode == 1
    assert [(row.threads, row.status) for row in read_bundle_results(bundle).rows] == [(1, "ok")]


def run_in_browser(bundle, *options, flags=()):
    arguments = ("bench", bundle, "--device", "browser", "--seconds", "0.02", "--json", *options)
    with launch_chromium(flags) as browser, start_command(*arguments) as (process, url):
        page = open_page(browser, url)
        page.get_by_text("Done.").wait_for()
        stdout, _ = process.communicate()
        assert all(requested.startswith((url, "blob:")) for _, requested in page.requested_urls)
    return process.returncode, msgspec.json.decode(stdout, type=Results)


def test_bundled_model_is_correct_on_both_runtimes(tumamba, tmp_path):
    pytest.importorskip("torch", reason="the device install cannot export")
    assert tumamba("export", "--to", "onnx,litert", "--precision", "fp32").returncode == 0
    status, results = run_in_browser(tmp_path / "bundle", "--threads", "2")
    rows = [
        (row.file, row.backend_used, row.threads, row.status) for row in results.rows if row.backend == "wasm"
    ]
    assert (status, rows) == (0, [(file, "wasm", 2, "ok") for file in FILES])
    assert read_bundle_results(tmp_path / "bundle") == results
    assert results.devices[0].name in (tmp_path / "bundle" / "report.html").read_text(encoding="utf-8")


def test_wrong_file_baseline_and_webgpu(tmp_path):
    bundle = write_bundle(tmp_path / "bundle", FILES, wrong=FILES[:1])
    baseline = write_bundle(tmp_path / "baseline", FILES, name="baseline")
    options = ("--threads", "1", "--baseline", baseline, "--sustained", "0.1")
    status, results = run_in_browser(bundle, *options, flags=SOFTWARE_GPU_FLAGS)
    assert status == 1 and [row.backend_used for row in results.rows] == ["wasm", "webgpu"] * 2
    assert [row.status for row in results.rows] == ["wrong"] * 2 + ["ok"] * 2
    for row in results.rows[2:]:
        assert row.baseline.ratio == pytest.approx(row.baseline.p50_ms / row.p50_ms)
    assert sum(bool(row.sustained) for row in results.rows) == 1
