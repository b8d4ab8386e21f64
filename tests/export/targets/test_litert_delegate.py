"""`lowering="fused"`, and the delegate that runs its custom op."""

import os
import subprocess

import numpy as np
import pytest
import torch

pytest.importorskip("ai_edge_litert", reason="the litert extra is not installed")

from ai_edge_litert.interpreter import Interpreter, load_delegate
from fused_op_cases import INPUTS, generate_case
from scan_blocks import FourDirectionBlock, SequenceBlock

from tumamba.export import export_model
from tumamba.export.targets.fusion.fused_scan import FusedScan
from tumamba.export.targets.litert.convert import LiteRTRecorder
from tumamba.export.targets.litert.graph import Graph
from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bundle.check import compute_relative_error
from tumamba.runtimes.kernels.reference import compute_fused_op
from tumamba.runtimes.runners.litert import CpuInterpreter
from tumamba.scan.kernels.schema import SELECTIVE_SCAN


def create_scan_graph(inputs, attributes):
    """Return a graph of one custom op with constant operands, and its expected outputs."""
    expected = compute_fused_op(SELECTIVE_SCAN.name, inputs, attributes)
    options = {name: bool(attributes.get(name)) for name in SELECTIVE_SCAN.attributes}
    scan = FusedScan("chunked", **options, returns_state=True, order=inputs.get("order"))
    operands = [torch.tensor(inputs[name]) if name in inputs else None for name in INPUTS[:-1]]
    recorder = LiteRTRecorder(graph := Graph())
    outputs = recorder.record_fused_scan(scan, operands, list(map(torch.tensor, expected)))
    graph.outputs = [recorder.get_handle(x).tensor for x in outputs]
    return graph, expected


def create_inputs(state=3, rank=2):
    shapes = {
        "u": (1, 9, 2, 40),
        "delta": (1, 9, 2, rank),
        "A": (2, state, 40),
        "delta_weight": (2, rank, 40),
    }
    shapes |= dict.fromkeys("BC", (1, 9, 2, state))
    inputs = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}
    return inputs | {"A": -inputs["A"], "order": np.tile(np.arange(9, dtype=np.int32), (2, 1))}


def test_delegate_matches_reference():
    largest = create_inputs(state=257, rank=257), {}
    for inputs, attributes in (*(generate_case(SELECTIVE_SCAN.name, seed) for seed in range(24)), largest):
        graph, expected = create_scan_graph(inputs, attributes)
        assert compute_relative_error(CpuInterpreter(graph.serialize(), 1)([]), expected) < 1e-5


def replace_input(name, value):
    return lambda graph, op: op.inputs.__setitem__(INPUTS.index(name), graph.add_constant(value))


def resize_output(index, shape):
    return lambda graph, op: setattr(graph.tensors[op.outputs[index]], "shape", shape)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (replace_input("B", np.ones((1, 8, 2, 3), np.float32)), "B must have the non-empty shape"),
        (replace_input("A", np.ones((2, 3), np.float32)), "A must have rank 3"),
        (replace_input("C", np.ones((1, 9, 2, 3), np.int8)), "C must be float32"),
        (replace_input("order", np.full((2, 9), 9, np.int32)), "order must hold token indices"),
        (resize_output(0, (1, 9, 2, 39)), "the shape of y does not match"),
        (resize_output(1, (16,)), "the workspace is too small"),
        (resize_output(2, (1, 2, 2, 40)), "the shape of last_state does not match"),
        (lambda graph, op: op.inputs.pop(), "expected 10 inputs"),
        (lambda graph, op: setattr(op, "customOptions", None), "expected 3 bytes of options"),
    ],
)
def test_mismatched_operand_is_an_error(corrupt, message):
    graph, _ = create_scan_graph(create_inputs(), {})
    corrupt(graph, graph.ops[0])
    with pytest.raises(RuntimeError, match=message):
        CpuInterpreter(graph.serialize(), 1)([])


def test_stock_runtime_needs_only_the_delegate():
    graph, expected = create_scan_graph(create_inputs(), {})
    with pytest.raises(RuntimeError, match="unresolved custom op: TumambaSelectiveScan"):
        Interpreter(model_content=graph.serialize()).allocate_tensors()
    delegate = load_delegate(str(get_kernel_library_path()))
    interpreter = Interpreter(model_content=graph.serialize(), experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(actual, expected[0], rtol=1e-5)


def test_delegate_loads_in_tflite_runtime(tmp_path):
    if not (python := os.environ.get("TFLITE_RUNTIME_PYTHON")):
        pytest.skip("TFLITE_RUNTIME_PYTHON does not name the Python of a venv with tflite-runtime")
    graph, expected = create_scan_graph(create_inputs(), {})
    (tmp_path / "scan.tflite").write_bytes(graph.serialize())
    script = """
import numpy, sys
from tflite_runtime.interpreter import Interpreter, load_delegate
interpreter = Interpreter("scan.tflite", experimental_delegates=[load_delegate(sys.argv[1])])
interpreter.allocate_tensors()
interpreter.invoke()
numpy.save("y.npy", interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
"""
    subprocess.run([python, "-c", script, get_kernel_library_path()], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("create_model", "shape", "precisions"),
    [
        (FourDirectionBlock, (2, 5, 7, 6), ["fp32"]),
        (lambda: SequenceBlock(order="last_state"), (1, 35, 6), ["fp32", "fp16", "int8"]),
    ],
)
def test_fused_export_is_verified(create_model, shape, precisions, tmp_path):
    torch.manual_seed(0)
    (data := tmp_path / "data").mkdir()
    for index in range(24):
        np.save(data / f"{index}.npy", torch.randn(shape).numpy())
    out = tmp_path / "bundle"
    manifest = export_model(
        create_model(), torch.randn(shape), out, ["litert"], precisions, data, lowering="fused"
    )
    for artifact in manifest.artifacts:
        graph = Graph((out / artifact.file).read_bytes())
        assert list(map(graph.get_op_type, graph.ops)).count("CUSTOM") == 1
        assert artifact.min_runtime == "TensorFlow Lite 2.14 with tumamba's delegate"
        assert {check.lowering for check in artifact.verification.scans} == {"fused"}
    assert list((out / "kernels" / "android-arm64").iterdir())
