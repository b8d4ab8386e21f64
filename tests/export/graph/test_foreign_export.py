"""Users' models, from their file to a verified bundle."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import upstream
from torch import nn

from tumamba.export import export_model
from tumamba.export.loading.source import load_module
from tumamba.export.targets.base import get_writer_class
from tumamba.runtimes.errors import TumambaError
from tumamba.scan.standins import mamba_standins

PATTERNS = Path(__file__).parents[2] / "helpers" / "foreign" / "patterns.py"


@pytest.fixture(autouse=True)
def restore_imported_modules():
    """Loading a file unloads the modules of its parent directories, which here are the tests."""
    before = dict(sys.modules)
    yield
    sys.modules.update(before)


def build_model(name, **kwargs):
    with mamba_standins():
        return load_module(f"{PATTERNS}:{name}", kwargs, None)


def run_onnx(bundle, x):
    return onnxruntime.InferenceSession(bundle / "model.fp32.onnx").run(None, {"input": x.numpy()})


@pytest.mark.slow
def test_cli_export_with_weights(tumamba, tmp_path):
    model, x = build_model("Tokens", width=12), torch.randn(2, 3, 8, 12)
    nn.init.normal_(model.mixer.out_proj.weight)
    torch.save({"model": nn.DataParallel(model).state_dict()}, tmp_path / "best.pth")
    options = "--weights", "best.pth", "--kwargs", '{"width": 12}', "--input-shape", "2,3,8,12"
    result = tumamba("export", f"{PATTERNS}:Tokens", *options, "--to", "onnx")
    assert result.returncode == 0, result.stderr
    with mamba_standins(), torch.no_grad():
        for output, expected in zip(run_onnx(tmp_path / "bundle", x), model(x).values(), strict=True):
            np.testing.assert_allclose(output, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "litert", "coreml", "tensorrt"])
def test_export_triton_cross_scan(tmp_path, target):
    if not get_writer_class(target).can_write():
        pytest.skip(f"the {target} extra is not installed")
    (artifact,) = export_model(
        build_model("FourDirections"), torch.randn(2, 3, 4, 6), tmp_path, [target]
    ).artifacts
    assert artifact.verification.error < 1e-4


def test_export_upstream_layer(tmp_path, monkeypatch):
    simple = upstream.get_module("modules.mamba_simple")
    model, x = simple.Mamba(8, d_state=4), torch.randn(1, 6, 8)
    nn.init.zeros_(model.D)
    export_model(model, x, tmp_path, ["onnx"])
    monkeypatch.setattr(simple, "selective_scan_fn", upstream.get_scan_interface().selective_scan_ref)
    expected = model(x).detach().numpy()
    assert np.linalg.norm(run_onnx(tmp_path, x)[0] - expected) < 1e-4 * np.linalg.norm(expected)


def test_unsupported_layer_writes_no_file(tmp_path):
    with pytest.raises(
        TumambaError, match=r"MambaLMHeadModel, called in MambaLMHeadModel \(1\.layer at .*patterns\.py:\d+"
    ):
        export_model(
            build_model("create_unsupported_model", kind="layer"), torch.randn(1, 4), tmp_path, ["onnx"]
        )
    assert not list(tmp_path.rglob("*.onnx"))
