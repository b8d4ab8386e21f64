"""Calls into ONNX Runtime's C API, whose table of function pointers only ever grows."""

from typing import Any

from llvmlite import ir

from .emitter import INT8, INT32, POINTER, VOID, Emitter, Value

API_VERSION = 17  # The first with KernelContext_ParallelFor.
FUNCTION_INDICES = {
    "CreateStatus": 0,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorTypeAndShape": 65,
    "AllocatorAlloc": 75,
    "AllocatorFree": 76,
    "GetAllocatorWithDefaultOptions": 78,
    "KernelInfoGetAttribute_int64": 86,
    "KernelContext_GetInputCount": 88,
    "KernelContext_GetOutputCount": 89,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseStatus": 93,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "KernelContext_ParallelFor": 274,
}
ORT_INVALID_ARGUMENT = 2


def define_global(module: Any, name: str, initial: Any, constant: bool = True) -> Any:
    variable: Any = ir.GlobalVariable(module, initial.type, module.get_unique_name(name))
    variable.linkage, variable.global_constant, variable.initializer = "internal", constant, initial
    variable.type = POINTER
    return variable


def define_bytes(module: Any, name: str, content: bytes) -> Any:
    return define_global(module, name, ir.Constant(ir.ArrayType(INT8, len(content)), bytearray(content)))


def define_string(module: Any, text: str) -> Any:
    return define_bytes(module, "string", text.encode() + b"\0")


class OrtApi:
    """Emits API calls in one function. `call` and `require` return from it with an OrtStatus on failure."""

    def __init__(self, emitter: Emitter, op_name: str = "tumamba") -> None:
        self.emitter, self.op_name, module = emitter, op_name, emitter.module
        table = module.globals.get("api") or define_global(module, "api", ir.Constant(POINTER, None), False)
        self.table_address = emitter.convert(table)

    def call_unchecked(self, name: str, result: Any, *arguments: Any) -> Value:
        entry = self.emitter.index(self.table_address.load(POINTER), FUNCTION_INDICES[name], POINTER)
        return self.emitter.call_pointer(entry.load(POINTER), result, *arguments)

    def call(self, name: str, *arguments: Any) -> None:
        status = self.call_unchecked(name, POINTER, *arguments)
        with self.emitter.if_then(status.is_set()):
            self.emitter.return_(status)

    def get(self, name: str, value_type: Any, *arguments: Any) -> Value:
        """Call a function whose last parameter receives its result."""
        result = self.emitter.allocate(value_type)
        self.call(name, *arguments, result)
        return result.load(value_type)

    def release(self, kind: str, pointer: Value) -> None:
        self.call_unchecked(f"Release{kind}", VOID, pointer)

    def require(self, condition: Value, message: str) -> None:
        with self.emitter.if_then(~condition):
            code = self.emitter.convert(ORT_INVALID_ARGUMENT, INT32)
            text = define_string(self.emitter.module, f"{self.op_name}: {message}")
            self.emitter.return_(self.call_unchecked("CreateStatus", POINTER, code, text))
