"""A LiteRT external delegate that runs the custom op `LITERT_OP_NAME` on the fused kernel.

The stock runtime exports no function that registers a custom op, but it does load a delegate from a library.
This delegate resolves each of the model's scan nodes by setting `invoke` in that node's registration.

The op's inputs are the selective scan's, with index -1 for an absent one. Its outputs are y, a scratch tensor
for the kernel's workspace, and optionally last_state. Its custom options are one byte for each attribute.
"""

from typing import Any

from llvmlite import ir

from .arguments import Arguments, list_fields
from .emitter import INT8, INT32, INT64, POINTER, VOID, Emitter, Value, Variable
from .kernel import Kernel, Operand
from .ort_api import define_global, define_string
from .ort_binding import return_unless_avx2
from .schema import LITERT_OP_NAME

ENTRY_POINTS = CREATE_DELEGATE, DESTROY_DELEGATE = (
    "tflite_plugin_create_delegate",
    "tflite_plugin_destroy_delegate",
)

# Byte offsets in the structs of tflite/core/c/common.h on 64-bit platforms, and their fields' types.
STRUCT_FIELDS = {
    "context.GetExecutionPlan": (8, POINTER),
    "context.tensors": (16, POINTER),
    "context.ReportError": (40, POINTER),
    "context.GetNodeAndRegistration": (56, POINTER),
    "node.inputs": (0, POINTER),
    "node.outputs": (8, POINTER),
    "node.custom_initial_data": (48, POINTER),
    "node.custom_initial_data_size": (56, INT32),
    "registration.invoke": (24, POINTER),
    "registration.custom_name": (48, POINTER),
    "tensor.type": (0, INT32),
    "tensor.data": (8, POINTER),
    "tensor.dims": (16, POINTER),
    "tensor.allocation_type": (32, INT32),
}
TENSOR_STRUCT_BYTES = 112
STATUS_OK, STATUS_ERROR = 0, 1
FLOAT32_TYPE, INT32_TYPE = 1, 2
ARENA_ALLOCATION = 2
# Without this flag, the runtime rejects the unresolved nodes before it calls the delegate.
ALLOW_DYNAMIC_TENSORS = 1
OUTPUT_INDICES = {"y": 0, "workspace": 1, "last_state": 2}


def generate_delegate(kernel: Kernel, check_avx2: bool) -> Any:
    """Generate the delegate for the architecture's baseline CPU.

    Args:
        kernel: The selective scan.
        check_avx2: Whether creating the delegate must fail on a CPU without AVX2.

    Returns:
        An LLVM module that exports `ENTRY_POINTS`.
    """
    module, null = ir.Module("delegate"), ir.Constant(POINTER, None)
    # A TfLiteDelegate: data, Prepare, three buffer callbacks, flags and the opaque builder.
    fields = [
        null,
        _define_prepare(module, kernel),
        null,
        null,
        null,
        ir.Constant(INT64, ALLOW_DYNAMIC_TENSORS),
        null,
    ]
    struct_type = ir.LiteralStructType([POINTER] * 5 + [INT64, POINTER])
    delegate = define_global(module, "delegate", ir.Constant(struct_type, fields), False)

    emitter = Emitter(module, CREATE_DELEGATE, POINTER, [POINTER, POINTER, INT64, POINTER], exported=True)
    if check_avx2:
        return_unless_avx2(emitter)
    emitter.return_(delegate)
    Emitter(module, DESTROY_DELEGATE, VOID, [POINTER], exported=True).return_()
    return module


