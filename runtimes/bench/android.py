"""The harness for an Android phone, which runs LiteRT's benchmark_model over adb."""

import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from ..errors import TumambaError, format_parameter
from ..runner import CPU_BACKEND, Backend
from .adb import AdbTimeoutError, Phone
from .artifacts import BenchmarkArtifact, select_portable
from .benchmark_log import MAX_RUNS, parse_gpu_usage, parse_timings
from .cases import (
    SUSTAINED_WINDOW_COUNT,
    Case,
    CaseTimeoutError,
    DeviceLostError,
    compare_with_baseline,
)
from .machine import format_device_name
from .results import Device, Window

TOOL_URL = (
    "https://storage.googleapis.com/tensorflow-nightly-public/prod/tensorflow/release/lite/tools/nightly/"
    "latest/android_aarch64_benchmark_model"
)
TOOL_SUFFIX = ".tflite"
DEFAULT_TIMEOUT_S = 120.0
CLEANUP_TIMEOUT_S = 15.0
BASELINE_ROUNDS = 3
EXEC_ERROR = re.compile("not executable|Exec format error|CANNOT LINK|No such file or directory$")


@contextmanager
def open_android_harness(
    artifacts: Sequence[BenchmarkArtifact],
    serial: str | None,
    tool: Path | None,
    timeout_s: float | None = None,
) -> Iterator["AndroidHarness"]:
    """Push the benchmark tool to a new directory on the phone, and remove that directory on exit.

    Args:
        artifacts: The files to time. The tool must support at least one.
        serial: The phone's serial number. None selects the only connected phone.
        tool: LiteRT's benchmark_model for Android.
        timeout_s: The time limit of one run of the tool.

    Yields:
        The harness.
    """
    if not (supported := [artifact for artifact in artifacts if artifact.path.suffix == TOOL_SUFFIX]):
        raise TumambaError("A phone runs .tflite files. Pass a bundle from `tumamba export --to litert`.")
    select_portable(supported)
    phone = Phone(serial)
    if tool is None or not tool.is_file():
        cause = f"{tool} is not a file" if tool else "Timing on a phone needs LiteRT's benchmark tool"
        raise TumambaError(
            f"{cause}. Download {TOOL_URL} and pass it as {format_parameter('benchmark_tool')}."
        )
    directory = f"/data/local/tmp/tumamba-{secrets.token_hex(4)}"
    try:
        phone.run_shell(f"mkdir -p {directory}")
        phone.push_file(tool, f"{directory}/benchmark_model")
        phone.run_shell(f"chmod 755 {directory}/benchmark_model")
        yield AndroidHarness(phone, directory, timeout_s or DEFAULT_TIMEOUT_S)
    except DeviceLostError as error:
        raise DeviceLostError(f"{error} To remove the pushed files: adb shell rm -r {directory}") from None
    finally:
        with suppress(TumambaError):
            phone.run_shell(f"{_format_kill_script(directory)}; rm -rf {directory}", CLEANUP_TIMEOUT_S)


