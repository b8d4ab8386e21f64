"""What the library's kernels share: checking a call's operands, and the functions that bindings call."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from llvmlite import ir

from .arguments import Arguments
from .emitter import INT64, POINTER, VOID, Emitter, Value, round_up
from .schema import Signature
from .tiles import CACHE_LINE_BYTES
from .vector_math import get_vector_type

FUNCTION_TYPES = {
    # count_tasks(arguments)
    "count_tasks": (INT64, [POINTER]),
    # get_workspace_size(arguments): the bytes of scratch memory for one task
    "get_workspace_size": (INT64, [POINTER]),
    # run_task(arguments, workspace, task_index): tasks write disjoint outputs, and may run concurrently
    "run_task": (VOID, [POINTER, POINTER, INT64]),
}


class Runtime(Protocol):
    def require(self, condition: Value, message: str) -> None:
        """Return from the function with the runtime's error unless `condition` holds."""


@dataclass(frozen=True)
class Operand:
    data: Value
    is_given: Value
    sizes: list[Value]
    """Zeros if the operand is absent."""


class Kernel(ABC):
    """Generates one op for vectors of `lane_count` floats."""

    signature: ClassVar[Signature]

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count

    @abstractmethod
    def estimate_cost(self, arguments: Arguments) -> Value:
        """Return a call's arithmetic, in units of one state update of the selective scan."""

    @abstractmethod
    def count_tasks(self, arguments: Arguments) -> Value: ...

    @abstractmethod
    def emit_task(self, arguments: Arguments, workspace: Value, task_index: Value) -> None:
        """Emit one task, whose `workspace` is aligned and zeroed."""

    def get_buffer_sizes(self, arguments: Arguments) -> dict[str, Value]:
        """Return the workspace's buffers in order, with their sizes in floats, which are whole vectors."""
        return {}

    def locate_buffers(self, arguments: Arguments, workspace: Value) -> dict[str, Value]:
        buffers = {}
        for name, size in self.get_buffer_sizes(arguments).items():
            buffers[name], workspace = workspace, workspace + size
        return buffers

    def bind_inputs(self, runtime: Runtime, arguments: Arguments, inputs: dict[str, Operand]) -> None:
        """Set the sizes and input addresses in `arguments`, whose attributes are set, and validate them."""
        sizes: dict[str, Value] = {}
        for name, shape in self.signature.inputs.items():
            operand, is_valid = inputs[name], inputs[name].is_given
            for size_name, size in zip(shape.split(), operand.sizes, strict=True):
                is_valid &= size.is_set() & size.equals(sizes.setdefault(size_name, size))
            runtime.require(
                ~operand.is_given | is_valid,
                f"{name} must have the non-empty shape ({', '.join(shape.split())}), "
                "with the sizes of the inputs before it",
            )
            arguments.set_field(name, operand.data)
        for size_name, size in sizes.items():
            arguments.set_field(size_name, size)

    def get_output_shapes(self, arguments: Arguments) -> dict[str, tuple[Value, list[Value]]]:
        """Return each output's rank and sizes. Any size past the rank is zero."""
        shapes = {name: shape.split() for name, shape in self.signature.outputs.items()}
        return {
            name: (arguments.emitter.convert(len(shape)), [getattr(arguments, size) for size in shape])
            for name, shape in shapes.items()
        }

    def get_symbol(self, function_name: str) -> str:
        return f"tumamba_{self.signature.name}_{function_name}"

    def declare_function(self, module: Any, name: str) -> Any:
        """Declare an entry of `FUNCTION_TYPES` in a binding's `module`."""
        return ir.Function(module, ir.FunctionType(*FUNCTION_TYPES[name]), self.get_symbol(name))

    def define_functions(self, module: Any) -> None:
        """Define and export `FUNCTION_TYPES` in `module`."""

        def start_function(name: str) -> tuple[Emitter, Arguments]:
            emitter = Emitter(module, self.get_symbol(name), *FUNCTION_TYPES[name], exported=True)
            return emitter, Arguments(self.signature, emitter.parameters[0])

        emitter, arguments = start_function("count_tasks")
        emitter.return_(self.count_tasks(arguments))

        emitter, arguments = start_function("get_workspace_size")
        emitter.return_(self._sum_buffer_sizes(arguments) * 4 + CACHE_LINE_BYTES)

        emitter, arguments = start_function("run_task")
        _, workspace, task_index = emitter.parameters
        aligned = round_up(emitter.emit("ptrtoint", workspace, INT64), CACHE_LINE_BYTES)
        workspace = emitter.emit("inttoptr", aligned, POINTER)
        # Padding lanes are computed and discarded. Zeros keep them free of slow denormals.
        with emitter.loop(self._sum_buffer_sizes(arguments), self.lane_count) as offset:
            (workspace + offset).store(emitter.convert(None, get_vector_type(self.lane_count)))
        self.emit_task(arguments, workspace, task_index)
        emitter.return_()

    def _sum_buffer_sizes(self, arguments: Arguments) -> Value:
        return sum(self.get_buffer_sizes(arguments).values(), arguments.emitter.convert(0))
