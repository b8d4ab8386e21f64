"""Fixtures that drive Chromium and the commands that serve pages. Everything stays on loopback."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

CAMERA_FLAGS = ["--use-fake-device-for-media-stream"]
SOFTWARE_GPU_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
TIMEOUT_MS = 240_000


@contextmanager
def launch_chromium(flags=()):
    sync_api = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with (
        sync_api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=[*flags]) as browser,
    ):
        yield browser


def open_page(browser, url, **options):
    """Open `url` in a new context. `page.requested_urls` lists every request."""
    page = browser.new_page(**options)
    page.set_default_timeout(TIMEOUT_MS)
    page.requested_urls = []
    page.context.on("request", lambda request: page.requested_urls.append((request.method, request.url)))
    page.goto(url)
    return page


@contextmanager
def start_command(*arguments):
    """Run tumamba until it prints a URL. Yields the process and the URL."""
    command = [sys.executable, "-m", "tumamba", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            for line in process.stderr:
                if match := re.search(r"http://127\.0\.0\.1:\d+/\S+", line):
                    break
                lines.append(line)
            assert match, "".join(lines)
            yield process, match[0]
        finally:
            process.terminate()
