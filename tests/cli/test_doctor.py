import json
import os
import sys
from importlib import metadata

import pytest

from tumamba.cli.doctor import capabilities
from tumamba.runtimes.runners.onnx import OnnxRunner


def get_capabilities_by_name():
    return {capability.name: capability for capability in capabilities.find_capabilities(has_gpu=False)}


def test_json_matches_text(tumamba):
    environment = os.environ | {"PATH": ""}
    entries = json.loads(tumamba("doctor", "--json", env=environment).stdout)["capabilities"]
    works = {entry["name"]: entry["works"] for entry in entries}
    assert works["run and time onnx"] and not works["time on Android"]
    text = " ".join(tumamba("doctor", env=environment).stdout.split())
    for entry in entries:
        assert f"{'yes' if entry['works'] else 'no'} {entry['name']} {entry['detail']}" in text


@pytest.mark.parametrize(
    ("platform", "machine", "litert_hint", "builder_hint"),
    [
        ("linux", "aarch64", capabilities.UNSUPPORTED_HINT, "pip install '.[tensorrt-rtx]'"),
        ("linux", "x86_64", "pip install '.[litert]'", "pip install '.[tensorrt-rtx]'"),
        ("darwin", "arm64", "pip install '.[litert]'", capabilities.UNSUPPORTED_HINT),
        ("win32", "AMD64", capabilities.UNSUPPORTED_HINT, 'pip install ".[tensorrt-rtx]"'),
    ],
)
def test_install_hints_by_platform(monkeypatch, platform, machine, litert_hint, builder_hint):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    monkeypatch.setattr(capabilities, "find_spec", lambda name: None)
    monkeypatch.setattr(capabilities, "_check_runtime", lambda target: capabilities.Capability("", True, ""))
    monkeypatch.setattr(capabilities, "find_kernel_problem", lambda: "not built")
    monkeypatch.setattr(capabilities.shutil, "which", lambda name: None)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(sys, "platform", platform)
    hints = {name: entry.detail for name, entry in get_capabilities_by_name().items() if not entry.works}
    assert (hints["train"], hints["fused CPU scan kernel"]) == ("pip install .", "not built")
    assert (hints["export litert"], hints["check TensorRT builds"]) == (litert_hint, builder_hint)


def test_broken_runtime_is_reported(monkeypatch):
    def raise_load_error():
        raise OSError("libcudnn.so is missing")

    monkeypatch.setattr(OnnxRunner, "detect_backends", raise_load_error)
    capability = get_capabilities_by_name()["run and time onnx"]
    assert not capability.works and "libcudnn.so" in capability.detail