class _Context:
    """Emits reads of a TfLiteContext's structs, in a function that returns a TfLiteStatus."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.address = emitter, emitter.parameters[0]

    def locate_field(self, struct: Value, name: str) -> Value:
        return self.emitter.index(struct, STRUCT_FIELDS[name][0], INT8)

    def read_field(self, struct: Value, name: str) -> Value:
        return self.locate_field(struct, name).load(STRUCT_FIELDS[name][1])

    def read_integer(self, array: Value, index: Any = -1) -> Value:
        """Read an element of a TfLiteIntArray. Its size is at index -1."""
        return self.emitter.emit("sext", (array + index + 1).load(INT32), INT64)

    def locate_tensor(self, index: Value) -> Value:
        return self.emitter.index(
            self.read_field(self.address, "context.tensors"), index * TENSOR_STRUCT_BYTES, INT8
        )

    def call(self, name: str, *arguments: Any) -> None:
        function = self.read_field(self.address, f"context.{name}")
        status = self.emitter.call_pointer(function, INT32, self.address, *arguments)
        self.require(status.equals(STATUS_OK), f"{name} failed")

    def require(self, condition: Value, message: str) -> None:
        emitter = self.emitter
        with emitter.if_then(~condition):
            text = define_string(emitter.module, f"{LITERT_OP_NAME}: {message}")
            emitter.call_pointer(
                self.read_field(self.address, "context.ReportError"), VOID, self.address, text
            )
            emitter.return_(STATUS_ERROR)


def _define_prepare(module: Any, kernel: Kernel) -> Any:
    invoke = _define_invoke(module, kernel)
    emitter = Emitter(module, "prepare_delegate", INT32, [POINTER, POINTER])
    context, (plan, node, registration) = _Context(emitter), (emitter.allocate(POINTER) for _ in range(3))
    context.call("GetExecutionPlan", plan)
    plan = plan.load(POINTER)
    with emitter.loop(context.read_integer(plan)) as index:
        context.call("GetNodeAndRegistration", (plan + index + 1).load(INT32), node, registration)
        entry = registration.load(POINTER)
        name = context.read_field(entry, "registration.custom_name")
        matches = Variable(emitter, name.is_set())
        for position, character in enumerate(LITERT_OP_NAME.encode() + b"\0"):
            with emitter.if_then(matches.get()):
                matches.set(emitter.index(name, position, INT8).load(INT8).equals(character))
        with emitter.if_then(matches.get()):
            context.locate_field(entry, "registration.invoke").store(emitter.convert(invoke))
    emitter.return_(STATUS_OK)
    return emitter.function


def _define_invoke(module: Any, kernel: Kernel) -> Any:
    """Define `invoke(context, node)`, which validates every operand, since the file is not trusted."""
    emitter = Emitter(module, "invoke", INT32, [POINTER, POINTER])
    context, node, signature = _Context(emitter), emitter.parameters[1], kernel.signature
    input_count, attribute_count = len(signature.inputs), len(signature.attributes)
    inputs, outputs = (context.read_field(node, f"node.{name}") for name in ("inputs", "outputs"))
    context.require(context.read_integer(inputs).equals(input_count), f"expected {input_count} inputs")
    context.require(context.read_integer(outputs) >= 2, "expected the outputs y and workspace")
    option_count = context.read_field(node, "node.custom_initial_data_size")
    context.require(option_count.equals(attribute_count), f"expected {attribute_count} bytes of options")

    arguments = Arguments(signature, emitter.allocate(INT64, len(list_fields(signature))))
    options = context.read_field(node, "node.custom_initial_data")
    for index, name in enumerate(signature.attributes):
        arguments.set_field(name, emitter.emit("zext", emitter.index(options, index, INT8).load(INT8), INT64))
    operands = {}
    for index, name in enumerate(signature.inputs):
        operands[name] = _read_tensor(
            context, context.read_integer(inputs, index), name, len(signature.inputs[name].split())
        )
        if index < signature.required_input_count:
            context.require(operands[name].is_given, f"{name} is missing")
    kernel.bind_inputs(context, arguments, operands)

    for name, (rank, shape) in kernel.get_output_shapes(arguments).items():
        arguments.set_field(name, emitter.convert(None, POINTER))
        with emitter.if_then(context.read_integer(outputs) >= OUTPUT_INDICES[name] + 1):
            operand = _read_tensor(
                context, context.read_integer(outputs, OUTPUT_INDICES[name]), name, len(shape), rank
            )
            for actual, expected in zip(operand.sizes, shape, strict=True):
                context.require(actual.equals(expected), f"the shape of {name} does not match the inputs")
            arguments.set_field(name, operand.data)
    workspace = _read_tensor(
        context, context.read_integer(outputs, OUTPUT_INDICES["workspace"]), "workspace", 1
    )
    required_bytes = emitter.call(kernel.declare_function(module, "get_workspace_size"), arguments.address)
    context.require(workspace.sizes[0] * 4 >= required_bytes, "the workspace is too small")

    run_task = kernel.declare_function(module, "run_task")
    with emitter.loop(
        emitter.call(kernel.declare_function(module, "count_tasks"), arguments.address)
    ) as task_index:
        emitter.call(run_task, arguments.address, workspace.data, task_index)
    emitter.return_(STATUS_OK)
    return emitter.function


def _read_tensor(context: _Context, index: Value, name: str, max_rank: int, rank: Any = None) -> Operand:
    """Read a tensor's address and sizes, which are zero past `rank` or if `index` is negative."""
    rank_message = f"{name} must have rank {max_rank}" if rank is None else f"{name} has the wrong rank"
    rank = context.emitter.convert(max_rank if rank is None else rank)
    emitter, is_given = context.emitter, index >= 0
    data = Variable(emitter, emitter.convert(None, POINTER))
    sizes = [Variable(emitter, emitter.convert(0)) for _ in range(max_rank)]
    with emitter.if_then(is_given):
        tensor = context.locate_tensor(index)
        tensor_type, type_name = (INT32_TYPE, "int32") if name == "order" else (FLOAT32_TYPE, "float32")
        context.require(
            context.read_field(tensor, "tensor.type").equals(tensor_type), f"{name} must be {type_name}"
        )
        if name in OUTPUT_INDICES:
            is_writable = context.read_field(tensor, "tensor.allocation_type").equals(ARENA_ALLOCATION)
            context.require(is_writable, f"{name} must not be a constant")
        dims = context.read_field(tensor, "tensor.dims")
        context.require(context.read_integer(dims).equals(rank), rank_message)
        data.set(context.read_field(tensor, "tensor.data"))
        context.require(data.get().is_set(), f"{name} has no data")
        for axis, size in enumerate(sizes):
            with emitter.if_then(rank >= axis + 1):
                size.set(context.read_integer(dims, axis))
                context.require(size.get() >= 1, f"{name} must not be empty")
    return Operand(data.get(), is_given, [size.get() for size in sizes])
