import json
import os
import sys
from pathlib import Path

import pytest
from bench_bundles import write_bundle

from tumamba.runtimes.bench.adb import Phone
from tumamba.runtimes.bench.benchmark_log import parse_gpu_usage, parse_timings
from tumamba.runtimes.errors import TumambaError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake phone needs a POSIX shell")
TFLITE = "model.fp32.tflite"


@pytest.fixture
def phone(tmp_path, monkeypatch):
    directory = tmp_path / "phone"
    (directory / "tmp").mkdir(parents=True)
    (directory / "devices").write_text("SERIAL123\tdevice\n")
    for name in ("adb", "benchmark_model"):
        script = (Path(__file__).parents[2] / "helpers" / f"fake_{name}.py").read_text()
        (directory / name).write_text(f"#!{sys.executable}\n{script}")
    (directory / "adb").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_PHONE", str(directory))
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    monkeypatch.delenv("TUMAMBA_BENCHMARK_TOOL", raising=False)
    return directory


@pytest.fixture
def bench(tumamba, tmp_path, phone, monkeypatch):
    bundle = write_bundle(tmp_path / "my bundle; $(x)", [TFLITE])

    def run_bench(*options, gpu="works"):
        monkeypatch.setenv("FAKE_GPU", gpu)
        tool = ["--benchmark-tool", phone / "benchmark_model"]
        process = tumamba("bench", bundle, "--device", "adb", *tool, "--threads", "2", "--json", *options)
        return process, json.loads(process.stdout)["rows"]

    run_bench.bundle = bundle
    return run_bench


def read_invocations(phone):
    return [line.split() for line in (phone / "invocations").read_text().splitlines()]


def test_rows_device_and_cleanup(bench, phone):
    process, (cpu, gpu) = bench()
    assert process.returncode == 0, process.stderr
    for row, backend, threads in ((cpu, "cpu", 2), (gpu, "gpu", None)):
        assert (row["status"], row["backend_used"], row["threads"]) == ("ok", backend, threads)
        assert row["error"] < 1e-5 and row["runs"] == 100 and row["load_ms"] > 0
        assert 0 < row["p50_ms"] <= row["p95_ms"] <= row["p99_ms"]
    (device,) = json.loads(process.stdout)["devices"]
    assert device["name"].startswith("Acme Phone [b]9") and device["os"] == "Android 15"
    assert device["details"] == {"battery temperature": "29.1 °C"}
    assert "SERIAL123" not in process.stdout
    assert "Acme Phone [b]9" in (bench.bundle / "report.html").read_text(encoding="utf-8")
    assert not list((phone / "tmp").iterdir())


@pytest.mark.parametrize(
    ("gpu", "status", "message"),
    [("overflows", "wrong", "NaN"), ("refuses", "failed", "Failed to apply GPU")],
)
def test_gpu_failure_affects_only_its_row(bench, gpu, status, message):
    process, rows = bench(gpu=gpu)
    assert process.returncode == 1
    assert [row["status"] for row in rows] == ["ok", status]
    assert message in rows[1]["message"]


def test_cpu_fallback(bench):
    _, (_, row) = bench(gpu="absent")
    assert (row["backend"], row["backend_used"], row["fell_back"]) == ("gpu", "cpu", True)


def test_timeout_kills_tool_on_phone(bench, phone):
    process, rows = bench("--timeout", "4", "--seconds", "0.1", gpu="hangs")
    assert process.returncode == 1 and "timed out" in rows[1]["message"]
    assert not list((phone / "tmp").iterdir())
    status = Path(f"/proc/{read_invocations(phone)[-1][0]}/status")
    assert not status.exists() or "zombie" in status.read_text()


def test_disconnect_keeps_completed_rows(bench):
    process, rows = bench(gpu="unplugs")
    assert process.returncode == 1 and [row["status"] for row in rows] == ["ok"]
    assert "disconnected" in process.stderr and "adb shell rm -r /data/local/tmp/tumamba-" in process.stderr


@pytest.mark.slow
def test_baseline_alternation_and_sustained_windows(bench, phone, tmp_path):
    baseline = write_bundle(tmp_path / "baseline", [TFLITE], name="baseline")
    _, rows = bench("--baseline", baseline, "--sustained", "0.1")
    assert [graph for _, graph in read_invocations(phone)[:6]] == ["model0.tflite", "model1.tflite"] * 3
    for row in rows:
        assert row["baseline"]["ratio"] == pytest.approx(row["baseline"]["p50_ms"] / row["p50_ms"])
    assert sorted(len(row["sustained"]) for row in rows) == [0, 10]


