import json
import shutil
import sys

import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coreml_cases import ParallelOps, create_op_cases
from drawn_photos import draw_photo
from precision_cases import create_writer
from small_models import Function
from tiny_presets import get_tiny_preset
from torch import nn

from tumamba.export import export_model
from tumamba.export.pipeline import ExportError
from tumamba.export.targets.coreml.writer import CoreMLWriter
from tumamba.models import build
from tumamba.models.torch_runner import get_model_info
from tumamba.runtimes.bundle.check import compute_relative_error, read_check
from tumamba.runtimes.bundle.manifest import METADATA_KEY, ModelInfo
from tumamba.runtimes.runners.coreml import CoreMLRunner, import_coremltools

if not CoreMLWriter.is_installed():
    pytest.skip("requires the coreml extra", allow_module_level=True)
ct = import_coremltools()

from tumamba.export.targets.coreml import ops as coreml_ops  # noqa: E402
from tumamba.export.targets.coreml import passes as coreml_passes  # noqa: E402
from tumamba.export.targets.coreml.evaluator import Evaluator, load_program  # noqa: E402

requires_macos = pytest.mark.skipif(sys.platform != "darwin", reason="Core ML runs only on macOS 14 or later")
requires_no_macos = pytest.mark.skipif(sys.platform == "darwin", reason="requires a machine without Core ML")
torch.manual_seed(0)
NET = build(get_tiny_preset("tumamba")).eval()


def compute_errors(writer, module, x, precision, directory):
    """Return the relative error of each output of the saved package."""
    writer.write(directory / "model.mlpackage", precision, [])
    outputs = Evaluator(load_program(directory / "model.mlpackage"))(x.numpy())
    with torch.no_grad():
        expected = [np.atleast_1d(y.numpy()) for y in module(x)]
    return [compute_relative_error([a], [b]) for a, b in zip(outputs, expected, strict=True)]


def list_ops(package):
    return [op for op in load_program(package).operations if op.op_type != "const"]


def create_photo(seed):
    pixels = np.asarray(draw_photo()[0].rotate(40 * seed).resize((64, 64)), np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("coreml")
    writer = create_writer("coreml", NET, torch.zeros(1, 3, 64, 64), get_model_info(NET))
    paths = {precision: directory / f"{precision}.mlpackage" for precision in ("fp32", "fp16", "int8")}
    for precision, path in paths.items():
        writer.write(path, precision, [[create_photo(seed)] for seed in range(3)])
    return paths


@pytest.mark.slow
def test_common_ops_match_pytorch(tmp_path):
    cases, x = create_op_cases(), torch.randn(1, 8, 6, 10)
    module = ParallelOps(cases.values())
    writer = create_writer("coreml", module, x)
    for precision, tolerance in (("fp32", 2e-6), ("fp16", 5e-3)):
        errors = zip(cases, compute_errors(writer, module, x, precision, tmp_path), strict=True)
        assert {name: error for name, error in errors if not error < tolerance} == {}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op_type", ["max_pool", "avg_pool", "conv", "conv_transpose"])
def test_spatial_evaluators_match_pytorch(op_type, rank):
    """These look up their PyTorch function by name."""
    x, weight = torch.randn(1, 2, *[4] * rank), torch.randn(2, 2, *[2] * rank)
    is_pool = op_type.endswith("pool")
    expected = getattr(F, f"{op_type}{rank}d")(x, 2 if is_pool else weight, stride=2)
    options = {"strides": [2] * rank, "pad_type": "valid", "pad": [0, 0] * rank}
    if is_pool:
        options |= {"kernel_sizes": [2] * rank, "exclude_padding_from_average": False}
    else:
        options |= {"weight": weight, "dilations": [1] * rank, "groups": 1}
    actual = coreml_ops.OPS[op_type](x=x, size=list(expected.shape[2:]), **options)
    torch.testing.assert_close(actual, expected)


def test_fp16_norms_avoid_overflow_and_underflow(tmp_path, monkeypatch):
    def rms_norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    norms = [nn.LayerNorm(64), nn.AdaptiveAvgPool2d(1), nn.GroupNorm(1, 2), nn.InstanceNorm2d(2), rms_norm]
    module, x = ParallelOps([*norms, F.softplus, lambda x: F.softplus(x - 7)]), torch.rand(1, 2, 64, 64)
    writer = create_writer("coreml", module, x)
    for scale in (0.01, 1.0, 30000.0):
        assert max(compute_errors(writer, module, x * scale, "fp16", tmp_path)) < 5e-3

    monkeypatch.setattr(coreml_passes, "rescale_reduction", lambda op: None)
    monkeypatch.setattr(coreml_passes, "_find_variance_ops", lambda op: [])
    unprotected_errors = compute_errors(writer, module, x * 30000, "fp16", tmp_path)
    assert [error > 0.5 for error in unprotected_errors[:5]] == [True, True, True, False, True]


def test_tongue_package_interface_and_metadata(packages):
    for path in packages.values():
        spec = ct.models.MLModel(str(path), skip_model_load=True).get_spec()
        (image,), metadata = spec.description.input, spec.description.metadata.userDefined
        assert spec.WhichOneof("Type") == "mlProgram"
        assert (image.name, image.type.imageType.width, image.type.imageType.height) == ("image", 64, 64)
        assert image.type.imageType.colorSpace == image.type.imageType.RGB
        arrays = {x.name: x.type.multiArrayType for x in spec.description.output}
        assert [(name, x.ArrayDataType.Name(x.dataType), x.shape) for name, x in arrays.items()] == [
            ("logits", "FLOAT32", [1, 1, 64, 64]),
            ("labels", "INT32", [64, 64]),
        ]
        assert msgspec.json.decode(metadata[METADATA_KEY], type=ModelInfo) == get_model_info(NET)
        assert metadata["com.apple.coreml.model.preview.type"] == "imageSegmenter"
        assert json.loads(metadata["com.apple.coreml.model.preview.params"])["labels"][1] == "tongue"
        files = [file for file in path.rglob("*") if file.is_file()]
        assert {file.name for file in files} == {"Manifest.json", "model.mlmodel", "weight.bin"}
        assert not any(b".py" in file.read_bytes() for file in files if file.name != "weight.bin")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("int8", 5e-2)])
