"""A custom op's compute function: validate the operands, allocate the outputs and run the tasks."""

from typing import Any

from .arguments import Arguments, list_fields
from .emitter import INT8, INT64, POINTER, VOID, Emitter, Value, Variable
from .kernel import Kernel, Operand
from .ort_api import OrtApi
from .schema import Signature

# Waking the thread pool takes longer than a call of a lower `Kernel.estimate_cost`.
MIN_PARALLEL_COST = 1 << 17


def define_compute(module: Any, kernel: Kernel) -> Any:
    """Define `KernelComputeV2(state, context)`. `state` is no address: its low bytes are the attributes."""
    signature = kernel.signature
    emitter = Emitter(module, f"compute_{signature.name}", POINTER, [POINTER, POINTER])
    api, (state, context) = OrtApi(emitter, signature.name), emitter.parameters
    arguments = Arguments(signature, emitter.allocate(INT64, len(list_fields(signature)) + 1))
    for index, name in enumerate(signature.attributes):
        byte = emitter.emit("trunc", emitter.emit("ptrtoint", state, INT64) // 256**index, INT8)
        arguments.set_field(name, emitter.emit("zext", byte, INT64))

    inputs = {name: _read_input(api, context, signature, name) for name in signature.inputs}
    kernel.bind_inputs(api, arguments, inputs)
    _allocate_outputs(api, context, kernel, arguments)
    _run_tasks(api, context, kernel, arguments)
    emitter.return_()
    return emitter.function


def _read_input(api: OrtApi, context: Value, signature: Signature, name: str) -> Operand:
    emitter, index, shape = api.emitter, list(signature.inputs).index(name), signature.inputs[name].split()
    tensor, data = (Variable(emitter, emitter.convert(None, POINTER)) for _ in range(2))
    dimensions = emitter.allocate(INT64, len(shape))
    addresses = [emitter.index(dimensions, axis, INT64) for axis in range(len(shape))]
    for address in addresses:
        address.store(emitter.convert(0))
    with emitter.if_then(api.get("KernelContext_GetInputCount", INT64, context) >= index + 1):
        api.call("KernelContext_GetInput", context, index, tensor.address)
    if index < signature.required_input_count:
        api.require(tensor.get().is_set(), f"{name} is missing")
    with emitter.if_then(tensor.get().is_set()):
        info = api.get("GetTensorTypeAndShape", POINTER, tensor.get())
        rank = api.get("GetDimensionsCount", INT64, info)
        api.call("GetDimensions", info, dimensions, emitter.minimum(rank, len(shape)))
        api.release("TensorTypeAndShapeInfo", info)
        api.require(rank.equals(len(shape)), f"{name} must have rank {len(shape)}")
        api.call("GetTensorMutableData", tensor.get(), data.address)
    return Operand(data.get(), tensor.get().is_set(), [address.load(INT64) for address in addresses])


def _allocate_outputs(api: OrtApi, context: Value, kernel: Kernel, arguments: Arguments) -> None:
    emitter = api.emitter
    for index, (name, (rank, shape)) in enumerate(kernel.get_output_shapes(arguments).items()):
        arguments.set_field(name, emitter.convert(None, POINTER))
        with emitter.if_then(api.get("KernelContext_GetOutputCount", INT64, context) >= index + 1):
            dimensions = emitter.allocate(INT64, len(shape))
            for axis, size in enumerate(shape):
                emitter.index(dimensions, axis, INT64).store(size)
            tensor = api.get("KernelContext_GetOutput", POINTER, context, index, dimensions, rank)
            with emitter.if_then(tensor.is_set()):
                arguments.set_field(name, api.get("GetTensorMutableData", POINTER, tensor))
    api.require(arguments.y.is_set(), "the output y is missing")


def _run_tasks(api: OrtApi, context: Value, kernel: Kernel, arguments: Arguments) -> None:
    emitter = api.emitter
    failure = _locate_failure_flag(kernel, arguments.address)
    failure.store(emitter.convert(0))
    task_count = emitter.call(kernel.declare_function(emitter.module, "count_tasks"), arguments.address)
    batch_count = emitter.select(kernel.estimate_cost(arguments) < MIN_PARALLEL_COST, 1, 0)
    callback = _define_task_callback(emitter.module, kernel)
    api.call("KernelContext_ParallelFor", context, callback, task_count, batch_count, arguments.address)
    api.require(~failure.load(INT64).is_set(), "cannot allocate a workspace")


def _locate_failure_flag(kernel: Kernel, arguments: Value) -> Value:
    """After the arguments comes a flag that a task sets when it cannot allocate its workspace."""
    return arguments.emitter.index(arguments, len(list_fields(kernel.signature)), INT64)


def _define_task_callback(module: Any, kernel: Kernel) -> Any:
    emitter = Emitter(module, f"try_task_{kernel.signature.name}", POINTER, [POINTER, INT64])
    api, (arguments, task_index), try_task = OrtApi(emitter), emitter.parameters, emitter.function
    allocator = api.get("GetAllocatorWithDefaultOptions", POINTER)
    size = emitter.call(kernel.declare_function(module, "get_workspace_size"), arguments)
    workspace = api.get("AllocatorAlloc", POINTER, allocator, size)
    api.require(workspace.is_set(), "cannot allocate a workspace")
    emitter.call(kernel.declare_function(module, "run_task"), arguments, workspace, task_index)
    api.call("AllocatorFree", allocator, workspace)
    emitter.return_()

    emitter = Emitter(module, f"run_task_{kernel.signature.name}", VOID, [POINTER, INT64])
    status = emitter.call(try_task, *emitter.parameters)
    with emitter.if_then(status.is_set()):
        OrtApi(emitter).release("Status", status)
        _locate_failure_flag(kernel, emitter.parameters[0]).store(emitter.convert(1))
    emitter.return_()
    return emitter.function
