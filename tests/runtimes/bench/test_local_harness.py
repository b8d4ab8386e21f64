import os
from dataclasses import replace

import numpy as np
import pytest
from bench_bundles import write_bundle

from tumamba.runtimes.bench.artifacts import find_artifacts
from tumamba.runtimes.bench.cases import Case, plan_cases, run_case
from tumamba.runtimes.bench.local import LocalHarness
from tumamba.runtimes.bench.machine import describe_machine
from tumamba.runtimes.runner import CPU_BACKEND, Backend
from tumamba.runtimes.runners.onnx import CPU_PROVIDER, OnnxRunner
from tumamba.runtimes.utils.timing import summarize_latencies, time_alternately


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle")


def create_artifact(bundle, runner):
    return replace(find_artifacts(bundle)[0], runner=f"bench_runners:{runner}")


def measure_row(bundle, runner, timeout_s=None, baseline=None):
    baseline = baseline and create_artifact(bundle, baseline)
    case = Case(create_artifact(bundle, runner), Backend("gpu"), baseline=baseline, seconds=0.02)
    return run_case(LocalHarness(timeout_s), case)


def test_standalone_artifact_is_unchecked(bundle, tmp_path):
    assert find_artifacts(bundle / "model.fp32.onnx")[0].check is not None
    (artifact,) = find_artifacts((bundle / "model.fp32.onnx").rename(tmp_path / "model.fp32.onnx"))
    row = run_case(LocalHarness(), Case(artifact, Backend(CPU_PROVIDER, is_cpu=True), 1, seconds=0.02))
    assert (row.status, row.model, row.precision) == ("unchecked", "red", "fp32")


def test_zeros_and_garbage_fail_an_unbounded_tolerance(tmp_path):
    (artifact,) = find_artifacts(write_bundle(tmp_path / "bundle", ["model.int8.onnx"], tolerance=1.6))
    (expected,) = artifact.check.outputs
    shuffled = np.random.default_rng(0).permutation(expected.ravel()).reshape(expected.shape)
    for output in (expected * 0, shuffled, expected * np.nan, np.full_like(expected, expected.mean())):
        assert artifact.check_outputs([output])["status"] == "wrong"
        assert artifact.check_raw_outputs(output.tobytes())["status"] == "wrong"
    assert artifact.check_raw_outputs(expected.tobytes()[:-4])["status"] == "wrong"
    assert artifact.check_raw_outputs(expected.tobytes())["status"] == "ok"


def test_plan_follows_backend_properties(tmp_path, monkeypatch):
    backends = [CPU_BACKEND, Backend("cpu_only", is_cpu=True), Backend("half", computes_fp16=True)]
    monkeypatch.setattr(OnnxRunner, "detect_backends", lambda: backends)
    artifacts = find_artifacts(write_bundle(tmp_path / "bundle", ["model.fp32.onnx", "model.fp16.onnx"]))
    cases = plan_cases(LocalHarness(), artifacts, [2])
    assert [(case.artifact.precision, case.backend.name, case.threads) for case in cases] == [
        ("fp32", "cpu", 2),
        ("fp32", "cpu_only", None),
        ("fp16", "cpu", 2),
        ("fp16", "cpu_only", None),
        ("fp16", "half", None),
    ]


def test_cpu_fallback(bundle):
    row = measure_row(bundle, "FallbackRunner")
    assert row.fell_back and row.backend_used == CPU_PROVIDER and "fell back" in row.notes[0]


def test_output_is_checked_after_timing(bundle):
    assert measure_row(bundle, "StatefulRunner").status == "wrong"


@pytest.mark.parametrize(
    ("runner", "timeout_s", "message"),
    [("CrashingRunner", None, "driver fault"), ("HangingRunner", 0.5, "timed out")],
)
def test_crash_or_timeout_fails_the_row(bundle, runner, timeout_s, message):
    row = measure_row(bundle, runner, timeout_s)
    assert row.status == "failed" and message in row.message


@pytest.mark.skipif(os.name == "nt", reason="peak memory is not read on Windows")
def test_peak_memory_excludes_parent(bundle):
    parent_allocation = np.ones(400 * 2**20, np.uint8)
    assert measure_row(bundle, "CpuRunner").peak_memory_mb < parent_allocation.nbytes / 2**20


def test_baseline_ratio(bundle):
    row = measure_row(bundle, "CpuRunner", baseline="SlowRunner")
    assert row.baseline.p50_ms >= 20
    assert row.baseline.ratio == pytest.approx(row.baseline.p50_ms / row.p50_ms)


@pytest.mark.parametrize(
    ("baseline", "reason"),
    [
        ("FallbackRunner", f"ran on {CPU_PROVIDER}"),
        ("UnloadableRunner", "did not run: Unsupported operator in model.fp32.onnx."),
    ],
)
def test_no_ratio_for_incomparable_baseline(bundle, baseline, reason):
    row = measure_row(bundle, "AcceleratedRunner", baseline=baseline)
    assert (row.status, row.baseline, row.fell_back, row.accelerated_share) == ("ok", None, False, 0.75)
    assert row.details == {"adapter": "fake", "baseline": f"no ratio, because red {reason}"}


def test_describe_jetson(tmp_path, monkeypatch):
    gpu = "sys/class/devfreq/17000000.gpu"
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic",
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano\0",
        f"{gpu}/cur_freq": "306000000",
        f"{gpu}/min_freq": "306000000",
        f"{gpu}/max_freq": "624750000",
        f"{gpu}/governor": "nvhost_podgov",
        "bin/nvpmodel": '#!/bin/sh\n[ "$*" = -q ] && printf "NV Power Mode: 15W\\n0\\n"',
        "bin/nvidia-smi": "#!/bin/sh\necho 'Orin (nvgpu), 540.4.0, [N/A], [N/A], [N/A], [N/A]'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    device = describe_machine(tmp_path)
    assert device.name.startswith("NVIDIA Jetson Orin Nano #")
    del device.details["Python"]
    assert device.details == {
        "GPU": "Orin (nvgpu)",
        "GPU driver": "540.4.0",
        "GPU clock": "306 MHz (306-625, nvhost_podgov)",
        "Jetson Linux": "R36 (release), REVISION: 4.3",
        "power mode": "15W",
    }


def test_timing_warms_up_and_alternates():
    calls = []
    first, second = time_alternately([lambda: calls.append("a"), lambda: calls.append("b")], 0, min_runs=3)
    assert "".join(calls) == "ab" * 4 and len(first) == len(second) == 3


def test_percentiles():
    fields = summarize_latencies(np.arange(101.0))
    assert [fields[key] for key in ("runs", "p50_ms", "p90_ms", "p99_ms")] == [101, 50, 90, 99]
