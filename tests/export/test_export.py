import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from small_models import Block, Function, export_onnx
from torch import nn

from tumamba.export import ExportError, export_model
from tumamba.export.graph import decompositions, stable_ops
from tumamba.export.targets.onnx.writer import OnnxWriter
from tumamba.runtimes.bundle.check import compute_relative_error, read_check
from tumamba.runtimes.bundle.manifest import read_manifest
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runner import load_runner
from tumamba.scan import oracle, selective_scan
from tumamba.scan.cases import generate_scan_inputs


class Branches(nn.Module):
    """Three independent scans with separate outputs, and a fourth that depends on one of them."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        for block in self.blocks:
            block.D.zero_()

    def forward(self, x, y):
        first, second, third = (block(z) for block, z in zip(self.blocks, (x, y, x * y), strict=False))
        return {"sides": [first, second], "after": self.blocks[3](1000 * third), "absent": None}


@pytest.mark.parametrize("lowering", ["scan", "chunked"])
def test_merged_scans_and_nested_outputs_on_stock_onnxruntime(tmp_path, lowering):
    model, inputs = Branches(), [torch.randn(2, 4, 11), torch.randn(2, 4, 11)]
    manifest = export_model(
        model, [torch.zeros_like(x) for x in inputs], tmp_path, ["onnx"], lowering=lowering
    )
    assert model.training

    scans = manifest.artifacts[0].verification.scans
    assert [(scan.shape[1], scan.lowering) for scan in scans] == [(3, lowering), (1, lowering)]
    assert [spec.name for spec in manifest.outputs] == ["sides_0", "sides_1", "after"]
    file = tmp_path / "model.fp32.onnx"
    session = onnxruntime.InferenceSession(file)
    outputs = session.run(None, {f"input_{i}": x.numpy() for i, x in enumerate(inputs)})
    result = model(*inputs)
    assert (
        compute_relative_error(outputs, [x.detach().numpy() for x in (*result["sides"], result["after"])])
        < 1e-5
    )

    saved = onnx.load(file)
    function_ops = {node.op_type for function in saved.functions for node in function.node}
    assert ("Scan" in function_ops) == (lowering == "scan")
    assert str(Path(__file__).parent).encode() not in file.read_bytes()
    check_inputs, expected = read_check(tmp_path, manifest)
    assert compute_relative_error(load_runner(tmp_path)(*check_inputs), expected) < 1e-5


def test_last_state_and_constant_B_export(tmp_path):
    class Stateful(Block):
        def forward(self, u):
            A = -self.A_log.exp()
            return selective_scan(u, u, A, self.A_log, u[:, :2], delta_softplus=True, return_last_state=True)

    manifest = export_onnx(Stateful(), tmp_path, lowering="scan")
    assert [spec.shape for spec in manifest.outputs] == [(1, 4, 20), (1, 4, 2)]


def test_scan_mismatching_recorded_kernel_outputs_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(oracle, "RECORDING", tmp_path / "recorded.safetensors")
    inputs = generate_scan_inputs(oracle.RECORDED_SHAPE)
    mismatching = (*inputs, 1.001 * oracle.compute_reference_output(inputs).contiguous())
    save_file({name: x[None] for name, x in zip(oracle.FIELDS, mismatching, strict=True)}, oracle.RECORDING)
    with pytest.raises(ExportError, match="recorded kernel outputs"):
        export_onnx(Block(), tmp_path / "bundle", lowering="scan")


def test_graph_specialized_to_traced_input_fails(tmp_path):
    class TraceDependent(nn.Module):
        def forward(self, x):
            return x * 0 if torch.compiler.is_exporting() else x

    with pytest.raises(ExportError, match="The output is wrong"):
        export_model(TraceDependent(), torch.zeros(1, 4), tmp_path / "bundle", ["onnx"])
    assert not (tmp_path / "bundle").exists()


def test_normalization_in_graph(tmp_path):
    model, x = nn.Conv2d(3, 2, 1), torch.rand(1, 3, 4, 4)
    export_onnx(model, tmp_path, x.shape, mean=[0.1, 0.2, 0.3], std=[0.5])
    expected = model((x - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5)
    assert compute_relative_error(load_runner(tmp_path)(x.numpy()), [expected.detach().numpy()]) < 1e-6


def test_low_precision_file_size_and_scan_error(tmp_path):
    model = nn.Sequential(
        nn.Conv1d(4, 256, 3), nn.ReLU(), nn.Conv1d(256, 256, 1), nn.Conv1d(256, 4, 1), Block()
    )
    (tmp_path / "data").mkdir()
    for index in range(24):
        np.save(tmp_path / "data" / f"{index}.npy", torch.randn(4, 20).numpy())
    options = {"precisions": ["fp32", "fp16", "int8"], "data": tmp_path / "data", "lowering": "scan"}
    fp32, fp16, int8 = export_onnx(model, tmp_path / "bundle", **options).artifacts
    assert fp16.size_bytes < 0.55 * fp32.size_bytes
    assert int8.size_bytes < 0.35 * fp32.size_bytes
    assert fp16.verification.scans[0].error < 1e-5


class Unexportable(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x.relu()).sin()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (
            torch.special.i1e,
            r"operator aten.special_i1e.default for target=onnx in 1 \(.*test_export.py:\d+\)",
        ),
        (lambda x: x if x.sum() > 0 else -x, r"Cannot capture .* in Unexportable \(.*test_export.py:\d+\)"),
        (lambda x: x @ x, r"Cannot run the model on inputs of \(1, 4, 20\) in Unexportable"),
        (lambda x: x + torch.randn_like(x), "draws random numbers"),
    ],
)
def test_unsupported_model_error_names_source_line(tmp_path, step, cause):
    with pytest.raises(TumambaError, match=cause):
        export_onnx(nn.Sequential(nn.Tanh(), Unexportable(step)), tmp_path)
    assert not list(tmp_path.iterdir())


def test_converter_failure_unrelated_to_any_operator_blames_none(tmp_path, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("converter is broken")

    monkeypatch.setattr(OnnxWriter, "write_fp32", raise_error)
    with pytest.raises(ExportError, match="Conversion to fp32 failed for target=onnx: converter is broken"):
        export_onnx(Function(lambda x: x.relu().argmax(1)), tmp_path)


def test_stateful_model_error_names_buffer(tmp_path):
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 4, 20))

        def forward(self, x):
            return self.total.add_(x) * 2

    with pytest.raises(TumambaError, match="forward writes total"):
        export_onnx(Accumulator(), tmp_path)


@pytest.mark.slow
def test_command_passes_capture_options_and_prints_loop_warning(tumamba, tmp_path):
    (tmp_path / "net.py").write_text("""
