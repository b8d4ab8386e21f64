"""Each rule of the GPU delegate on a one-op graph, and the pass that makes that op legal."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert", reason="the litert extra is not installed")

from tumamba.export.targets.litert.gpu_rules import find_unsupported_ops
from tumamba.export.targets.litert.graph import Graph
from tumamba.export.targets.litert.passes import legalization, rank
from tumamba.runtimes.runners.litert import CpuInterpreter

IMAGE = (2, 3, 4, 5)


def create_graph(op_type, operands, shape, **options):
    """In `operands`, a tuple is an input's shape, a list an int32 constant, and an array a constant."""
    graph = Graph()
    graph.scope = "head"
    inputs = []
    for operand in operands:
        if isinstance(operand, tuple):
            graph.inputs.append(tensor := graph.add_tensor(operand))
        else:
            tensor = (
                graph.add_int32_constant(operand)
                if isinstance(operand, list)
                else graph.add_constant(operand)
            )
        inputs.append(tensor)
    graph.outputs.append(graph.emit_op(op_type, inputs, shape, **options))
    return graph


def create_constant(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("op_type", "operands", "shape", "violation", "graph_pass"),
    [
        ("SLICE", [(4, 6), [1, 2], [2, 3]], (2, 3), "rank below 3", rank.raise_slice_rank),
        ("PAD", [(2, 3, 4), [[0, 0], [1, 0], [0, 2]]], (2, 4, 6), "rank other than 4", rank.split_pad),
        (
            "BROADCAST_TO",
            [(2, 1), [2, 3]],
            (2, 3),
            "unsupported op type",
            legalization.replace_broadcast_with_mul,
        ),
        (
            "MUL",
            [IMAGE, create_constant(2, 1, 4, 1)],
            IMAGE,
            "batch size",
            legalization.replace_constant_operands,
        ),
        ("ADD", [(2, 3, 4, 1), IMAGE], IMAGE, "first computed", legalization.reorder_add_operands),
        ("ADD", [(2, 3, 4, 1), (2, 3, 1, 5)], IMAGE, "first computed", legalization.reorder_add_operands),
        (
            "ADD",
            [create_constant(5), (2, 3, 4, 1)],
            IMAGE,
            "first computed",
            legalization.reorder_add_operands,
        ),
    ],
)
def test_pass_removes_violation_and_keeps_result(op_type, operands, shape, violation, graph_pass):
    graph = create_graph(op_type, operands, shape, version=2 if op_type == "BROADCAST_TO" else 1)
    (line,) = find_unsupported_ops(graph)
    assert line.startswith(f"{op_type} (1) in head: ") and violation in line
    inputs = [create_constant(*graph.get_shape(tensor)) for tensor in graph.inputs]
    expected = CpuInterpreter(graph.serialize(), 1)(inputs)
    graph_pass(graph)
    assert find_unsupported_ops(graph) == []
    np.testing.assert_array_equal(CpuInterpreter(graph.serialize(), 1)(inputs), expected)


@pytest.mark.parametrize(
    ("op_type", "operands", "shape", "options", "violation"),
    [
        ("GATHER_ND", [IMAGE, [[1]]], (1, 3, 4, 5), {}, "unsupported op type"),
        ("REVERSE_V2", [IMAGE, [1]], IMAGE, {}, "unsupported op type"),
        ("EXP", [(1, *IMAGE)], (1, *IMAGE), {}, "rank above 4"),
        ("EXP", [()], (), {}, "rank 0"),
        ("EXP", [create_constant(3)], (3,), {}, "no computed input"),
        ("SOFTMAX", [IMAGE], IMAGE, {"beta": 1.0, "version": 3}, "version 3"),
        ("SOFTMAX", [IMAGE], IMAGE, {"beta": 2.0}, "beta"),
        ("MUL", [IMAGE, (4, 5)], IMAGE, {}, "between these ranks"),
        ("BATCH_MATMUL", [create_constant(4, 4), IMAGE], IMAGE, {}, "on the right"),
        ("BATCH_MATMUL", [IMAGE, IMAGE], (2, 3, 4, 4), {"adjY": True}, "ignored"),
        ("GATHER", [IMAGE, [0, 2]], (2, 3, 2, 5), {"axis": 2}, "width axis"),
        ("GATHER", [IMAGE, [[0, 2]]], (1, 2, 3, 4), {"axis": 0}, "rank 1"),
        ("CONCATENATION", [(1, 3), create_constant(1, 3)], (2, 3), {"axis": 0}, "constant input"),
    ],
)
def test_violation_is_reported(op_type, operands, shape, options, violation):
    (line,) = find_unsupported_ops(create_graph(op_type, operands, shape, **options))
    assert violation in line


def test_pad_before_average_pool_is_separated():
    graph = create_graph("PAD", [IMAGE, [[0, 0], [1, 0], [0, 0], [0, 0]]], (2, 4, 4, 5))
    options = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    graph.outputs = [graph.emit_op("AVERAGE_POOL_2D", graph.outputs, (2, 2, 2, 5), **options)]
    assert find_unsupported_ops(graph) == ["PAD (1) in head: merged into its reader, which pads differently"]
    legalization.insert_identity_after_pad(graph)
    assert find_unsupported_ops(graph) == []
