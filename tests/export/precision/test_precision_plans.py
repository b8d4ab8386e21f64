import numpy as np
import pytest
import torch
import torch.nn.functional as F
from precision_cases import Cancellation, ChannelGate, create_writer
from torch import nn

from tumamba.export import export_model
from tumamba.export.precision.policy import Level
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.runner import TARGETS, load_runner
from tumamba.scan import chunk_scan

SHAPE = (1, 8, 8, 8)


class LayerVariants(nn.Module):
    """Each form of layer, on channels of unequal scale so that the refined plan rescales them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.logspace(-1, 1, 8).reshape(8, 1, 1))
        self.grouped, self.depthwise = nn.Conv2d(8, 8, 3, 1, 1, groups=2), nn.Conv2d(8, 16, 3, 1, 1, groups=8)
        self.shared, self.up = nn.Conv2d(8, 8, 1, bias=False), nn.ConvTranspose2d(24, 8, 2, 2)
        self.linear = nn.Linear(64, 64)
        self.left, self.right = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        x = self.grouped(x * self.scales).relu()
        y = F.relu6(self.shared(x)) + self.shared(x.tanh())
        x = F.max_pool2d(self.up(torch.cat([y, self.depthwise(x)], 1)), 2).flatten(2)
        x = self.linear(self.left @ x.tanh()).relu()
        return torch.addmm(self.right[0], x.flatten(0, 1), self.right).reshape(x.shape)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "tensorrt", "litert", "coreml"])
def test_every_layer_form_matches_pytorch_at_every_level(target, tmp_path):
    torch.manual_seed(0)
    model = LayerVariants().eval()
    writer = create_writer(target, model, torch.zeros(SHAPE))
    gate = ChannelGate(writer, model, "int8", 1, SHAPE)
    policy = writer.create_policy("int8", gate.calibration)
    assert len(policy.layers) == 8
    errors = {}
    for name, level, refine in (
        ("plain", Level.LOW, False),
        ("refined", Level.LOW, True),
        ("weights", Level.LOW_WEIGHTS, False),
    ):
        path = tmp_path / (name + TARGETS[target].suffix)
        policy.graph.write(path, policy.create_plan(dict.fromkeys(policy.layers, level), refine))
        errors[name] = gate.verify(path)
    writer.compile_artifact(tmp_path / ("refined" + TARGETS[target].suffix))
    assert errors["weights"] < 0.01 and errors["refined"] < errors["plain"] < 0.1, errors


def export_int8(model, shape, directory, **options):
    for index, sample in enumerate(np.random.default_rng(0).normal(size=(32, *shape))):
        np.save(directory / f"{index}.npy", sample.astype(np.float32))
    manifest = export_model(
        model, torch.randn(shape), directory / "out", ["onnx"], ["int8"], directory, **options
    )
    return manifest.artifacts[0]


def test_int8_with_dynamic_axes(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1), nn.Conv2d(16, 2, 1)
    )
    assert export_int8(model, (1, 8, 16, 16), tmp_path, dynamic_axes=[0, 2, 3]).low_precision_share > 0.9
    x = torch.randn(2, 8, 11, 21)
    actual = load_runner(tmp_path / "out" / "model.int8.onnx", 1)(x.numpy())
    assert compute_relative_error(actual, [model(x).detach().numpy()]) < 0.1


def test_search_ranks_layers_behind_argmax(tmp_path):
    class Labels(Cancellation):
        def forward(self, x):
            return super().forward(x).argmax(1)

    torch.manual_seed(0)
    artifact = export_int8(Labels(offset=400), (1, 64, 48), tmp_path)
    assert artifact.float_layers == ["fragile"]


def test_search_backpropagates_through_chunk_scan(tmp_path):
    class Mamba2(Cancellation):
        def forward(self, x):
            y = super().forward(x).transpose(1, 2)[:, :, None]
            x, B = y.reshape(1, -1, 2, 2), y + 1
            return chunk_scan(x, x[..., 0].sigmoid(), -torch.ones(2), B, B - 2, 8).flatten(1)

    torch.manual_seed(0)
    assert export_int8(Mamba2(offset=200), (1, 16, 48), tmp_path).float_layers == ["fragile"]
