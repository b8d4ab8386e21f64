"""Measure in headless Chromium: the ratio to LR-ASPP, and the demo page's own time for a camera frame.

python benchmarks/browser.py ratio BUNDLE    (from `tumamba export --to onnx,litert --precision fp32`)
python benchmarks/browser.py page PHOTO      (a tongue photo, which the fake camera shows)
"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
from playwright.sync_api import Page, sync_playwright

from tumamba.runtimes.images.decoding import load_photo

MAX_PAGE_MS = 3.0
FRAME_SIZE = (640, 480)
WARMUP_FRAME_COUNT, FRAME_COUNT = 40, 120
COLLECT_TIMINGS = """count => new Promise(resolve => {
    const texts = [];
    new MutationObserver(() => texts.push(timing.textContent) === count && resolve(texts))
        .observe(timing, {childList: true});
})"""


@contextmanager
def open_command_page(arguments: list[str], flags: list[str]) -> Iterator[tuple[Page, subprocess.Popen]]:
    command = [sys.executable, "-m", "tumamba", *arguments]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        sync_playwright() as playwright,
    ):
        try:
            url = next(line.split()[1] for line in process.stderr if line.startswith("Open "))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(locale="en-US", permissions=["camera"])
            page.goto(url)
            yield page, process
        finally:
            process.terminate()


def measure_ratio(bundle: str) -> int:
    options = ["--device", "browser", "--baseline", "lraspp", "--threads", "1", "--seconds", "3"]
    with open_command_page(["bench", bundle, *options], []) as (_, process):
        process.communicate()
    return process.returncode


def measure_page(photo: str) -> int:
    frame = cv2.cvtColor(cv2.resize(load_photo(photo), FRAME_SIZE), cv2.COLOR_RGB2YUV_I420)
    with tempfile.TemporaryDirectory() as directory:
        video = Path(directory, "camera.y4m")
        header = "YUV4MPEG2 W{} H{} F30:1 Ip A1:1 C420jpeg\n".format(*FRAME_SIZE).encode()
        video.write_bytes(header + (b"FRAME\n" + frame.tobytes()) * 2)
        flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={video}"]
        with open_command_page(["demo"], flags) as (page, _):
            page.click("#camera")
            page.get_by_text("Tongue found.").wait_for()
            texts = page.evaluate(COLLECT_TIMINGS, WARMUP_FRAME_COUNT + FRAME_COUNT)[WARMUP_FRAME_COUNT:]
    timings = zip(*(map(float, re.findall(r"[\d.]+", text)) for text in texts), strict=True)
    _, model_ms, page_ms = map(statistics.median, timings)
    print(f"Median of {FRAME_COUNT} frames: model {model_ms:.1f} ms, page {page_ms:.1f} ms")
    return int(page_ms >= MAX_PAGE_MS)


if __name__ == "__main__":
    commands = {"ratio": measure_ratio, "page": measure_page}
    sys.exit(
        commands[sys.argv[1]](sys.argv[2]) if len(sys.argv) == 3 and sys.argv[1] in commands else __doc__
    )
