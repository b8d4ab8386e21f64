"""Read an ONNX file's metadata and node names without a library or a session.

TensorRT's parser drops metadata, devices lack the onnx package, and ONNX Runtime can crash on a Jetson Orin.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Field numbers in onnx.proto: ModelProto.metadata_props, and StringStringEntryProto's key and value.
METADATA_PROPS_FIELD, KEY_FIELD, VALUE_FIELD = 14, 1, 2
# ModelProto.graph, GraphProto.node, and NodeProto's name, op_type, input and output.
GRAPH_FIELD, NODE_FIELD, NODE_TEXT_FIELDS = 7, 1, (3, 4, 1, 2)
LENGTH_DELIMITED = 2


def read_onnx_metadata(path: Path, key: str) -> bytes | None:
    """Read one entry of a model's `metadata_props`.

    Args:
        path: The ONNX file.
        key: The entry's key.

    Returns:
        The entry's value; None if it is absent, or the file is missing or corrupt.
    """
    with suppress(IndexError, OSError, ValueError):
        for number, payload in _iterate_fields(_map_file(path)):
            if number == METADATA_PROPS_FIELD:
                entry = dict(_iterate_fields(payload))
                if entry.get(KEY_FIELD) == key.encode():
                    return bytes(entry.get(VALUE_FIELD, b""))
    return None


class OnnxNode(NamedTuple):
    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]


def read_onnx_nodes(path: Path) -> Iterator[OnnxNode]:
    """Yield the nodes of a valid file's main graph."""
    for number, payload in _iterate_fields(dict(_iterate_fields(_map_file(path)))[GRAPH_FIELD]):
        if number == NODE_FIELD:
            fields = list(_iterate_fields(payload))
            name, op_type, inputs, outputs = (
                [str(text, "utf-8") for field, text in fields if field == expected]
                for expected in NODE_TEXT_FIELDS
            )
            yield OnnxNode("".join(name), "".join(op_type), inputs, outputs)


def _map_file(path: Path) -> memoryview:
    """Map a file into memory, so that the weights are never read."""
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _iterate_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the length-delimited fields. The other fields of these messages are varints."""
    while message:
        tag, message = _read_varint(message)
        value, message = _read_varint(message)
        if tag & 7 == LENGTH_DELIMITED:
            yield tag >> 3, message[:value]
            message = message[value:]


def _read_varint(message: memoryview) -> tuple[int, memoryview]:
    value = 0
    for index in range(10):
        value |= (message[index] & 0x7F) << 7 * index
        if message[index] < 0x80:
            return value, message[index + 1 :]
    raise IndexError("varint exceeds 10 bytes")
