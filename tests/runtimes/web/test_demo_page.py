"""`tumamba demo` in Chromium, on the real runtimes."""

import json
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from bench_bundles import write_bundle
from browser_driver import CAMERA_FLAGS, launch_chromium, open_page, start_command
from PIL import ExifTags, Image

from tumamba.runtimes import Predictor, Segmenter, load_runner
from tumamba.runtimes.bundle.manifest import read_manifest

pytestmark = pytest.mark.slow
READ_FRAME_BOTH_WAYS = """async () => {
    const [{readFrame}, {readPixels}] = await Promise.all([import("./camera.js"), import("./rendering.js")]);
    video.pause();
    const drawn = readPixels(document.createElement("canvas"), video, [64, 48]);
    const pixels = [...(await readFrame(video, [64, 48])).data, ...drawn.data];
    await video.play();
    return pixels;
}"""
MARKUP = "<img src=x onerror=alert(1)>舌"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium(CAMERA_FLAGS) as browser:
        yield browser


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle(
        tmp_path_factory.mktemp("demo"), ["model.fp32.onnx", "model.fp32.tflite"], name=MARKUP
    )


@pytest.fixture(scope="module")
def url(bundle):
    with start_command("demo", bundle) as (_, url):
        yield url


@contextmanager
def open_demo(browser, url, **options):
    with open_page(browser, url, **{"locale": "en-US"} | options) as page:
        page.locator("#status[data-text=ready]").wait_for()
        yield page
        assert all(method == "GET" and x.startswith((url, "blob:")) for method, x in page.requested_urls)


def write_photo(path, orientation=1):
    """A red ellipse that no flip or rotation maps onto itself."""
    y, x = np.mgrid[0:1:479j, 0:1:641j]
    is_inside = np.hypot(x - 0.4 + 0.3 * (y - 0.6), y - 0.6) < 0.25
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.where(is_inside[..., None], (220, 40, 50), (60, 120, 100)).astype(np.uint8)).save(
        path, exif=exif
    )
    return path


def save_cutout(page):
    with page.expect_download() as download:
        page.click("#save")
    return np.array(Image.open(download.value.path()))


def compute_iou(cutout, expected):
    actual = cutout[..., 3] > 0
    return (actual & expected).sum() / (actual | expected).sum()


def test_masks_match_python_in_all_orientations(browser, url, bundle, tmp_path):
    segmenter = Segmenter(bundle)
    with open_demo(browser, url) as page:
        for orientation in range(1, 9):
            if orientation == 5:
                page.select_option("#artifact", "model.fp32.tflite")
            photo = write_photo(tmp_path / f"{orientation}.jpg", orientation)
            page.set_input_files("#file", photo)
            cutout = save_cutout(page)
            assert compute_iou(cutout, segmenter(photo).mask) >= 0.99
            assert not cutout[cutout[..., 3] == 0].any()


def test_camera(browser, url):
    with open_demo(browser, url, permissions=["camera"]) as page:
        page.click("#camera")
        page.get_by_text("ms per frame").wait_for()
        assert page.is_visible("#video") and page.is_visible("#overlay")
        copied, drawn = np.reshape(page.evaluate(READ_FRAME_BOTH_WAYS), (2, 48, 64, 4))[..., :3]
        assert drawn.std((0, 1)).max() > 0 and np.abs(copied - drawn).mean() < 3
        page.click("#camera")
        page.locator("#photo").wait_for()
        assert page.evaluate("video.srcObject.getTracks()[0].readyState") == "ended"


def test_error_messages_in_both_languages(browser, url, tmp_path):
    with open_demo(
        browser, url, locale="zh-CN", viewport={"width": 320, "height": 640}, permissions=[]
    ) as page:
        assert page.inner_text("h1") == MARKUP
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.click("#camera")
        page.get_by_text("相机权限被拒绝").wait_for()
        page.click("#language")
        assert "Camera access was refused" in page.inner_text("#error")
        page.set_input_files("#file", {"name": f"{MARKUP}.jpg", "mimeType": "image/jpeg", "buffer": b"text"})
        page.get_by_text(f"{MARKUP}.jpg is not a photo").wait_for()
        page.evaluate("Object.defineProperty(navigator, 'gpu', {value: undefined})")
        page.select_option("#backend", "webgpu")
        page.get_by_text("has no WebGPU").wait_for()
        assert page.input_value("#backend") == "wasm"


def test_static_site_with_dropped_photo_and_labels(browser, tumamba, tmp_path):
    manifest_path = write_bundle(tmp_path / "bundle") / "manifest.json"
    changes = {"task": "segmentation", "tongue": None, "labels": ["background", MARKUP]}
    changes["preprocessing"] = {"pixel_range": [0, 255]}
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_bytes()) | changes))
    assert tumamba("demo", "bundle", "--out", "site").returncode == 0
    runner = load_runner(tmp_path / "bundle")
    runner.info = read_manifest(tmp_path / "bundle")
    expected = Predictor(runner)(photo := write_photo(tmp_path / "photo.jpg")).mask
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        with open_demo(browser, f"http://127.0.0.1:{server.server_port}/site/") as page:
            page.evaluate(
                """bytes => {
                    const dataTransfer = new DataTransfer();
                    dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.jpg"));
                    document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
                }""",
                list(photo.read_bytes()),
            )
            label, share = page.locator("#classes tr").inner_text().split("\t")
            assert label == MARKUP and float(share[:-1]) == pytest.approx(100 * expected.mean(), abs=0.1)
        server.shutdown()


def test_classifier_lists_top_classes(browser, tmp_path):
    torch = pytest.importorskip("torch", reason="the device install cannot export")
    from tumamba.export import export_model

    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
    options = {"task": "classification", "labels": ["red", "green", "blue"], "pixel_range": (0, 1)}
    export_model(model, torch.rand(1, 3, 32, 32), tmp_path / "bundle", ["onnx"], **options)
    photo = write_photo(tmp_path / "photo.png")
    expected = Predictor(tmp_path / "bundle")(photo)
    with start_command("demo", tmp_path / "bundle") as (_, url), open_demo(browser, url) as page:
        page.set_input_files("#file", photo)
        label, score = page.locator("#classes tr").first.inner_text().split("\t")
        assert label == expected.label and float(score[:-1]) == pytest.approx(100 * expected.score, abs=0.15)
        assert page.locator("#classes tr").count() == 3 and not page.is_visible("#save")
