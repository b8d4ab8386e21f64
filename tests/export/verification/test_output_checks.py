"""The output comparison rejects errors in small channels, and accepts the rounding of correct files."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from small_models import Function
from torch import nn

from tumamba.export import ExportError, export_model
from tumamba.export.tasks.inputs import InputSet
from tumamba.export.verification.outputs import OutputReference
from tumamba.runtimes.bundle.check import MAX_TOLERANCE, compute_output_error, read_device_check
from tumamba.runtimes.runner import load_runner


def create_reference(function, shape, count=8):
    rng = np.random.default_rng(0)
    inputs = [[rng.standard_normal(shape, np.float32)] for _ in range(count)]
    return OutputReference(lambda x: [function(torch.from_numpy(x)).numpy()], InputSet("noise", inputs))


def compute_error(reference, function):
    return max(reference.compute_errors(lambda x: [function(torch.from_numpy(x)).numpy()]))


def decode_detections(x, axis, score_gain=1):
    boxes, scores = x.chunk(2, axis)
    return torch.cat([320 + 50 * boxes, (scores - 6).sigmoid() * score_gain], axis)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 8, 400), 1), ((1, 400, 8), 2), ((1, 3, 9, 9, 8), 4), ((8, 50), 0), ((1, 8), 1)]
)
def test_zeroed_scores_fail_along_any_axis(shape, axis):
    reference = create_reference(lambda x: decode_detections(x, axis), shape)
    assert compute_error(reference, lambda x: decode_detections(x, axis, 0)) > 0.5
    assert compute_error(reference, lambda x: decode_detections(x * 1.001, axis)) < 1e-2


def test_zeroed_channel_among_many_fails():
    reference = create_reference(lambda x: x, (1, 500, 32))
    assert compute_error(reference, lambda x: x * (torch.arange(500) != 7)[:, None]) > 0.2


OFFSETS = torch.linspace(-4.5, 1, 16)[:, None]
BENIGN_HEADS = {
    "logits": lambda x: x.reshape(1, -1),
    "offset logits": lambda x: 0.05 * x.reshape(1, -1) + torch.arange(1024.0).sin(),
    "nearly inactive units": lambda x: 5 * (x + OFFSETS).relu(),
    "absent classes": lambda x: (x + 4 * OFFSETS).softmax(1),
    "class probabilities": lambda x: (3 * x.mean(2) + 4 * OFFSETS.T).softmax(1),
    "constant channels": lambda x: torch.cat([x, x[:, :1] * 0, x[:, :1] * 0 + 1e-3], 1),
}


@pytest.mark.parametrize("name", BENIGN_HEADS)
@pytest.mark.parametrize(("noise", "tolerance"), [(1e-6, 1e-4), (2e-3, 2e-2), (2e-2, 1e-1)])
def test_rounding_noise_passes(name, noise, tolerance):
    torch.manual_seed(0)
    head = BENIGN_HEADS[name]
    reference = create_reference(head, (1, 16, 64))
    assert 0 < compute_error(reference, lambda x: head(x + noise * torch.randn_like(x))) < tolerance


def test_discrete_outputs_are_compared_by_agreement():
    expected = np.zeros((1, 32, 32), np.float32)
    expected[0, :2] = 18
    tied = expected.copy()
    tied[0, 5, 5] = 18
    assert compute_output_error([tied], [expected]) == 0
    assert compute_output_error([np.zeros_like(expected)], [expected]) > 0.9
    assert compute_output_error([np.roll(expected, 1, 1)], [expected]) > 0.9


def export_onnx(module, out, shape=(1, 3, 16, 16), **options):
    torch.manual_seed(0)
    return export_model(module, torch.randn(shape), out, ["onnx"], **options)


def test_cancelled_and_saturated_channels_export(tmp_path):
    def compute_outputs(x):
        cancelled = 100 * F.layer_norm(x, (16, 16)).mean((2, 3), keepdim=True).expand_as(x)
        return torch.cat([100 * x, cancelled, (x - 14).sigmoid()], 1), (-x.abs() / 4).sigmoid()

    assert len(export_onnx(Function(compute_outputs), tmp_path, precisions=["fp32", "fp16"]).artifacts) == 2


def test_probabilities_near_zero_export(tmp_path):
    manifest = export_onnx(Function(lambda x: (x.tanh() - 12).sigmoid()), tmp_path)
    check = read_device_check(tmp_path, manifest, manifest.artifacts[0])
    assert check.compute_error(load_runner(tmp_path)(*check.inputs)) <= check.tolerance <= MAX_TOLERANCE


def test_ill_conditioned_and_non_finite_scales_export(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Function(lambda x: ((x * x).sin(), (3 * x).exp())))
    (artifact,) = export_onnx(model, tmp_path).artifacts
    assert artifact.verification.inputs[1:] == ["noise in 0..1 (1)", "noise in 0..255 (1)"]


def test_sigmoid_error_amplified_at_another_scale_exports(tmp_path):
    """At 0..255 the gate is 1e-7, as large as a runtime's error in it, and multiplies values of 1e7."""
    (artifact,) = export_onnx(Function(lambda x: x + x**3 * (-x.clamp(max=16)).sigmoid()), tmp_path).artifacts
    assert "noise in 0..255 (1)" in artifact.verification.inputs


