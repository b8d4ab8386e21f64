"""Check a graph against the rules of LiteRT's GPU delegate, on its OpenCL backend.

The delegate takes only a graph's largest supported partition, so one rejected op can leave most of a
model on the CPU. The rules were read from these files of LiteRT 2.5, under tflite/:

- tools/versioning/gpu_compatibility.cc: operand counts, ranks and broadcasting
- delegates/gpu/common/model_builder.cc: op types, versions and tensor types, and what each parser reads
- delegates/gpu/common/selectors/operation_selector.cc and tasks/gather.cc: kernels that miss a case
- delegates/gpu/common/transformations/merge_padding_with.cc: pads that change their value
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf, prod
from typing import Any

from .flatbuffer import schema
from .graph import Graph
from .passes.base import BINARY_OPS, REDUCTION_OPS, UNARY_OPS
from .passes.legalization import find_wrongly_merged_pads
from .views import GPU_RANK

Type = schema.TensorType

COMPARISON_OPS = {"EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"}
SELECT_OPS = {"SELECT", "SELECT_V2"}
ELEMENTWISE_OPS = BINARY_OPS | COMPARISON_OPS | {"FLOOR_DIV", "FLOOR_MOD", "LOGICAL_AND"}
PAD_OPS = {"PAD", "PADV2", "MIRROR_PAD"}
POOL_OPS = {"AVERAGE_POOL_2D", "MAX_POOL_2D"}
RESIZE_OPS = {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}
ALL_REDUCTION_OPS = REDUCTION_OPS | {"REDUCE_PROD"}

MAX_VERSIONS: dict[str, float] = {
    **dict.fromkeys(("CUMSUM", "DENSIFY", "GATHER", "ONE_HOT", "PRELU", "RESHAPE", *SELECT_OPS), 1),
    **dict.fromkeys((*UNARY_OPS, *ELEMENTWISE_OPS, *PAD_OPS, *POOL_OPS, "RELU_0_TO_1", "RELU_N1_TO_1"), 2),
    **dict.fromkeys(("ADD_N", "CONCATENATION", "QUANTIZE", "SLICE", "SOFTMAX", "SPACE_TO_DEPTH"), 2),
    **dict.fromkeys(("DEQUANTIZE", "MUL", "TRANSPOSE_CONV", *RESIZE_OPS), 3),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE"), 4),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), 6),
    "FULLY_CONNECTED": 9,
    **dict.fromkeys(
        ("BATCH_MATMUL", "CAST", "DEPTH_TO_SPACE", "HARD_SWISH", "PACK", *ALL_REDUCTION_OPS), inf
    ),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "TILE", "UNPACK"), inf),
}
"""Every op type that the delegate takes and that export can write."""

FLOAT_TYPES = {Type.FLOAT32, Type.FLOAT16, Type.INT8, Type.UINT8}
"""It computes quantized tensors in float."""
EXTRA_INPUT_TYPES = {
    **dict.fromkeys(("GATHER", "ONE_HOT"), (Type.INT32,)),
    **dict.fromkeys(("LOGICAL_AND", *SELECT_OPS), (Type.BOOL,)),
    "CAST": (Type.BOOL, Type.INT32),
}
EXTRA_OUTPUT_TYPES = dict.fromkeys(("LOGICAL_AND", *COMPARISON_OPS), (Type.BOOL,)) | {
    "CAST": (Type.BOOL, Type.INT32)
}


@dataclass(frozen=True)
class _Operand:
    index: int
    shape: tuple[int, ...]
    type: int
    is_constant: bool


@dataclass(frozen=True)
class _Signature:
    """What the rules read of one op."""

    op_type: str
    inputs: list[_Operand]
    output: _Operand
    options: Any
    reader_types: list[str]

    @property
    def computed_inputs(self) -> list[_Operand]:
        return [x for x in self.inputs if not x.is_constant]


Violations = Iterator[str]


def find_unsupported_ops(graph: Graph) -> list[str]:
    """Find the ops that the GPU delegate rejects, fails on or computes wrongly.

    Args:
        graph: A graph of any precision.

    Returns:
        One line for each op type and rule, with the count and the first module. It is empty if all ops pass.
    """
    # The delegate folds the DEQUANTIZE of stored weights.
    weights = {
        op.outputs[0]
        for op in graph.ops
        if graph.get_op_type(op) == "DEQUANTIZE" and graph.is_constant(op.inputs[0])
    }
    operands = [
        _Operand(index, tensor.shape, tensor.type, index in weights or graph.is_constant(index))
        for index, tensor in enumerate(graph.tensors)
    ]
    reader_types = defaultdict(list)
    for op in graph.ops:
        for tensor in op.inputs:
            reader_types[tensor].append(graph.get_op_type(op))
    merged_pads = find_wrongly_merged_pads(graph)
    modules: dict[tuple[str, str], list[str]] = defaultdict(list)
    for op in graph.ops:
        op_type, output = graph.get_op_type(op), op.outputs[0]
        inputs = [operands[tensor] for tensor in op.inputs if tensor >= 0]
        signature = _Signature(op_type, inputs, operands[output], op.builtinOptions, reader_types[output])
        violation = next(_check_op(signature, graph.model.operatorCodes[op.opcodeIndex].version), None)
        violation = "merged into its reader, which pads differently" if output in merged_pads else violation
        if violation and output not in weights:
            modules[op_type, violation].append(graph.get_module_name(op))
    lines = []
    for (op_type, violation), names in modules.items():
        other_count = len(set(names)) - 1
        location = (names[0] or "the model") + f" and {other_count} more" * bool(other_count)
        lines.append(f"{op_type} ({len(names)}) in {location}: {violation}")
    return lines


def _check_op(op: _Signature, version: int) -> Violations:
    if op.op_type not in MAX_VERSIONS:
        yield "unsupported op type"
        return
    if any(len(x.shape) > GPU_RANK for x in (*op.inputs, op.output)):
        yield "rank above 4"
    if not all(x.shape for x in (*op.computed_inputs, op.output)):
        yield "computed tensor of rank 0"
    for operands, extra_types in ((op.computed_inputs, EXTRA_INPUT_TYPES), ([op.output], EXTRA_OUTPUT_TYPES)):
        if any(x.type not in FLOAT_TYPES and x.type not in extra_types.get(op.op_type, ()) for x in operands):
            yield "unsupported tensor type"
    if version > MAX_VERSIONS[op.op_type]:
        yield f"op version {version} is above {MAX_VERSIONS[op.op_type]}"
    if not op.computed_inputs:
        yield "no computed input"
    for op_types, check in RULES:
        if op.op_type in op_types:
            yield from check(op)


def _check_single_computed_input(op: _Signature) -> Violations:
    if len(op.computed_inputs) > 1:
        yield "only one input may be computed"


def _check_elementwise(op: _Signature) -> Violations:
    first, second = op.inputs
    if first.index == second.index and op.op_type not in ("ADD", "MUL"):
        yield "both operands are the same tensor"
    if any(x.is_constant and len(x.shape) == GPU_RANK and x.shape[0] > 1 for x in op.inputs):
        yield "constant operand with a batch size above 1"
    lower, higher = sorted((first.shape, second.shape), key=len)
    if op.op_type in ("ADD", "MUL") and 1 < len(lower) < len(higher):
        is_image = len(higher) == GPU_RANK
        is_supported = higher[0] == 1 and (len(lower) == 3 or lower == (1, 1))
        if not is_image or not (is_supported or lower == (higher[0], higher[3])):
            yield "broadcast between these ranks"
    if op.op_type == "ADD" and prod(op.computed_inputs[0].shape) != prod(op.output.shape):
        yield "broadcast of the first computed operand"


def _check_comparison(op: _Signature) -> Violations:
    if len(op.reader_types) != 1 or op.reader_types[0] not in ("CAST", *SELECT_OPS):
        yield "its only reader must be a CAST or a SELECT"


def _check_cast(op: _Signature) -> Violations:
    types = {op.inputs[0].type, op.output.type}
    if types == {Type.BOOL, Type.INT32} or not types <= {Type.BOOL, Type.INT32, Type.FLOAT32}:
        yield "unsupported pair of types"
    if op.inputs[0].type == Type.BOOL and len(op.reader_types) != 1:
        yield "a cast from bool needs exactly one reader"


def _check_select(op: _Signature) -> Violations:
    if op.inputs[0].is_constant:
        yield "constant condition"
    for x in op.inputs[1:]:
        if x.shape not in ((), (1,), op.output.shape) or (x.is_constant and len(x.shape) == 2):
            yield "a branch must be a scalar or have the output's shape, and not be a constant matrix"


def _check_matmul(op: _Signature) -> Violations:
    left, right = op.inputs
    if left.is_constant or (right.is_constant and len(right.shape) != 2):
        yield "a constant operand must be one matrix, on the right"
    if not right.is_constant and left.shape[:-2] != right.shape[:-2]:
        yield "broadcast of batch axes"
    if op.options and (op.options.adjX or op.options.adjY):
        yield "adjX and adjY are ignored"


def _check_layer(op: _Signature) -> Violations:
    x, weights = op.inputs[:2]
    if x.is_constant or len(op.computed_inputs) > 2:
        yield "constant input, or computed bias"
    if x.shape[-1] != weights.shape[-1] and (op.op_type == "FULLY_CONNECTED" or not weights.is_constant):
        yield "the input's last axis differs from the weights'"


def _check_slice(op: _Signature) -> Violations:
    if len(op.inputs[0].shape) < 3:
        yield "rank below 3"
    if op.op_type == "STRIDED_SLICE" and any(
        (op.options.ellipsisMask, op.options.newAxisMask, op.options.shrinkAxisMask)
    ):
        yield "mask that changes the rank"


def _check_pad(op: _Signature) -> Violations:
    # It accepts rank 3, but then pads the batch axis.
    if len(op.output.shape) != GPU_RANK:
        yield "rank other than 4"
    if op.op_type == "MIRROR_PAD" and op.options.mode != schema.MirrorPadMode.REFLECT:
        yield "symmetric mode"


def _check_concatenation(op: _Signature) -> Violations:
    if len(op.computed_inputs) < len(op.inputs) and len(op.output.shape) != GPU_RANK:
        yield "constant input of a rank other than 4"


def _check_gather(op: _Signature) -> Violations:
    x, indices = op.inputs
    if x.is_constant or len(indices.shape) != 1 or indices.type != Type.INT32:
        yield "needs a computed input and int32 indices of rank 1"
    if len(x.shape) > 2 and op.options.axis % len(x.shape) == len(x.shape) - 2:
        yield "the kernel for the width axis does not compile"


def _check_softmax(op: _Signature) -> Violations:
    if op.options.beta != 1:
        yield "beta other than 1"


RULES: list[tuple[set[str], Callable[[_Signature], Violations]]] = [
    (
        {"CUMSUM", "RESHAPE", "SLICE", "STRIDED_SLICE", "TILE", "TRANSPOSE"}
        | PAD_OPS
        | RESIZE_OPS
        | ALL_REDUCTION_OPS,
        _check_single_computed_input,
    ),
    (ELEMENTWISE_OPS, _check_elementwise),
    (COMPARISON_OPS, _check_comparison),
    (SELECT_OPS, _check_select),
    (PAD_OPS, _check_pad),
    ({"BATCH_MATMUL"}, _check_matmul),
    ({"CAST"}, _check_cast),
    ({"CONCATENATION"}, _check_concatenation),
    ({"CONV_2D", "FULLY_CONNECTED"}, _check_layer),
    ({"GATHER"}, _check_gather),
    ({"SLICE", "STRIDED_SLICE"}, _check_slice),
    ({"SOFTMAX"}, _check_softmax),
]
