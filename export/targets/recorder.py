"""Translate the ATen ops that PyTorch code runs into the ops of a target's graph, without a converter.

A converter spends milliseconds on each op, and a lowered scan has thousands of ops of a dozen types.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...scan.torch_private import TorchDispatchMode, bind_arguments, pytree

aten = torch.ops.aten

Handle = TypeVar("Handle")
Method = TypeVar("Method", bound=Callable[..., Any])
Shape = tuple[int, ...]


class GraphBuilder(Protocol[Handle]):
    """The data-movement ops that every target's graph provides. A handle identifies one of its tensors."""

    def add_constant(self, value: np.ndarray, /) -> Handle: ...
    def reshape(self, x: Handle, shape: Sequence[int], /) -> Handle: ...
    def transpose(self, x: Handle, permutation: Sequence[int], /) -> Handle: ...
    def slice(self, x: Handle, begin: Sequence[int], shape: Sequence[int], /) -> Handle: ...
    def concatenate(self, parts: Sequence[Handle], axis: int, /) -> Handle: ...


class Call(NamedTuple):
    """One call of an ATen op: its name without the overload, and the shapes of its outputs."""

    name: str
    shapes: list[Shape]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


def handles(*ops: Any) -> Callable[[Method], Method]:
    """Register a method of an `OpRecorder` as the handler of ATen ops.

    The method receives the `Call`, then every argument in the op's schema by position, defaults included.
    It returns a handle for each output, or None if it does not support these arguments.

    Args:
        ops: Overloads (`aten.sum.dim_IntList`), or packets (`aten.view`) for all their overloads.

    Returns:
        The decorator.
    """

    def register(method: Method) -> Method:
        vars(method)["handled_ops"] = ops
        return method

    return register


class OpRecorder(TorchDispatchMode, Generic[Handle]):
    """Adds ops on meta tensors to a graph. Every other tensor is a constant, and ops on constants are folded.

    This class handles data movement. A subclass adds arithmetic with `handles`, and may override any handler.
    """

    handler_names: ClassVar[dict[Any, str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.handler_names = {
            op: name
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            for op in getattr(member, "handled_ops", ())
        }

    def __init__(self, graph: GraphBuilder[Handle]) -> None:
        super().__init__()
        self._graph, self._handles = graph, WeakTensorKeyDictionary()
        self._output_cache: dict[str, Any] = {}

    def create_meta_tensor(self, handle: Handle, shape: Sequence[int]) -> Tensor:
        """Return a contiguous meta tensor that represents the graph's tensor `handle`."""
        self._handles[x := torch.empty(tuple(shape), device="meta")] = handle
        return x

    def get_handle(self, x: Tensor | float) -> Handle:
        """Return the handle of a meta tensor, or add any other value to the graph as a float32 constant."""
        if isinstance(x, Tensor) and x.is_meta:
            return self._handles[x]
        return self._graph.add_constant(np.asarray(x.float() if isinstance(x, Tensor) else x, np.float32))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.zeros_like.default:
            return torch.zeros(args[0].shape)
        kwargs, tensors = kwargs or {}, _find_tensors(args)
        if not any(x.is_meta for x in tensors):
            return func(*args, **kwargs)
        # PyTorch's shape inference is far slower than this lookup.
        key = f"{func}{[(x.shape, x.stride(), x.dtype) for x in tensors]}{_get_options(args)}{kwargs}"
        if key not in self._output_cache:
            meta_args = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), args)
            self._output_cache[key] = func(*meta_args, **kwargs)
        return self.record_op(func, args, kwargs, self._output_cache[key])

    def record_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], example_output: Any) -> Any:
        """Add one ATen op to the graph.

        Args:
            op: The overload.
            args: Its positional arguments: meta tensors of this recorder, constants and options.
            kwargs: Its keyword arguments.
            example_output: A tensor, or a sequence of tensors, with the outputs' shapes and strides.

        Returns:
            Meta tensors in the structure of `example_output`.

        Raises:
            NotImplementedError: No handler supports the op with these arguments, or an output is not float32.
        """
        is_single = isinstance(example_output, Tensor)
        examples = [example_output] if is_single else example_output
        handler_name = self.handler_names.get(op) or self.handler_names.get(op.overloadpacket)
        result = None
        if handler_name and all(x.dtype == torch.float32 for x in examples):
            call = Call(op.overloadpacket.__name__, [tuple(x.shape) for x in examples])
            result = getattr(self, handler_name)(call, *bind_arguments(op, args, kwargs).values())
        if result is None:
            raise NotImplementedError(f"{type(self).__name__} does not support this call of {op}.")
        outputs = [torch.empty_strided(x.shape, x.stride(), device="meta") for x in examples]
        for output, handle in zip(outputs, [result] if is_single else result, strict=True):
            self._handles[output] = handle
        return outputs[0] if is_single else outputs

    @handles(aten.cat.default)
    def record_cat(self, call: Call, tensors: Sequence[Tensor], dim: int) -> Handle | None:
        return self._graph.concatenate(list(map(self.get_handle, tensors)), dim % len(call.shape))

    @handles(aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand)
    def record_reshape(self, call: Call, x: Tensor, *_: Any) -> Handle | None:
        is_reshape = math.prod(call.shape) == x.numel()
        return self._graph.reshape(self.get_handle(x), call.shape) if is_reshape else None

    @handles(aten.clone, aten.alias, aten.detach, aten._to_copy)
    def record_identity(self, call: Call, x: Tensor, *_: Any) -> Handle | None:
        return self.get_handle(x)

    @handles(aten.permute.default)
    def record_permute(self, call: Call, x: Tensor, dims: Sequence[int]) -> Handle | None:
        return self._graph.transpose(self.get_handle(x), [dim % x.dim() for dim in dims])

    @handles(aten.t.default, aten.transpose.int)
    def record_transpose(self, call: Call, x: Tensor, dim0: int = 0, dim1: int = -1) -> Handle | None:
        if not (dims := list(range(x.dim()))):
            return self.get_handle(x)
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
        return self.record_permute(call, x, dims)

    @handles(aten.slice.Tensor)
    def record_slice(
        self, call: Call, x: Tensor, dim: int, start: int | None, end: int | None, step: int
    ) -> Handle | None:
        begin = [0] * x.dim()
        begin[dim] = slice(start, end).indices(x.shape[dim])[0]
        return self._graph.slice(self.get_handle(x), begin, call.shape) if step == 1 else None

    @handles(aten.split.Tensor, aten.split_with_sizes.default)
    def record_split(self, call: Call, x: Tensor, sizes: Any, dim: int) -> Sequence[Any] | None:
        starts = accumulate((shape[dim] for shape in call.shapes), initial=0)
        return [
            self.record_slice(Call("slice", [shape]), x, dim, start, None, 1)
            for shape, start in zip(call.shapes, starts, strict=False)
        ]


def convert_padding(pad: Sequence[int], rank: int) -> np.ndarray:
    """Convert PyTorch's `pad` argument to shape (rank, 2): the amounts before and after each axis."""
    return np.pad(pad, (0, 2 * rank - len(pad))).reshape(rank, 2)[::-1]


def _find_tensors(args: Sequence[Any]) -> list[Tensor]:
    flattened = (x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]))
    return [x for x in flattened if isinstance(x, Tensor)]


def _get_options(args: Sequence[Any]) -> list[Any]:
    return [None if _find_tensors([arg]) else arg for arg in args]
