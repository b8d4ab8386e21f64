"""Time a .tflite file module by module.

LiteRT's Python API has no profiler. So each run of consecutive ops from one module becomes a model of its
own, which runs on the real intermediate tensors and with the same delegates.
"""

import itertools
import json
import statistics
from collections import defaultdict
from copy import copy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ...bundle.manifest import METADATA_KEY
from ...errors import TumambaError
from ...runners.litert import CpuInterpreter, read_metadata, to_channels_last
from ...utils.timing import sample_latencies

OUTPUT_MODULES_KEY = "tumamba_output_modules"


def profile_modules(
    path: Path, backend: str, threads: int | None, inputs: list[np.ndarray], run_count: int
) -> dict[str, float]:
    """Measure each module's time. The interface is that of `profiling.onnx.profile_modules`."""
    if find_spec("ai_edge_litert") is None:
        raise TumambaError("Profiling needs ai-edge-litert; tflite-runtime has no schema.")
    content = path.read_bytes()
    if not (output_modules := read_metadata(content, OUTPUT_MODULES_KEY)):
        return {}
    model = import_module("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(content)
    graph = model.subgraphs[0]
    # A tensor is named after its module, except for an output, whose module is in the metadata.
    names = [(tensor.name or b"").decode() for tensor in graph.tensors]
    for index, name in zip(graph.outputs, json.loads(output_modules), strict=True):
        names[index] = name
    ops, constant_ops = _split_constant_ops(graph)
    last_uses = {int(index): position for position, op in enumerate(ops) for index in op.inputs}
    last_uses |= dict.fromkeys(map(int, graph.outputs), len(ops))
    values = {
        int(index): np.asarray(to_channels_last(array), order="C")
        for index, array in zip(graph.inputs, inputs, strict=True)
    }

    times_ms: dict[str, float] = defaultdict(float)
    end = 0
    for module, group in itertools.groupby(ops, lambda op: names[op.outputs[0]].partition("/")[0]):
        segment = list(group)
        end += len(segment)
        input_indices = sorted({int(index) for op in segment for index in op.inputs} & values.keys())
        output_indices = [int(x) for op in segment for x in op.outputs if last_uses.get(int(x), -1) >= end]
        if not output_indices:
            continue
        segment = _add_constant_ops(segment, constant_ops)
        runner = CpuInterpreter(_serialize_segment(model, segment, input_indices, output_indices), threads)
        values.update(zip(output_indices, runner([values[index] for index in input_indices]), strict=True))
        times_ms[module] += statistics.median(sample_latencies(runner.interpreter.invoke, 0, run_count))
        values = {index: array for index, array in values.items() if last_uses.get(index, -1) >= end}
    return times_ms


def _split_constant_ops(graph: Any) -> tuple[list[Any], dict[int, Any]]:
    """Return the ops that depend on an input, and by output index the others, such as weights' DEQUANTIZE."""
    variable_indices, ops, constant_ops = set(map(int, graph.inputs)), [], {}
    for op in graph.operators:
        if variable_indices.intersection(map(int, op.inputs)):
            variable_indices.update(map(int, op.outputs))
            ops.append(op)
        else:
            constant_ops |= dict.fromkeys(map(int, op.outputs), op)
    return ops, constant_ops


def _add_constant_ops(ops: list[Any], constant_ops: dict[int, Any]) -> list[Any]:
    """Put the constant ops that `ops` depend on before them, so that the delegate folds them as usual."""
    ordered = {}
    for op in ops:
        producers = [constant_ops[index] for index in map(int, op.inputs) if index in constant_ops]
        ordered |= {id(x): x for x in [*_add_constant_ops(producers, constant_ops), op]}
    return list(ordered.values())


def _serialize_segment(model: Any, ops: list[Any], inputs: list[int], outputs: list[int]) -> bytes:
    import flatbuffers

    def copy_table(table: Any, **fields: Any) -> Any:
        vars(result := copy(table)).update(fields)
        return result

    def renumber_tensors(indices: Any) -> list[int]:
        return [new_indices.get(int(index), -1) for index in indices]  # -1 is an omitted input.

    used_indices = sorted({int(index) for op in ops for index in (*op.inputs, *op.outputs)} - {-1})
    new_indices = {index: position for position, index in enumerate(used_indices)}
    tensors = [model.subgraphs[0].tensors[index] for index in used_indices]
    metadata = [entry for entry in model.metadata if entry.name != METADATA_KEY.encode()]
    graph = copy_table(
        model.subgraphs[0],
        tensors=[copy_table(tensor, buffer=index) for index, tensor in enumerate(tensors, 1)],
        operators=[
            copy_table(op, inputs=renumber_tensors(op.inputs), outputs=renumber_tensors(op.outputs))
            for op in ops
        ],
        inputs=renumber_tensors(inputs),
        outputs=renumber_tensors(outputs),
    )
    segment_model = copy_table(
        model,
        subgraphs=[graph],
        buffers=[model.buffers[0], *(model.buffers[owner.buffer] for owner in (*tensors, *metadata))],
        metadata=[copy_table(entry, buffer=index) for index, entry in enumerate(metadata, 1 + len(tensors))],
        signatureDefs=None,
    )
    builder = flatbuffers.Builder()
    builder.Finish(segment_model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
