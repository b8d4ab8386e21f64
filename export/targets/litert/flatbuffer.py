"""Convert between a .tflite file's bytes and the schema's object API, in a form that is convenient to edit.

In that form shapes are tuples, tensor lists are lists, names are strings, and `metadata` is a dict. The
signature holds the names of the model's inputs and outputs, and an output tensor has its module's name.
"""

import json
from collections.abc import Sequence
from copy import copy
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated

schema: Any = schema_py_generated  # Generated code, whose inferred types are all None.

OUTPUT_MODULES_KEY = "tumamba_output_modules"
"""Metadata entry with the module of each output, whose tensor has the output's name in the file."""


def create_empty_model() -> Any:
    """Return a model with one empty subgraph and its signature."""
    return schema.ModelT(
        version=3,
        operatorCodes=[],
        subgraphs=[schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="main")],
        buffers=[schema.BufferT()],
        metadata={},
        signatureDefs=[schema.SignatureDefT(inputs=[], outputs=[], signatureKey="serving_default")],
    )


def parse_model(content: bytes) -> Any:
    """Return the editable form of a .tflite file's `content`."""
    model = schema.ModelT.InitFromPackedBuf(content)
    model.operatorCodes = model.operatorCodes or []
    for opcode in model.operatorCodes:
        opcode.builtinCode = max(opcode.builtinCode, opcode.deprecatedBuiltinCode)
    for buffer in model.buffers:
        buffer.data = buffer.data if buffer.data is not None and len(buffer.data) else None
    model.metadata = {x.name.decode(): model.buffers[x.buffer].data.tobytes() for x in model.metadata or []}
    main = model.subgraphs[0]
    main.operators = main.operators or []
    for owner in (main, *main.operators):
        owner.inputs, owner.outputs = _convert_to_list(owner.inputs), _convert_to_list(owner.outputs)
    for tensor in main.tensors:
        tensor.shape, tensor.name = tuple(_convert_to_list(tensor.shape)), (tensor.name or b"").decode()
    for tensor, name in zip(
        main.outputs, json.loads(model.metadata.pop(OUTPUT_MODULES_KEY, "[]")), strict=False
    ):
        main.tensors[tensor].name = name
    return model


def _convert_to_list(vector: np.ndarray | None) -> list[int]:
    return [] if vector is None else vector.tolist()


def serialize_model(model: Any) -> bytes:
    """Return the file's content, without unused tensors, buffers and opcodes. `model` is not changed."""
    model = copy(model)
    model.subgraphs = list(map(copy, model.subgraphs))
    for subgraph in model.subgraphs:
        subgraph.operators = list(map(copy, subgraph.operators or []))
    main = model.subgraphs[0]
    _remove_unused_tensors(main)
    for subgraph in model.subgraphs:
        subgraph.tensors = list(map(copy, subgraph.tensors))
    output_modules = json.dumps([main.tensors[tensor].name for tensor in main.outputs]).encode()
    model.signatureDefs = [signature := copy(model.signatureDefs[0])]
    signature.inputs = _bind_signature(main, signature.inputs, main.inputs)
    signature.outputs = _bind_signature(main, signature.outputs, main.outputs)

    ops = [op for subgraph in model.subgraphs for op in subgraph.operators]
    model.operatorCodes = _remove_unused(model.operatorCodes, ops, "opcodeIndex", {})
    tensors = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors]
    for tensor in tensors:
        tensor.shape = None if tensor.shape is None else np.array(tensor.shape, np.int32)
        tensor.buffer = 0 if model.buffers[tensor.buffer].data is None else tensor.buffer
    model.buffers = _remove_unused(model.buffers, tensors, "buffer", {0: 0})

    metadata, model.metadata, model.metadataBuffer = model.metadata, [], None
    for name, content in (metadata | {OUTPUT_MODULES_KEY: output_modules}).items():
        model.metadata.append(schema.MetadataT(name, len(model.buffers)))
        model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
    builder = _Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _remove_unused_tensors(subgraph: Any) -> None:
    owners = subgraph, *subgraph.operators
    used = sorted({tensor for owner in owners for tensor in (*owner.inputs, *owner.outputs)} - {-1})
    new_indices = {old: new for new, old in enumerate(used)} | {-1: -1}  # -1 is an omitted optional input.
    subgraph.tensors = [subgraph.tensors[old] for old in used]
    for owner in owners:
        owner.inputs = [new_indices[tensor] for tensor in owner.inputs]
        owner.outputs = [new_indices[tensor] for tensor in owner.outputs]


def _bind_signature(subgraph: Any, entries: Sequence[Any], tensors: Sequence[int]) -> list[Any]:
    """Give the entries' names to `tensors`, in order. Extra tensors, as in calibration, get no entry."""
    pairs = list(zip(entries, tensors, strict=False))
    for entry, tensor in pairs:
        subgraph.tensors[tensor].name = entry.name
    return [schema.TensorMapT(entry.name, tensor) for entry, tensor in pairs]


def _remove_unused(items: list[Any], users: list[Any], field: str, new_indices: dict[int, int]) -> list[Any]:
    """Return the `items` that some user's `field` indexes, and renumber that field."""
    for user in users:
        setattr(user, field, new_indices.setdefault(getattr(user, field), len(new_indices)))
    return [items[old] for old in new_indices]


class _Builder(flatbuffers.Builder):
    def __init__(self) -> None:
        super().__init__()
        self._string_offsets: dict[Any, int] = {}
        self._vector_offsets: dict[Any, int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:
            # The schema requires buffers to be aligned to 16 bytes, which the generated code omits.
            self.Prep(16, x.size)
            return super().CreateNumpyVector(x)
        # Shapes and zero points repeat, so equal vectors are stored once.
        if (key := (x.dtype, x.tobytes())) not in self._vector_offsets:
            self._vector_offsets[key] = super().CreateNumpyVector(x)
        return self._vector_offsets[key]

    def CreateString(self, s: Any, encoding: str = "utf-8", errors: str = "strict") -> int:
        """Store each name once. Every op of a module has the same one."""
        if s not in self._string_offsets:
            self._string_offsets[s] = super().CreateString(s, encoding, errors)
        return self._string_offsets[s]