import torch
class Net(torch.nn.Module):
    def forward(self, tokens, decay):
        x, state = torch.nn.functional.dropout(tokens.float(), 0.5), 0
        for step in range(x.shape[1]):
            state = (decay * state + x[:, step]).tanh()
        return state
""")
    options = "--input-dtype", "int64", "--forward-kwargs", '{"decay": 0.5}', "--deterministic"
    result = tumamba("export", "net.py:Net", "--input-shape", "2,70", "--to", "onnx", *options)
    assert result.returncode == 0, result.stderr
    assert re.search(r"WARNING: .*net\.py:\d+", result.stderr + result.stdout)
    manifest = read_manifest(tmp_path / "bundle")
    assert (manifest.inputs[0].dtype, manifest.forward_kwargs) == ("int64", {"decay": "0.5"})


def test_dynamic_axes_are_verified_at_other_sizes(tmp_path):
    model, x = Block(), torch.randn(5, 4, 37)
    manifest = export_model(model, torch.randn(1, 4, 20), tmp_path, dynamic_axes=[0, 2])
    (artifact,) = manifest.artifacts
    assert manifest.inputs[0].dynamic_axes == manifest.outputs[0].dynamic_axes == [0, 2]
    assert sum(", at " in description for description in artifact.verification.inputs) >= 3
    assert compute_relative_error(load_runner(tmp_path)(x.numpy()), [model(x).detach().numpy()]) < 1e-5


def test_dynamic_artifact_that_is_wrong_at_other_sizes_fails(tmp_path):
    model = Function(lambda x: x / (20 if torch.compiler.is_exporting() else x.shape[2]))
    with pytest.raises(ExportError, match=r"The output is wrong .*, at 1x4x\d+"):
        export_onnx(model, tmp_path, dynamic_axes=[2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"targets": ["tflite"]}, "Choose from onnx, litert"),
        ({"precisions": ["int8"]}, "`data`"),
        ({"pixel_range": [255]}, "black and white"),
        ({"targets": ["litert"], "lowering": "scan"}, "no lowering"),
        ({"targets": ["litert"], "dynamic_axes": [2]}, "litert needs static shapes"),
        ({"mean": [1, 2]}, "1 or 4 values"),
    ],
)
def test_invalid_arguments(tmp_path, options, cause):
    with pytest.raises(TumambaError, match=cause):
        export_model(Block(), torch.zeros(1, 4, 5), tmp_path, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 3e-3)])
def test_softplus_accuracy_at_extremes(dtype, tolerance):
    x = torch.cat([torch.linspace(-9, 30, 500), torch.tensor([100.0, 6e4])]).to(dtype)
    assert (stable_ops.softplus(x) / F.softplus(x.double()) - 1).abs().max() < tolerance


@pytest.mark.parametrize(
    "equation",
    ["b k d l, k c d -> b k c l", "bkrl,kdr->bkdl", "bhid,bhjd->bhij", "ab,ab->ab", "ab,bc->c", "ab,bc"],
)
def test_einsum_as_matmul(equation):
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    operands = [torch.randn([2 + ord(axis) % 5 for axis in term]) for term in terms]
    torch.testing.assert_close(
        decompositions.einsum_as_matmul(equation, operands), torch.einsum(equation, *operands)
    )