def test_missing_tool_error_has_url(tumamba, tmp_path, phone):
    process = tumamba("bench", write_bundle(tmp_path / "b", [TFLITE]), "--device", "adb")
    assert process.returncode == 1 and "android_aarch64_benchmark_model" in process.stderr


@pytest.mark.parametrize(
    ("devices", "serial", "message"),
    [
        ("", None, "No phone"),
        ("A\tdevice\nB\tdevice\n", None, "adb:A.* or .*adb:B"),
        ("A\tunauthorized\n", None, "accept the USB debugging prompt"),
        ("A\toffline\n", None, "offline"),
        ("A\tno permissions (verify udev rules); see [developer.android.com]\n", None, "udev rule"),
        ("A\trecovery\n", None, "recovery"),
        ("A\tdevice\n", "B", "B is not connected"),
    ],
)
def test_unusable_phone(phone, devices, serial, message):
    (phone / "devices").write_text(devices)
    with pytest.raises(TumambaError, match=message):
        Phone(serial)


def test_serial_selects_phone(phone):
    (phone / "devices").write_text("A\tunauthorized\n192.0.2.1:5555\tdevice\n")
    assert Phone("192.0.2.1:5555").run_shell("echo hello").stdout == "hello\n"


def test_missing_adb(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TumambaError, match="platform-tools"):
        Phone()


WARM_UP = "count=4 first=90000 curr=21000 min=20000 max=90000 avg=38000.5 std=30000"
STEADY = "count=50 first=12100 curr=11900 min=11000 max=14000 avg=12000.5 std=300"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (  # with percentiles
            f"INFO: Initialized session in 1.2e+03ms.\nINFO: {WARM_UP} p5=20000 median=21000 p95=90000\n\n"
            f"INFO: {STEADY} p5=11100 median=11950 p95=13000\n\n"
            "INFO: Memory footprint delta from the start of the tool (MB): init=8.25 overall=19.5",
            {"load_ms": 1200, "p50_ms": 11.95, "p95_ms": 13, "p90_ms": None, "peak_memory_mb": 19.5},
        ),
        (  # a slow model: one warm-up run in the short form, and a mean with an exponent
            "count=1 curr=3100000\n\ncount=3 first=2950000 curr=2950020 min=2950000 max=2951000 "
            "avg=2.95034e+06 std=466 median=2950020",
            {"first_ms": 3100, "mean_ms": 2950.34},
        ),
        (f"{WARM_UP}\ncount=2 curr=7000(all same)", {"runs": 2, "p50_ms": 7, "std_ms": 0}),
        (f"{WARM_UP}\n{STEADY.replace('count=50', 'count=500')} median=1", {"max_ms": 14, "p99_ms": None}),
        (  # CompiledModel
            f"INFO: {WARM_UP}\nINFO: {STEADY} p5=11100 median=11950 p95=13000\n"
            "========== BENCHMARK RESULTS ==========\n"
            "INFO: [benchmark_litert_model.h:1] Overall footprint:    31.50 MB",
            {"p50_ms": 11.95, "peak_memory_mb": 31.5},
        ),
    ],
)
def test_parse_timings(log, expected):
    fields = parse_timings(log)
    assert {key: fields.get(key) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "log", ["", "Segmentation fault", WARM_UP, f"{WARM_UP}\n{STEADY}\nERROR: Benchmarking failed."]
)
def test_incomplete_log(log):
    with pytest.raises(TumambaError, match="failed on the phone"):
        parse_timings(log)


APPLIED = "Explicitly applied {} delegate, and the model graph will be {} executed by the delegate"


@pytest.mark.parametrize(
    ("log", "backend", "share"),
    [
        (APPLIED.format("GPU", "completely"), "gpu", None),
        (APPLIED.format("GPU", "partially"), "gpu + cpu", None),
        ("Replacing 30 out of 120 node(s) with delegate (TfLiteGpuDelegateV2) node", "gpu + cpu", 0.25),
        ("Replacing 9 out of 9 node(s) with delegate (LITERT_CL) node\n== BENCHMARK RESULTS ==", "gpu", 1),
        ("== BENCHMARK RESULTS ==", "gpu (unconfirmed)", None),
        ("Replacing 9 out of 9 node(s) with delegate (TfLiteXNNPackDelegate) node", "cpu", None),
        ("Though GPU delegate is explicitly applied, the model graph will not be executed by", "cpu", None),
        (APPLIED.format("XNNPACK", "completely"), "cpu", None),
    ],
)
def test_parse_gpu_usage(log, backend, share):
    fields = parse_gpu_usage(log)
    assert (fields["backend_used"], fields.get("accelerated_share")) == (backend, share)