class AndroidHarness:
    """Measures each case with one or more runs of the tool in `directory` on the phone."""

    def __init__(self, phone: Phone, directory: str, timeout_s: float) -> None:
        self._phone, self._directory, self._timeout_s = phone, directory, timeout_s
        self._flags_by_path: dict[Path, list[str]] = {}
        self.device = _describe_phone(phone)

    def list_backends(self, artifact: BenchmarkArtifact) -> list[Backend]:
        is_supported = artifact.path.suffix == TOOL_SUFFIX and artifact.is_portable
        return [CPU_BACKEND, Backend("gpu")] if is_supported else []

    def measure_case(self, case: Case) -> dict[str, Any]:
        fields = self._run_tool(case, case.artifact)
        if fields["status"] != "wrong" and case.baseline:
            fields = self._time_with_baseline(case, case.baseline, fields)
        if case.sustained_s:
            fields["sustained"] = self._measure_sustained(case)
        return fields

    def _time_with_baseline(
        self, case: Case, baseline: BenchmarkArtifact, first_run: dict[str, Any]
    ) -> dict[str, Any]:
        # The ratio excludes `first_run`, which had the coolest phone and no matching baseline run.
        runs, baseline_runs = [], []
        for _ in range(BASELINE_ROUNDS):
            try:
                baseline_runs.append(self._run_tool(case, baseline))
            except DeviceLostError:
                raise
            except TumambaError as error:
                return compare_with_baseline(baseline, first_run, {"status": "failed", "message": str(error)})
            runs.append(self._run_tool(case, case.artifact))
            if runs[-1]["status"] == "wrong":
                return runs[-1]
        medians = (
            sorted(group, key=itemgetter("p50_ms"))[BASELINE_ROUNDS // 2] for group in (runs, baseline_runs)
        )
        return compare_with_baseline(baseline, *medians)

    def _measure_sustained(self, case: Case) -> list[Window]:
        windows, start = [], time.perf_counter()
        for _ in range(SUSTAINED_WINDOW_COUNT):
            elapsed = round(time.perf_counter() - start, 2)
            fields = self._run_tool(case, case.artifact, case.sustained_s / SUSTAINED_WINDOW_COUNT)
            windows.append(Window(start_s=elapsed, p50_ms=fields["p50_ms"]))
        return windows

    def _run_tool(self, case: Case, artifact: BenchmarkArtifact, window_s: float = 0.0) -> dict[str, Any]:
        """Run the tool once, for MAX_RUNS timed calls or for a sustained window of `window_s`."""
        directory, use_gpu, max_seconds = (
            self._directory,
            not case.backend.is_cpu,
            window_s or 5 * case.seconds,
        )
        flags = [
            *self._push_artifact(artifact),
            f"--output_filepath={directory}/output.bin",
            f"--use_gpu={use_gpu}".lower(),
            f"--num_runs={MAX_RUNS}",
            f"--min_secs={window_s}",
            f"--max_secs={max_seconds}",
            f"--num_threads={case.threads or 1}",
        ]
        if use_gpu and artifact.precision == "fp32":
            # The GPU computes in fp16 by default. Each build of the tool ignores the other's flag.
            flags += ["--gpu_precision_loss_allowed=false", "--gpu-precision=fp32"]
        command, limit_s = shlex.join([f"{directory}/benchmark_model", *flags]), self._timeout_s + max_seconds
        try:
            script = f"rm -f {directory}/output.bin; echo $$ > {directory}/pid; exec {command}"
            log = self._phone.run_shell(script, limit_s).stdout
        except AdbTimeoutError:
            self._phone.require_connected()
            self._phone.run_shell(_format_kill_script(directory), CLEANUP_TIMEOUT_S)
            raise CaseTimeoutError(limit_s) from None
        self._phone.run_shell(f"rm -f {directory}/pid")
        if EXEC_ERROR.search(log.strip()):
            raise TumambaError(
                f"The benchmark tool does not start on this phone ({self.device.cpu}). Use {TOOL_URL}"
            )
        fields = parse_timings(log) | (parse_gpu_usage(log) if use_gpu else {"backend_used": "cpu"})
        fields["fell_back"] = use_gpu and fields["backend_used"] == "cpu"
        return fields | self._check_output(artifact)

    def _push_artifact(self, artifact: BenchmarkArtifact) -> list[str]:
        """Push a file and its check inputs once, under names that are safe in flags. Returns those flags."""
        if artifact.path not in self._flags_by_path:
            stem = f"{self._directory}/model{len(self._flags_by_path)}"
            self._phone.push_file(artifact.path, f"{stem}.tflite")
            flags = [f"--graph={stem}.tflite"]
            if artifact.check:
                inputs = {
                    f"input{i}": artifact.convert_layout(x) for i, x in enumerate(artifact.check.inputs)
                }
                with tempfile.TemporaryDirectory() as local_directory:
                    for name, array in inputs.items():
                        array.tofile(Path(local_directory, name))
                        self._phone.push_file(Path(local_directory, name), f"{stem}.{name}")
                # The tool matches inputs by position, not by name.
                flags += [
                    f"--input_layer={','.join(inputs)}",
                    "--input_layer_shape=" + ":".join(",".join(map(str, x.shape)) for x in inputs.values()),
                    "--input_layer_value_files=" + ",".join(f"{name}:{stem}.{name}" for name in inputs),
                ]
            self._flags_by_path[artifact.path] = flags
        return self._flags_by_path[artifact.path]

    def _check_output(self, artifact: BenchmarkArtifact) -> dict[str, Any]:
        if artifact.check is None:
            return {"status": "unchecked"}
        with tempfile.TemporaryDirectory() as local_directory:
            path = Path(local_directory, "output")
            if not self._phone.pull_file(f"{self._directory}/output.bin", path):
                message = f"This build of the tool saves no output. Use {TOOL_URL}"
                return {"status": "unchecked", "message": message}
            return artifact.check_raw_outputs(path.read_bytes())


def _format_kill_script(directory: str) -> str:
    return f"[ -f {directory}/pid ] && kill -9 $(cat {directory}/pid); rm -f {directory}/pid"


def _describe_phone(phone: Phone) -> Device:
    output = phone.run_shell("getprop; dumpsys battery; cat /proc/cpuinfo").stdout
    properties = dict(re.findall(r"^\[ro\.(.+?)\]: \[(.+)\]", output, re.MULTILINE))

    def join_properties(*keys: str) -> str:
        return " ".join(properties[key] for key in keys if key in properties)

    soc_keys = ("soc.manufacturer", "soc.model") if "soc.model" in properties else ("board.platform",)
    temperature = re.search(r"^\s*temperature: (\d+)", output, re.MULTILINE)  # In tenths of a degree.
    model = join_properties("product.manufacturer", "product.model") or "Android phone"
    return Device(
        name=format_device_name(model, phone.serial),
        os=f"Android {join_properties('build.version.release')}",
        cpu=join_properties(*soc_keys, "product.cpu.abi"),
        cores=len(re.findall(r"^processor\s*:", output, re.MULTILINE)) or None,
        details={"battery temperature": f"{int(temperature[1]) / 10} °C"} if temperature else {},
    )