def test_tongue_package_matches_pytorch(packages, precision, tolerance):
    evaluate = Evaluator(load_program(packages[precision]))
    for image in (create_photo(5), create_photo(0) * 0, create_photo(0) * 0 + 255):
        logits, labels = evaluate(image)
        assert compute_relative_error([logits], [NET(torch.from_numpy(image)).detach().numpy()]) < tolerance
        assert np.array_equal(labels, logits[0, 0] > 0)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_low_precision_meets_neural_engine_constraints(packages, precision):
    compute_ops = [op for op in list_ops(packages[precision]) if op.op_type != "cast"]
    assert not any(op.blocks or "gather" in op.op_type or op.op_type == "softplus" for op in compute_ops)
    results = [x for op in compute_ops for x in op.outputs]
    assert max(x.rank for x in results) == 4
    assert ct.converters.mil.mil.types.fp32 not in {x.dtype for x in results}


def test_int8_excludes_scan_projections_and_last_layer(packages):
    layers = [op for op in list_ops(packages["int8"]) if op.op_type in ("conv", "conv_transpose", "linear")]
    quantized = [op for op in layers if op.x.op.op_type == "dequantize"]
    assert all(op.weight.op.quantized_data.val.dtype == np.int8 for op in quantized)
    assert len(quantized) > len(layers) / 2 and layers[-1] not in quantized
    projections = [op for op in layers if op.op_type == "conv" and op.groups.val == 4]
    assert len(projections) == 6 and not set(projections) & set(quantized)


def test_evaluator_reads_saved_weights(packages, tmp_path):
    copy = shutil.copytree(packages["fp32"], tmp_path / "copy.mlpackage")
    (weights,) = copy.rglob("weight.bin")
    kernel = NET.body.attention[0].restore.weight.detach().numpy().tobytes()
    weights.write_bytes(weights.read_bytes().replace(kernel, bytes(len(kernel))))
    changed, original = (
        Evaluator(load_program(path))(create_photo(0))[:1] for path in (copy, packages["fp32"])
    )
    assert compute_relative_error(changed, original) > 1e-4


@requires_no_macos
def test_op_without_evaluator_fails_export(tmp_path, monkeypatch):
    monkeypatch.delitem(coreml_ops.OPS, "conv")
    with pytest.raises(ExportError, match=r"no evaluator for operator conv"):
        export_model(nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3), tmp_path / "out", ["coreml"])
    assert not (tmp_path / "out").exists()


def test_aliased_outputs_export_reproducibly(tmp_path):
    class AliasedOutputs(nn.Module):
        def forward(self, x, y):
            z = x * y
            return {"z.1": z, "state": z, "x": x, "sum": z.abs().sum()}

    inputs = [torch.randn(2, 3), torch.randn(3)]
    first, second = (
        export_model(AliasedOutputs(), inputs, tmp_path / x, ["coreml"]).artifacts[0] for x in "ab"
    )
    assert first.verification.error < 1e-6
    assert first.sha256 == second.sha256


def test_assignment_into_a_tensor_too_large_to_fold_its_indices(tmp_path):
    def clear_first_token(x):
        y = x.roll(1, 1)
        y[:, 0] = 0
        return y

    manifest = export_model(Function(clear_first_token), torch.randn(2, 300, 512), tmp_path, ["coreml"])
    assert manifest.artifacts[0].verification.error == 0


def test_fixed_permutation_and_int64_input(tmp_path):
    class Permuted(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.order = nn.Embedding(5000, 4), torch.tensor([2, 0, 5, 1, 4, 3])

        def forward(self, ids):
            x = self.embedding(ids)
            y = torch.zeros_like(x)
            y[:, self.order] = x.cumsum(1)
            return y, ids + 1

    ids = torch.tensor([[4999, 3, 2049, 7, 0, 4097]])
    manifest = export_model(Permuted(), ids, tmp_path, ["coreml"], ["fp32", "fp16"])
    assert manifest.inputs[0].dtype == "int64"
    assert manifest.artifacts[0].verification.error < 1e-6


@requires_macos
def test_every_backend_matches_pytorch(tmp_path):
    manifest = export_model(NET, torch.zeros(1, 3, 64, 64), tmp_path, ["coreml"], ["fp32", "fp16"])
    inputs, expected = read_check(tmp_path, manifest)
    for artifact in manifest.artifacts:
        assert artifact.verification.method == "run natively"
        for backend in CoreMLRunner.detect_backends():
            runner = CoreMLRunner(tmp_path / artifact.file, backend=backend.name)
            assert compute_relative_error(runner(*inputs), expected) <= artifact.tolerance
            share = runner.collect_diagnostics(inputs).get("accelerated_share", 0)
            assert share == 0 or backend.name in ("all", "cpu_and_ne")
