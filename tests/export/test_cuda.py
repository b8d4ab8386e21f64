"""Exports and checkpoints against mamba-ssm's CUDA kernel."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from drawn_photos import draw_photo
from torch import nn

from tumamba.export import export_model
from tumamba.models.checkpoint import BUNDLED_CHECKPOINT
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.images.preprocessing import resize_to_input
from tumamba.scan import cuda

pytestmark = pytest.mark.cuda

NET = """
import torch
from mamba_ssm import Mamba
from mamba_ssm.ops.triton.layer_norm import RMSNorm

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mixer = RMSNorm(32), Mamba(32)
        torch.nn.init.zeros_(self.mixer.D)  # It would hide the recurrence.

    def forward(self, x):
        return self.mixer(self.norm(x))
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    """Built on the real package, on the GPU."""
    assert cuda.find_kernel(), "mamba-ssm's kernel is not built"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (tmp_path / "net.py").write_text(NET)
    namespace = {"__name__": "net"}
    exec(compile(NET, tmp_path / "net.py", "exec"), namespace)
    torch.manual_seed(0)
    return namespace["Net"]().cuda().eval()


def compute_error_against_gpu(bundle, net, length):
    x = torch.randn(1, length, 32)
    outputs = onnxruntime.InferenceSession(bundle / "model.fp32.onnx").run(None, {"input": x.numpy()})
    return compute_relative_error(outputs, [net(x.cuda()).detach().cpu().numpy()])


@pytest.mark.parametrize("length", [196, 16384])
def test_live_model_export_matches_cuda_kernels(net, tmp_path, length):
    (artifact,) = export_model(
        net, torch.randn(1, length, 32).cuda(), tmp_path / "bundle", ["onnx"]
    ).artifacts
    assert artifact.verification.oracle == "CUDA kernel"
    assert compute_error_against_gpu(tmp_path / "bundle", net, length) < 1e-4


def test_command_exports_gpu_checkpoint(net, tmp_path, tumamba):
    torch.save(nn.DataParallel(net).state_dict(), tmp_path / "best.pth")
    result = tumamba("export", "net.py:Net", "--weights=best.pth", "--input-shape=1,196,32", "--to=onnx")
    assert result.returncode == 0, result.stderr
    assert compute_error_against_gpu(tmp_path / "bundle", net, 196) < 1e-4


def test_bundled_model_logits_match_on_cuda():
    on_cpu, on_gpu = (TorchRunner(BUNDLED_CHECKPOINT, backend=backend) for backend in ("cpu", "cuda"))
    square = resize_to_input(np.asarray(draw_photo()[0]), on_cpu.info.tongue.input_size, "letterbox")
    image = square.transpose(2, 0, 1)[None].astype(np.float32)
    assert compute_relative_error(on_gpu(image), on_cpu(image)) < 1e-4


def test_bench_reports_cuda_kernel_row(tumamba):
    assert tumamba("export", BUNDLED_CHECKPOINT, "--to=onnx").returncode == 0
    result = tumamba("bench", "bundle", "--checkpoint", BUNDLED_CHECKPOINT, "--threads=1", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = (row for row in json.loads(result.stdout)["rows"] if row["runtime"] == "torch")
    assert (row["backend_used"], row["status"]) == ("cuda, with mamba-ssm's kernel", "ok")
