import onnx
import onnxruntime
import pytest
import torch
from precision_cases import (
    Cancellation,
    ChannelGate,
    ClassToken,
    LinearAttention,
    OutlierChannels,
    create_writer,
    run_search,
)
from torch import nn

from tumamba.export.precision.layers import check_keep_float
from tumamba.export.verification.errors import VerificationError
from tumamba.runtimes.bundle.manifest import compute_fingerprint
from tumamba.runtimes.errors import TumambaError

all_targets = pytest.mark.parametrize(
    "target", ["onnx", "tensorrt", "litert", pytest.param("coreml", marks=pytest.mark.slow)]
)
fp16_compute_targets = pytest.mark.parametrize("target", ["tensorrt", "coreml"])
TOKENS = (1, 16, 48)


@pytest.fixture(autouse=True)
def seed_weights():
    torch.manual_seed(0)


@all_targets
def test_outlier_channels_are_smoothed_without_float_layers(target, tmp_path):
    _, report, gate = run_search(target, OutlierChannels(), (1, 8, 8, 8), "int8", 0.1, tmp_path)
    assert gate.verify_count == 2  # The default plan fails.
    assert report.float_layers == []
    assert report.low_precision_share == pytest.approx(0.75)


@all_targets
def test_int8_keeps_only_harmful_layer_in_float(target, tmp_path):
    _, report, _ = run_search(target, Cancellation(offset=40), TOKENS, "int8", 0.08, tmp_path)
    assert report.float_layers == ["fragile"]
    assert report.low_precision_share == pytest.approx(3 * 48 / (4 * 48 + 4))


@fp16_compute_targets
def test_fp16_keeps_only_harmful_layer_in_float(target, tmp_path):
    _, report, _ = run_search(target, Cancellation(offset=1000), TOKENS, "fp16", 0.02, tmp_path)
    assert "fragile" in report.float_layers and "last" not in report.float_layers


@fp16_compute_targets
def test_fp16_overflow_stays_in_fp32_without_search(target, tmp_path):
    _, report, gate = run_search(target, LinearAttention(), (1, 8, 64), "fp16", 0.02, tmp_path)
    assert (gate.verify_count, report.float_layers) == (1, ["qkv"])
    assert 0.7 < report.low_precision_share < 1


@all_targets
def test_class_token_survives_default_int8_plan(target, tmp_path):
    _, report, gate = run_search(target, ClassToken(), (1, 8, 8, 8), "int8", 0.1, tmp_path)
    assert (gate.verify_count, report.float_layers) == (1, [])
    assert report.low_precision_share > 0.9


@pytest.mark.parametrize("target", ["onnx", "litert", "coreml"])
def test_keep_float_stores_float_weights(target, tmp_path):
    sizes = {}
    for name, patterns in {"default": [], "kept": ["fragile", "un*"]}.items():
        (directory := tmp_path / name).mkdir()
        path, report, _ = run_search(target, Cancellation(offset=0), TOKENS, "int8", 0.1, directory, patterns)
        sizes[name] = compute_fingerprint(path)[0]
    assert report.float_layers == ["unimportant", "fragile"]
    assert report.low_precision_share == pytest.approx(2 * 48 / (4 * 48 + 4))
    assert sizes["kept"] > sizes["default"] + 48 * 48


@pytest.mark.parametrize("target", ["onnx", "litert", "coreml"])
def test_float_layer_stores_int8_weights(target, tmp_path):
    model = nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 128))
    path, report, _ = run_search(target, model, (1, 4, 128), "int8", 0.1, tmp_path)
    assert report.low_precision_share == pytest.approx(5 / 6)
    assert compute_fingerprint(path)[0] < 0.3 * 4 * sum(x.numel() for x in model.parameters())


@all_targets
def test_keep_float_names_layers_that_a_parent_module_applies(target, tmp_path):
    """`ClassToken` multiplies by these modules' weights itself, and the scan fusion splits them."""
    patterns = ["in_proj", "x_proj"]
    _, report, _ = run_search(target, ClassToken(), (1, 8, 8, 8), "int8", 0.1, tmp_path, patterns)
    assert report.float_layers == patterns
    assert 0.4 < report.low_precision_share < 0.5


def test_unmatched_keep_float_pattern_lists_layers():
    graph = create_writer("onnx", ClassToken(), torch.zeros(1, 8, 8, 8)).graph
    check_keep_float(graph, ["norm", "*_proj", "head"])
    with pytest.raises(TumambaError, match=r"keep_float.*haed.* matches no module.*patches, .*head"):
        check_keep_float(graph, ["head", "haed"])


def test_unreachable_tolerance_names_layers(tmp_path):
    with pytest.raises(VerificationError, match=r"Relative error .* most harmful layers are: fragile, "):
        run_search("onnx", Cancellation(offset=40), TOKENS, "int8", 1e-9, tmp_path)


def test_search_advances_when_calibration_inputs_show_no_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(ChannelGate, "compute_loss", lambda self, executor: 0.0)
    _, report, _ = run_search("onnx", Cancellation(offset=40), TOKENS, "int8", 0.08, tmp_path)
    assert report.float_layers == ["fragile"]


def test_search_stops_when_calibration_inputs_never_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(ChannelGate, "compute_loss", lambda self, executor: 3.0)
    _, report, _ = run_search("onnx", Cancellation(offset=40), TOKENS, "int8", 0.08, tmp_path)
    assert report.low_precision_share > 0.7


def test_onnx_runtime_fuses_int8_kernels(tmp_path):
    path, _, _ = run_search("onnx", ClassToken(), (1, 8, 8, 8), "int8", 0.1, tmp_path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    weights = {tensor.name for tensor in graph.initializer}
    assert {"QLinearConv", "MatMulIntegerToFloat"} <= {node.op_type for node in graph.node}
    assert not weights & {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
