"""The harness against a scripted client, with no browser and no npm packages."""

import asyncio
import base64
import json
import threading

import aiohttp
import pytest
from bench_bundles import write_bundle

from tumamba.runtimes.bench.artifacts import find_artifacts
from tumamba.runtimes.bench.session import BenchmarkOptions, run_benchmark
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.web import harness

HELLO = {"type": "hello", "browser": "Fake 1", "platform": "Linux", "model": "", "cores": 1, "gpu": "fake"}


@pytest.fixture
def artifacts(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "get_vendor_files", lambda *_: {})
    monkeypatch.setattr(harness, "BASE_MESSAGE_BYTES", 10_000)
    return find_artifacts(write_bundle(tmp_path / "bundle", ["model.fp32.onnx", "model.fp16.onnx"]))


def run_with_client(artifacts, replies, timeout_s=60):
    """Each job gets the next of `replies`: changes to a correct measurement, or None for no reply."""
    output = base64.b64encode(artifacts[0].check.outputs[0].tobytes()).decode()
    measurement = {"type": "measurement", "backend_used": "wasm", "threads": 1, "load_ms": 1, "first_ms": 1}
    measurement |= {"latencies_ms": [1, 2, 9], "outputs": [output, output]}

    async def run_client(url):
        async with aiohttp.ClientSession() as session, session.get(f"{url}api") as stream:

            async def receive_event():
                return json.loads((await stream.content.readuntil(b"\n\n")).removeprefix(b"data: "))

            async def send_message(message):
                (await session.post(f"{url}api", json=message)).release()

            assert (await receive_event())["type"] == "start"
            async with session.get(f"{url}api") as second_stream:
                assert second_stream.status == 409
            await send_message(HELLO)
            for changes in replies:
                job = await receive_event()
                if changes is not None:
                    await send_message(
                        {"type": "result", "job_id": job["id"], "model": measurement | changes}
                    )
            await receive_event()

    threads = []

    def start_client(line):
        if line.startswith("Open "):
            threads.append(threading.Thread(target=asyncio.run, args=[run_client(line.split()[1])]))
            threads[0].start()

    try:
        context = harness.open_browser_harness(artifacts, start_client, timeout_s=timeout_s)
        return run_benchmark(context, artifacts, BenchmarkOptions(seconds=0.01), print)
    finally:
        threads[0].join()


def test_closed_tab_keeps_completed_rows(artifacts):
    zeros = base64.b64encode(bytes(artifacts[0].check.outputs[0].nbytes)).decode()
    results, (error,) = run_with_client(artifacts, [{}, {}, {"outputs": [zeros, zeros]}])
    assert [(row.backend, row.fell_back, row.status, row.p50_ms) for row in results.rows] == [
        ("wasm", False, "ok", 2),
        ("webgpu", True, "ok", 2),
        ("wasm", False, "wrong", 2),
    ]
    assert "tab was closed" in error and results.devices[0].name.startswith("Fake 1 on Linux #")


def test_timeout_fails_the_row_and_a_second_ends_the_run(artifacts):
    results, (error,) = run_with_client(artifacts, [{}, None, None], timeout_s=1.5)
    assert [row.status for row in results.rows] == ["ok", "failed"]
    assert "timed out" in results.rows[1].message and "stopped responding" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"status": "ok"}, "unknown field"),
        ({"latencies_ms": []}, "invalid message"),
        ({"backend_used": "\x1b[2J"}, "invalid message"),
        ({"latencies_ms": [1] * 10_000}, "exceeds"),
    ],
)
def test_invalid_result_is_refused(artifacts, changes, message):
    results, (error,) = run_with_client(artifacts, [{}, changes])
    assert len(results.rows) == 1 and message in error and "\x1b" not in error


def test_page_is_never_opened(artifacts):
    with pytest.raises(TumambaError, match="No browser opened"):
        run_benchmark(
            harness.open_browser_harness(artifacts, print, timeout_s=0.01),
            artifacts,
            BenchmarkOptions(),
            print,
        )
