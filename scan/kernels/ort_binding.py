"""`RegisterCustomOps`, which ONNX Runtime looks up, and the OrtCustomOp tables it registers."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .emitter import INT32, INT64, POINTER, VOID, Emitter, Value, Variable
from .kernel import Kernel
from .ort_api import API_VERSION, OrtApi, define_global, define_string
from .ort_compute import define_compute
from .schema import DOMAIN, OP_NAME_COUNT, Signature

ENTRY_POINT = "RegisterCustomOps"
ONNX_FLOAT, ONNX_INT32 = 1, 6
# The function pointers of an OrtCustomOp of API_VERSION, in order, after its version field.
CALLBACKS = (
    *("CreateKernel", "GetName", "GetExecutionProviderType", "GetInputType", "GetInputTypeCount"),
    *("GetOutputType", "GetOutputTypeCount", "KernelCompute", "KernelDestroy", "GetInputCharacteristic"),
    *("GetOutputCharacteristic", "GetInputMemoryType", "GetVariadicInputMinArity"),
    *("GetVariadicInputHomogeneity", "GetVariadicOutputMinArity", "GetVariadicOutputHomogeneity"),
    *("CreateKernelV2", "KernelComputeV2", "InferOutputShapeFn", "GetStartVersion", "GetEndVersion"),
)
# Each table is followed by its op's name.
NAME_INDEX = 1 + len(CALLBACKS)

# CPUID leaf 1, ECX: FMA, OSXSAVE and AVX. Leaf 7, EBX: AVX2. XCR0: the system saves XMM and YMM state.
AVX_FEATURES, AVX2_FEATURE, AVX_STATE = 1 << 12 | 1 << 27 | 1 << 28, 1 << 5, 0b110


def generate_binding(kernels: Sequence[Kernel], check_avx2: bool) -> Any:
    """An LLVM module for the baseline CPU. It registers nothing where the kernels cannot run."""
    module = ir.Module("binding")
    emitter = Emitter(module, ENTRY_POINT, POINTER, [POINTER, POINTER], exported=True)
    api, (options, api_base) = OrtApi(emitter), emitter.parameters
    table = emitter.call_pointer(api_base.load(POINTER), POINTER, emitter.convert(API_VERSION, INT32))
    _return_unless(emitter, table.is_set())
    if check_avx2:
        return_unless_avx2(emitter)
    api.table_address.store(table)

    # The domain must outlive every session, so one is created and never released.
    cached_domain = emitter.convert(define_global(module, "domain", ir.Constant(POINTER, None), False))
    with emitter.if_then(~cached_domain.load(POINTER).is_set()):
        domain = api.get("CreateCustomOpDomain", POINTER, define_string(module, DOMAIN))
        for kernel in kernels:
            tables = emitter.convert(_define_op_tables(module, kernel))
            with emitter.loop(OP_NAME_COUNT) as index:
                api.call(
                    "CustomOpDomain_Add", domain, emitter.index(tables, index * (NAME_INDEX + 1), POINTER)
                )
        emitter.emit("fence", "release")
        cached_domain.store(domain)
    api.call("AddCustomOpDomain", options, cached_domain.load(POINTER))
    emitter.return_()
    return module


def _return_unless(emitter: Emitter, condition: Value) -> None:
    with emitter.if_then(~condition):
        emitter.return_()


def return_unless_avx2(emitter: Emitter) -> None:
    def require_bits(instruction: str, leaf: int, register_index: int, bits: int) -> None:
        signature = ir.FunctionType(ir.LiteralStructType([INT32] * 4), [INT32] * 2)
        operands = [ir.Constant(INT32, leaf), ir.Constant(INT32, 0)]
        registers = emitter.emit("asm", signature, instruction, "={ax},={bx},={cx},={dx},0,2", operands, True)
        _return_unless(
            emitter, (emitter.emit("extract_value", registers, register_index) & bits).equals(bits)
        )

    require_bits("cpuid", 1, 2, AVX_FEATURES)
    require_bits("xgetbv", 0, 0, AVX_STATE)
    require_bits("cpuid", 7, 1, AVX2_FEATURE)


def _define_op_tables(module: Any, kernel: Kernel) -> Any:
    callbacks = _define_callbacks(module, kernel)
    null = ir.Constant(POINTER, None)
    table_type = ir.LiteralStructType([INT64] + [POINTER] * NAME_INDEX)
    shared = [ir.Constant(INT64, API_VERSION), *(callbacks.get(name, null) for name in CALLBACKS)]
    names = (define_string(module, kernel.signature.get_op_name(index)) for index in range(OP_NAME_COUNT))
    tables = [ir.Constant(table_type, [*shared, name]) for name in names]
    return define_global(module, "ops", ir.Constant(ir.ArrayType(table_type, OP_NAME_COUNT), tables))


def _define_callbacks(module: Any, kernel: Kernel) -> dict[str, Any]:
    signature = kernel.signature
    callbacks = {
        "CreateKernelV2": _define_create_kernel(module, signature),
        "KernelComputeV2": define_compute(module, kernel),
    }

    def define(name: str, result: Any, get_result: Callable[..., Any], takes_index: bool = False) -> None:
        emitter = Emitter(
            module, f"{name}_{signature.name}", result, [POINTER, INT64] if takes_index else [POINTER]
        )
        emitter.return_(get_result(*emitter.parameters))
        callbacks[name] = emitter.function

    def choose(condition: Value, if_true: int, if_false: int) -> Value:
        return condition.emitter.select(condition, ir.Constant(INT32, if_true), ir.Constant(INT32, if_false))

    order_index = [*signature.inputs, "order"].index("order")
    define("GetName", POINTER, lambda op: op.emitter.index(op, NAME_INDEX, POINTER).load(POINTER))
    define("GetExecutionProviderType", POINTER, lambda op: None)
    define("GetInputTypeCount", INT64, lambda op: len(signature.inputs))
    define("GetOutputTypeCount", INT64, lambda op: len(signature.outputs))
    define("GetInputType", INT32, lambda op, i: choose(i.equals(order_index), ONNX_INT32, ONNX_FLOAT), True)
    define("GetOutputType", INT32, lambda op, i: ONNX_FLOAT, True)
    # 0 is required and 1 is optional.
    define(
        "GetInputCharacteristic", INT32, lambda op, i: choose(i < signature.required_input_count, 0, 1), True
    )
    define("GetOutputCharacteristic", INT32, lambda op, i: choose(i < 1, 0, 1), True)
    define("GetInputMemoryType", INT32, lambda op, i: 0, True)
    define("KernelDestroy", VOID, lambda state: None)
    return callbacks


def _define_create_kernel(module: Any, signature: Signature) -> Any:
    """The kernel's only state is its attributes, so they are returned as the bytes of its pointer."""
    emitter = Emitter(module, f"create_{signature.name}", POINTER, [POINTER] * 4)
    api, (_, _, info, result) = OrtApi(emitter, signature.name), emitter.parameters
    bits = emitter.convert(256 ** len(signature.attributes))
    for index, name in enumerate(signature.attributes):
        value = Variable(emitter, emitter.convert(0))
        key = define_string(module, name)
        status = api.call_unchecked("KernelInfoGetAttribute_int64", POINTER, info, key, value.address)
        with emitter.if_then(status.is_set()):  # An absent attribute is zero.
            api.release("Status", status)
        api.require((value.get() // 256).equals(0), f"{name} must be from 0 to 255")
        bits |= value.get() << 8 * index
    result.store(emitter.emit("inttoptr", bits, POINTER))
    emitter.return_()
    return emitter.function
