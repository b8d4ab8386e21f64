"""Tests of the installed package, run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from drawn_photos import draw_photo
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_device_requirements_match_pyproject():
    project = (ROOT / "pyproject.toml").read_text()
    first_group = project.partition("dependencies = [")[2].partition("\n\n")[0]
    assert re.findall(r'"(.+)"', first_group) == (ROOT / "runtimes/requirements.txt").read_text().split()


@pytest.mark.parametrize(
    ("sys_platform", "machine", "expected"),
    [
        ("linux", "x86_64", {"litert", "coreml", "tensorrt", "tensorrt-rtx"}),
        ("linux", "aarch64", {"tensorrt", "tensorrt-rtx"}),
        ("darwin", "arm64", {"litert", "coreml"}),
        ("win32", "AMD64", {"tensorrt", "tensorrt-rtx"}),
    ],
)
def test_extras_install_only_on_platforms_with_wheels(sys_platform, machine, expected):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    environment = {"sys_platform": sys_platform, "platform_machine": machine}
    installed = {
        extra
        for extra in ("litert", "coreml", "tensorrt", "tensorrt-rtx")
        for requirement in map(Requirement, extras[extra])
        if requirement.marker is None or requirement.marker.evaluate(environment)
    }
    assert installed == expected


def test_help_imports_no_large_package():
    imported = run_command(sys.executable, "-X", "importtime", "-m", "tumamba", "--help").stderr
    assert not re.findall(r"\| +(torch|numpy|msgspec|pydantic|onnxruntime|cv2)$", imported, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "--bogus"], "--bogus"),
        (["export", "--max-drop", "much"], "--max-drop"),
        (["export", "net.py:Net"], "--input-shape"),
        (["export", "net.py:Net", "--input-shape", "1,3,h,w"], "--input-shape"),
        (["export", "net.py:Net", "--input-shape", "1,3", "--kwargs", "{depth: 2}"], "JSON"),
        (["predict", "--out", "results"], "Missing argument"),
    ],
)
def test_invalid_option_prints_one_line(tumamba, arguments, cause):
    result = tumamba(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode and cause in line


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_ignores_same_named_user_modules(tmp_path, source):
    clone, site, project = tmp_path / "clone", tmp_path / "site", tmp_path / "project"
    run_command("git", "clone", ROOT, clone)
    pip = [sys.executable, "-m", "pip"]
    package = f"git+{clone.as_uri()}"
    if source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    run_command(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    packaged = {path.relative_to(site / "tumamba") for path in (site / "tumamba").rglob("*.py")}
    layers = ("cli", "export", "models", "runtimes", "scan", "train")
    assert {path.relative_to(clone) for layer in layers for path in (clone / layer).rglob("*.py")} <= packaged
    shutil.rmtree(clone)

    (project / "models").mkdir(parents=True)
    for name in ("train.py", "models/__init__.py"):
        (project / name).write_text("raise SystemExit('the wrong module was imported')")
    draw_photo()[0].save(project / "photo.jpg")
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert (
        str(site)
        in run_command(sys.executable, "-c", "import tumamba; print(tumamba.__file__)", **options).stdout
    )
    exported = run_command(sys.executable, "-m", "tumamba", "export", "--to", "onnx", **options)
    assert re.search(
        r"model\.fp32\.onnx +[\d.]+ MB +\d\.\de-0\d +[\d.]+ ms.*Next: ", exported.stdout, re.DOTALL
    )
    assert exported.stderr.splitlines() == ["Capturing the model", "Writing and verifying model.fp32.onnx"]
    run_command(
        sys.executable,
        "-m",
        "tumamba",
        "predict",
        "photo.jpg",
        "--model",
        "bundle",
        "--out",
        "out",
        **options,
    )
    assert (project / "out/masks/photo.png").is_file()


@pytest.mark.slow
def test_device_install_runs_without_torch(tmp_path):
    python = os.environ.get("TUMAMBA_DEVICE_PYTHON")
    if not python:
        pytest.skip("TUMAMBA_DEVICE_PYTHON is not set; .ci/run creates the device install")

    def run_tumamba(*arguments):
        return run_command(python, "-m", "tumamba", *arguments, cwd=tmp_path).stdout

    run_command(python, "-c", "import importlib.util as u; assert not u.find_spec('torch')")
    for name in ("images", "masks"):
        (tmp_path / "set" / name).mkdir(parents=True)
    draw_photo()[0].save(tmp_path / "set/images/photo.jpg")
    run_tumamba("predict", "set/images", "--out", "out")
    shutil.copy(tmp_path / "out/masks/photo.png", tmp_path / "set/masks")
    assert json.loads(run_tumamba("eval", "set", "--json"))["miou"] == 100
    assert json.loads(run_tumamba("bench", "--json"))["rows"][0]["p50_ms"] > 0
    assert "onnx" in run_tumamba("doctor").lower()
    rejected = subprocess.run(
        [python, "-m", "tumamba", "export"], cwd=tmp_path, capture_output=True, text=True
    )
    (line,) = rejected.stderr.splitlines()
    assert "pip install" in line
