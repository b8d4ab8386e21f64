"""The benchmark harness for a browser. The page runs the models; outputs are checked and summarized here."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..bench.artifacts import BenchmarkArtifact, select_portable
from ..bench.cases import (
    SUSTAINED_WINDOW_COUNT,
    Case,
    CaseTimeoutError,
    DeviceLostError,
    compare_with_baseline,
)
from ..bench.machine import format_device_name
from ..bench.results import Device, Window
from ..errors import TumambaError, format_parameter
from ..runner import Backend
from ..utils.timing import SLICE_SECONDS, WARMUP_FRACTION, summarize_latencies
from .packages import PACKAGES_BY_TARGET, get_vendor_files
from .protocol import (
    MAX_SAMPLE_COUNT,
    Failure,
    Hello,
    JobResult,
    Measurement,
    PageClosedError,
    PageConnection,
)
from .server import Files, format_instructions, get_page_files, serve_files

DEFAULT_TIMEOUT_S = 300.0
BASE_MESSAGE_BYTES = 16 << 20
WASM_BACKEND, WEBGPU_BACKEND = Backend("wasm", is_cpu=True, supports_threads=True), Backend("webgpu")


@contextmanager
def open_browser_harness(
    artifacts: Sequence[BenchmarkArtifact],
    log: Callable[[str], None],
    port: int = 0,
    lan: bool = False,
    timeout_s: float | None = None,
) -> Iterator["BrowserHarness"]:
    """Serve the benchmark page, and wait for a browser to open it.

    Args:
        artifacts: The files to time. A browser must support at least one.
        log: Receives the URL and progress messages.
        port: The TCP port; 0 selects a free one.
        lan: Serve the local network instead of loopback.
        timeout_s: The limit for opening the page, and for each case.

    Yields:
        The harness.
    """
    supported = [artifact for artifact in artifacts if artifact.runtime in PACKAGES_BY_TARGET]
    if not supported:
        raise TumambaError("A browser runs .onnx and .tflite files. Export with --to onnx or --to litert.")
    supported = select_portable(supported)
    files = get_page_files("bench") | get_vendor_files((artifact.runtime for artifact in supported), log)
    output_bytes = sum(array.nbytes for array in supported[0].check.outputs) if supported[0].check else 0
    # A result holds the outputs of two models twice, and base64 adds a third.
    connection = PageConnection(BASE_MESSAGE_BYTES + 6 * output_bytes)
    with serve_files(files, port, lan, connection.handle_request) as urls:
        log(format_instructions(urls))
        is_complete = False
        try:
            yield BrowserHarness(connection, files, timeout_s or DEFAULT_TIMEOUT_S)
            is_complete = True
        finally:
            connection.close(is_complete)


class BrowserHarness:
    """Sends each case to the page as a job, which the page runs in a new Web Worker."""

    def __init__(self, connection: PageConnection, files: Files, timeout_s: float) -> None:
        self._connection, self._files, self._timeout_s = connection, files, timeout_s
        self._job_id, self._previous_timed_out = 0, False
        hello = self._receive_message(time.monotonic() + timeout_s)
        if not isinstance(hello, Hello):
            raise TumambaError(
                f"No browser opened the page in {timeout_s:g} s. For another device, pass "
                f"{format_parameter('lan')}; to wait longer, raise {format_parameter('timeout')}."
            )
        self._backends = [WASM_BACKEND] if hello.gpu is None else [WASM_BACKEND, WEBGPU_BACKEND]
        self.device = Device(
            name=format_device_name(f"{hello.browser} on {hello.model or hello.platform}", repr(hello)),
            os=hello.platform,
            cpu=hello.model or "unknown CPU",
            cores=hello.cores,
            details={"WebGPU": "not available" if hello.gpu is None else hello.gpu},
        )

    def list_backends(self, artifact: BenchmarkArtifact) -> list[Backend]:
        return self._backends if artifact.runtime in PACKAGES_BY_TARGET and artifact.is_portable else []

    def measure_case(self, case: Case) -> dict[str, Any]:
        result = self._run_job(case)
        fields = _summarize_measurement(case, case.artifact, result.model)
        if isinstance(result.model, Failure):
            return fields
        fields["sustained"] = [Window(start_s=start_s, p50_ms=p50_ms) for start_s, p50_ms in result.sustained]
        if result.was_hidden:
            fields["details"] = {"warning": "the tab was hidden, so the browser may have throttled it"}
        if case.baseline and result.baseline:
            baseline_fields = _summarize_measurement(case, case.baseline, result.baseline)
            return compare_with_baseline(case.baseline, fields, baseline_fields)
        return fields

    def _run_job(self, case: Case) -> JobResult:
        self._job_id += 1
        job = {
            "type": "job",
            "id": self._job_id,
            "file": case.artifact.path.name,
            "backend": case.backend.name,
            "threads": case.threads,
            "model": self._publish_model(case.artifact),
            "baseline": case.baseline and self._publish_model(case.baseline),
            "timing": {
                "seconds": case.seconds,
                "warmupFraction": WARMUP_FRACTION,
                "sliceSeconds": SLICE_SECONDS,
                "maxSampleCount": MAX_SAMPLE_COUNT,
                "sustainedSeconds": case.sustained_s,
                "windowCount": SUSTAINED_WINDOW_COUNT,
            },
        }
        self._connection.send_message(job)
        limit_s = self._timeout_s + 3 * case.seconds + case.sustained_s
        deadline = time.monotonic() + limit_s
        while message := self._receive_message(deadline):
            if isinstance(message, JobResult) and message.job_id == self._job_id:
                self._previous_timed_out = False
                return message
        if self._previous_timed_out:
            raise DeviceLostError("The page stopped responding: two consecutive rows timed out.")
        self._previous_timed_out = True
        raise CaseTimeoutError(limit_s)

    def _receive_message(self, deadline: float) -> Hello | JobResult | None:
        try:
            return self._connection.receive_message(deadline)
        except PageClosedError as error:
            raise DeviceLostError(f"{error} The benchmark stopped there.") from None

    def _publish_model(self, artifact: BenchmarkArtifact) -> dict[str, Any]:
        """Add a file and its inputs to the served files. Returns the description that runtimes.js loads."""
        info, url = artifact.read_info(), f"models/{artifact.sha256}"
        self._files[url] = artifact.path
        inputs = {f"{url}.input{index}": array for index, array in enumerate(artifact.create_inputs(info))}
        self._files.update({name: array.tobytes() for name, array in inputs.items()})
        return {
            "url": url,
            "target": artifact.runtime,
            "precision": artifact.precision,
            "info": {"inputs": info.inputs, "outputs": info.outputs},
            "inputUrls": list(inputs),
            "isChecked": artifact.check is not None,
        }


def _summarize_measurement(
    case: Case, artifact: BenchmarkArtifact, result: Measurement | Failure
) -> dict[str, Any]:
    if isinstance(result, Failure):
        return {"status": "failed", "message": f"The browser cannot run the file: {result.message}"}
    checks = [artifact.check_raw_outputs(content, is_file_layout=False) for content in result.outputs]
    return {
        "runtime_version": PACKAGES_BY_TARGET[artifact.runtime][0].label,
        "backend_used": result.backend_used,
        "fell_back": not case.backend.is_cpu and result.backend_used == WASM_BACKEND.name,
        "threads": case.threads and result.threads,
        "load_ms": round(result.load_ms, 4),
        "first_ms": round(result.first_ms, 4),
        **summarize_latencies(np.array(result.latencies_ms)),
        **next((check for check in checks if check["status"] == "wrong"), checks[-1]),
    }
