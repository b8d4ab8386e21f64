"""A thin layer over llvmlite's IR builder, so that generated code reads like Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

VOID, POINTER, FLOAT, DOUBLE = ir.VoidType(), ir.PointerType(), ir.FloatType(), ir.DoubleType()
INT8, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Value:
    """An SSA value with arithmetic operators. Adding to a pointer advances it by 4-byte elements."""

    def __init__(self, emitter: "Emitter", raw: Any) -> None:
        self.emitter, self.raw, self.type = emitter, raw, raw.type
        self._is_float = getattr(raw.type, "element", raw.type) in (FLOAT, DOUBLE)

    def _apply(self, instruction: str, other: Any) -> "Value":
        operand = self.emitter.convert(other, self.type)
        return self.emitter.emit("f" * self._is_float + instruction, self, operand)

    def _compare(self, predicate: str, other: Any) -> "Value":
        instruction = "fcmp_ordered" if self._is_float else "icmp_signed"
        return self.emitter.emit(instruction, predicate, self, self.emitter.convert(other, self.type))

    def __add__(self, other: Any) -> "Value":
        if self.type == POINTER:
            return self.emitter.index(self, other, FLOAT)
        return self._apply("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._apply("div", other)

    def __floordiv__(self, other: Any) -> "Value":
        return self._apply("udiv", other)

    def __mod__(self, other: Any) -> "Value":
        return self._apply("urem", other)

    def __lshift__(self, other: Any) -> "Value":
        return self._apply("shl", other)

    def __and__(self, other: Any) -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: Any) -> "Value":
        return self._apply("or_", other)

    def __invert__(self) -> "Value":
        return self.emitter.emit("not_", self)

    def __lt__(self, other: Any) -> "Value":
        return self._compare("<", other)

    def __ge__(self, other: Any) -> "Value":
        return self._compare(">=", other)

    def equals(self, other: Any) -> "Value":
        return self._compare("==", other)

    def is_set(self) -> "Value":
        """Whether the value is neither zero nor a null pointer."""
        return self._compare("!=", None)

    def load(self, value_type: Any) -> "Value":
        return self.emitter.emit("load", self, align=4, typ=value_type)

    def store(self, value: "Value") -> None:
        self.emitter.emit("store", value, self, align=4)


def count_blocks(size: Value, block_size: int) -> Value:
    return (size + (block_size - 1)) // block_size


def round_up(size: Value, multiple: int) -> Value:
    return count_blocks(size, multiple) * multiple


class Variable:
    """A mutable local, which LLVM promotes to registers."""

    def __init__(self, emitter: "Emitter", initial: Value) -> None:
        self._type, self.address = initial.type, emitter.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self.address.load(self._type)

    def set(self, value: Value) -> None:
        self.address.store(value)


class Emitter:
    """Defines one function of a module."""

    def __init__(
        self, module: Any, name: str, result: Any, parameters: Sequence[Any], exported: bool = False
    ) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.function.linkage = "" if exported else "internal"
        self.function.attributes.add("nounwind")
        self.builder: Any = ir.IRBuilder(self.function.append_basic_block())
        self.parameters = [Value(self, argument) for argument in self.function.args]

    def emit(self, instruction: str, *arguments: Any, **options: Any) -> Value:
        """Call the IR builder's method named `instruction`."""
        raw = [x.raw if isinstance(x, Value) else x for x in arguments]
        return Value(self, getattr(self.builder, instruction)(*raw, **options))

    def convert(self, value: Any, value_type: Any = INT64) -> Value:
        """A Python number as a constant of `value_type`, and None as zero. A Value passes through."""
        if isinstance(value, Value):
            return value
        return Value(self, value if isinstance(value, ir.Value) else ir.Constant(value_type, value))

    def index(self, pointer: Value, index: Any, element_type: Any) -> Value:
        return self.emit("gep", pointer, [self.convert(index).raw], source_etype=element_type)

    def allocate(self, element_type: Any, count: int = 1) -> Value:
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.function.entry_basic_block)
            slot = self.builder.alloca(element_type, ir.Constant(INT32, count))
        slot.type = POINTER
        return Value(self, slot)

    def call(self, function: Any, *arguments: Any) -> Value:
        types = function.function_type.args
        values = [self.convert(x, kind).raw for x, kind in zip(arguments, types, strict=True)]
        return self.emit("call", function, values)

    def call_pointer(self, pointer: Value, result: Any, *arguments: Any, convention: str = "") -> Value:
        """An indirect call. Python integers are passed as 64 bits."""
        values = [self.convert(x).raw for x in arguments]
        signature = ir.FunctionType(result, [x.type for x in values])
        # llvmlite reads the signature from the pointer's type; the printed IR keeps it opaque.
        callee = self.builder.gep(pointer.raw, [ir.Constant(INT64, 0)], source_etype=INT8)
        callee.type = signature.as_pointer()
        return self.emit("call", callee, values, cconv=convention or None)

    def call_intrinsic(self, name: str, result: Any, *arguments: Value) -> Value:
        """`name` omits the suffix of an overloaded intrinsic, which LLVM derives from the types."""
        signature = ir.FunctionType(result, [x.type for x in arguments])
        symbol = f"llvm.{name}.{getattr(arguments[0].type, 'count', 0)}.{getattr(result, 'count', 0)}"
        function = self.module.globals.get(symbol) or ir.Function(self.module, signature, symbol)
        return self.call(function, *arguments)

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        return self.emit("select", condition, self.convert(if_true), self.convert(if_false))

    def minimum(self, left: Value, right: Any) -> Value:
        return self.select(left < right, left, right)

    @contextmanager
    def loop(self, stop: Any, step: int = 1, start: Any = 0) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        counter = Variable(self, self.convert(start))
        test, body, end = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        index = counter.get()
        self.emit("cbranch", index < stop, body, end)
        self.builder.position_at_end(body)
        yield index
        counter.set(index + step)
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def loop_over_blocks(self, size: Value, block_sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Cover `range(size)` with one loop for each of `block_sizes`, of which each divides the one before.

        Yields the start and the size of a block, once for the body of each loop.
        """
        start = self.convert(0)
        for block_size in block_sizes:
            stop = size - size % block_size
            with self.loop(stop, block_size, start) as index:
                yield index, block_size
            start = stop

    def if_then(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    def if_else(self, condition: Value) -> Any:
        """Yields one context manager for each branch."""
        return self.builder.if_else(condition.raw)

    def return_(self, value: Any = None) -> None:
        result = self.function.function_type.return_type
        if result == VOID:
            self.builder.ret_void()
        else:
            self.emit("ret", self.convert(value, result))
