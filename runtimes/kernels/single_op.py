"""Run one call of a fused op that has no function body, so that only the kernel library can run it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

DOMAIN = "ai.tumamba"
# The inputs and outputs in `scan.kernels.schema`, which the device install cannot import.
OPERANDS = {
    "SelectiveScan": ("u delta A B C delta_weight delta_bias D z order", "y last_state"),
    "ChunkScan": ("x dt B C log_decay A D z initial_states", "y final_states"),
    "TokenConvolution": ("x weight bias", "y"),
    "RmsNorm": ("x weight epsilon", "y"),
}
ONNX_FLOAT, ONNX_INT32, ONNX_INT_ATTRIBUTE = 1, 6, 2


def run_single_op(
    library: Path,
    op_name: str,
    inputs: Mapping[str, np.ndarray],
    attributes: Mapping[str, int],
    threads: int = 1,
) -> list[Any]:
    """Return every output of the op for these operands and attributes, as `library` computes them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(
        _encode_model(op_name, inputs, attributes), options, ["CPUExecutionProvider"]
    )
    return list(session.run(None, dict(inputs)))


def _encode_model(op_name: str, inputs: Mapping[str, np.ndarray], attributes: Mapping[str, int]) -> bytes:
    """A ModelProto, by the field numbers in onnx.proto. The device install has no onnx package."""

    def declare(name: str) -> bytes:
        element_type = _encode_field(1, ONNX_INT32 if name == "order" else ONNX_FLOAT)
        return _encode_field(1, name) + _encode_field(2, _encode_field(1, element_type))

    input_names, output_names = map(str.split, OPERANDS[op_name])
    node = _encode_field(1, *(name if name in inputs else "" for name in input_names)) + _encode_field(
        2, *output_names
    )
    node += _encode_field(4, f"{op_name}0") + _encode_field(7, DOMAIN)
    for name, value in attributes.items():
        node += _encode_field(
            5, _encode_field(1, name) + _encode_field(3, value) + _encode_field(20, ONNX_INT_ATTRIBUTE)
        )
    graph = _encode_field(1, node) + _encode_field(2, "scan")
    graph += _encode_field(11, *map(declare, inputs)) + _encode_field(12, *map(declare, output_names))
    opsets = _encode_field(2, 18), _encode_field(1, DOMAIN) + _encode_field(2, 1)
    return _encode_field(1, 8) + _encode_field(7, graph) + _encode_field(8, *opsets)


def _encode_field(number: int, *values: int | str | bytes) -> bytes:
    encoded = b""
    for value in values:
        if isinstance(value, int):
            encoded += _encode_varint(number << 3) + _encode_varint(value)
        else:
            content = value.encode() if isinstance(value, str) else value
            encoded += _encode_varint(number << 3 | 2) + _encode_varint(len(content)) + content
    return encoded


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