def test_finite_gross_error_at_another_scale_fails(tmp_path):
    model = Function(lambda x: F.silu(x.clamp(max=200) if torch.compiler.is_exporting() else x))
    with pytest.raises(ExportError, match=r"relative error .* on noise in 0\.\.255"):
        export_onnx(model, tmp_path)


def softplus_with_overflow_on_export(x):
    return (1 + x.exp()).log() if torch.compiler.is_exporting() else F.softplus(x)


def test_overflow_at_another_scale_fails_unless_range_is_stated(tmp_path):
    model = Function(softplus_with_overflow_on_export)
    with pytest.raises(ExportError, match=r"infinity .* on noise in 0\.\.255"):
        export_onnx(model, tmp_path)
    (artifact,) = export_onnx(model, tmp_path, pixel_range=(0, 1)).artifacts
    assert artifact.verification.inputs == ["noise in 0..1 (2)"]


def test_device_check_rejects_zeros_and_garbage(tmp_path):
    """The arrays are far smaller than the check input, which int8 therefore clips."""
    torch.manual_seed(0)
    for index in range(12):
        np.save(tmp_path / f"{index}.npy", 0.01 * torch.randn(8, 40).numpy())
    model = nn.Sequential(nn.Conv1d(8, 16, 1, bias=False), nn.ReLU(), nn.Conv1d(16, 8, 1, bias=False))
    bundle = tmp_path / "bundle"
    manifest = export_onnx(model, bundle, (1, 8, 40), precisions=["fp32", "int8"], data=tmp_path)
    assert [bool(artifact.check_outputs) for artifact in manifest.artifacts] == [False, True]
    for artifact in manifest.artifacts:
        check = read_device_check(bundle, manifest, artifact)
        (output,) = load_runner(bundle / artifact.file)(*check.inputs)
        assert check.compute_error([output]) <= check.tolerance
        for garbage in (
            0 * output,
            0 * output + output.mean(),
            output[..., ::-1],
            output / 2,
            output * np.nan,
        ):
            assert check.compute_error([garbage]) > check.tolerance
        assert (
            read_device_check(bundle, manifest, replace(artifact, tolerance=1.6)).tolerance == MAX_TOLERANCE
        )


def test_device_check_sees_small_channels(tmp_path):
    manifest = export_onnx(Function(lambda x: decode_detections(x, 2)), tmp_path, (1, 50, 8))
    check = read_device_check(tmp_path, manifest, manifest.artifacts[0])
    assert check.compute_error([check.outputs[0] * (np.arange(8) < 4)]) > MAX_TOLERANCE


class MixedScaleHead(nn.Module):
    """Per-tensor int8 erases the small features, from which the scores are computed."""

    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv1d(8, 16, 1), nn.Conv1d(16, 8, 1)
        self.features.weight.data[:8] *= 300
        self.head.weight.data[4:, :8] = 0
        self.head.weight.data[4:] *= 20

    def forward(self, x):
        boxes, scores = self.head(self.features(x).relu()).chunk(2, 1)
        return torch.cat([boxes + 320, scores.sigmoid()], 1)


@pytest.mark.parametrize("keep_float", [(), ["head"]])
def test_int8_preserves_scores_beside_boxes(tmp_path, keep_float):
    torch.manual_seed(0)
    for index in range(24):
        np.save(tmp_path / f"{index}.npy", torch.randn(8, 64).numpy())
    model, x = nn.Sequential(nn.Conv1d(8, 8, 1), MixedScaleHead()), torch.randn(1, 8, 64)
    options = {"precisions": ["int8"], "data": tmp_path, "keep_float": [f"1.{name}" for name in keep_float]}
    (artifact,) = export_onnx(model, tmp_path / "bundle", x.shape, **options).artifacts
    actual, expected = load_runner(tmp_path / "bundle")(x.numpy())[0], model(x).detach().numpy()
    assert ((actual[:, 4:] > 0.5) == (expected[:, 4:] > 0.5)).mean() > 0.95
    assert set(options["keep_float"]) <= set(artifact.float_layers)
    assert artifact.low_precision_share > 0
