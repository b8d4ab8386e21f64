"""Capture a graph whose inputs may have any size along chosen axes.

Tracing follows one path through the model's Python code, and records the conditions on sizes under which it
did (guards). Most guards are harmless, such as `if padding > 0`. So the graph is compared with the model at
several sizes, including one that violates each condition in the model's own code.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from ...runtimes.errors import TumambaError, format_parameter
from ...scan.torch_private import pytree
from .capture import capture_graph, translate_model_errors
from .size_guards import SizeGuard, Sizes, record_size_guards

# Many models need sizes that are multiples of their stride. These are tried in order.
SIZE_STEPS = (2, 4, 8, 16, 32, 64, 14, 28, 56, 128)
SEARCHED_SIZES = [2**exponent for exponent in range(3, 14)]
SEARCHED_BATCH_SIZES = range(1, 65)
MAX_CHECKED_GROWTH, ALWAYS_CHECKED_ELEMENTS = 6, 1 << 18
MAX_GUARD_CHECKS = 8
# A wrong branch or size is far above this, and rounding far below. Verification applies the exact limits.
MISMATCH_THRESHOLD = 1e-3


@dataclass(frozen=True)
class DynamicCapture:
    graph: fx.GraphModule
    input_axes: list[list[int]]
    """The dynamic axes of each input."""
    output_axes: list[list[int]]
    """The axes of each output whose size depends on those."""
    check_shapes: list[list[tuple[int, ...]]]
    """Other sizes at which the model runs, as one shape for each input."""


def resize_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `x` tiled or cropped to `shape`. Each tile is rotated by one element, so that tiles differ."""
    tile_numbers = sum(index // size for index, size in zip(_create_indices(shape), x.shape, strict=True))
    indices = [index % size for index, size in zip(_create_indices(shape), x.shape, strict=True)]
    indices[-1] = (indices[-1] + tile_numbers) % x.shape[-1]
    return x[tuple(indices)].contiguous()


def _create_indices(shape: Sequence[int]) -> list[Tensor]:
    return [torch.arange(size).reshape(-1, *[1] * (len(shape) - 1 - axis)) for axis, size in enumerate(shape)]


def capture_dynamic_graph(module: nn.Module, inputs: Sequence[Tensor], axes: Sequence[int]) -> DynamicCapture:
    """Trace a module with symbolic sizes.

    Args:
        module: The module to trace. It returns a tuple of tensors.
        inputs: Example arguments of its `forward`.
        axes: Axes of the first input. Another input shares each axis on which it has the same size, if that
            is axis 0 or its rank is the same.

    Returns:
        The graph, its dynamic axes, and the shapes at which to verify an artifact.

    Raises:
        TumambaError: If an axis is out of range, or the model fixes its size. The message names the line.
    """
    rank, option = inputs[0].dim(), format_parameter("dynamic_axes", list(axes))
    if not axes or not all(-rank <= axis < rank for axis in axes):
        raise TumambaError(f"{option} must list axes of the first input, which has {rank}.")
    runner = _SizedRunner(module, inputs, sorted({axis % rank for axis in axes}))
    check_sizes = runner.find_runnable_sizes(option)

    # At the example's size, `if height % window` may skip padding that other sizes need. The converse is
    # harmless, so an irregular size is traced next.
    errors = []
    for sizes in (runner.example_sizes, check_sizes[0]):
        # PyTorch treats a size of 1 as a constant.
        traced_sizes = tuple(max(size, 2) for size in sizes)
        with record_size_guards(module, runner.axes, runner.input_axes) as guards:
            graph = capture_graph(module, runner.create_inputs(traced_sizes), runner.input_axes)
        try:
            guard_sizes = runner.find_violating_sizes(guards, traced_sizes, check_sizes)
            for other_sizes in (*check_sizes, *guard_sizes, runner.example_sizes):
                runner.compare_graph(graph, guards, other_sizes)
        except _FixedSizeError as error:
            errors.append(error)
            continue
        outputs = [node.meta["val"] for node in pytree.tree_leaves(graph.graph.output_node().args)]
        output_axes = [[i for i, size in enumerate(x.shape) if _is_symbolic(size)] for x in outputs]
        check_shapes = [runner.get_shapes(sizes) for sizes in (*check_sizes, *guard_sizes)]
        return DynamicCapture(graph, runner.input_axes, output_axes, check_shapes)
    raise TumambaError(f"Cannot export with {option}: {errors[0]}")


def _is_symbolic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


class _FixedSizeError(Exception):
    """The traced graph is not valid at every size at which the model runs."""


class _SizedRunner:
    """Runs a model at other sizes. A `Sizes` tuple has one size for each of `axes`."""

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor], axes: list[int]) -> None:
        self._module, self._inputs, self.axes, first = module, inputs, axes, inputs[0]
        self.example_sizes: Sizes = tuple(first.shape[axis] for axis in axes)
        self.input_axes = [
            [
                i
                for i in axes
                if x.dim() and (i == 0 or x.dim() == first.dim()) and x.shape[i] == first.shape[i]
            ]
            for x in inputs
        ]
        self._results: dict[Sizes, tuple[Tensor, ...] | TumambaError] = {}

    def get_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        size_by_axis = dict(zip(self.axes, sizes, strict=True))
        return [
            tuple(size_by_axis[axis] if axis in axes else size for axis, size in enumerate(x.shape))
            for x, axes in zip(self._inputs, self.input_axes, strict=True)
        ]

    def create_inputs(self, sizes: Sizes) -> list[Tensor]:
        pairs = zip(self._inputs, self.get_shapes(sizes), strict=True)
        return [x if x.shape == shape else resize_tensor(x, shape) for x, shape in pairs]

    def _run_model(self, sizes: Sizes) -> tuple[Tensor, ...] | TumambaError:
        if sizes not in self._results:
            try:
                with translate_model_errors(self._module, f"run the model on {self.get_shapes(sizes)[0]}"):
                    self._results[sizes] = self._module(*self.create_inputs(sizes))
            except TumambaError as error:
                self._results[sizes] = error
        return self._results[sizes]

    def _is_runnable(self, sizes: Sizes) -> bool:
        return not isinstance(self._run_model(sizes), TumambaError)

    def _replace_sizes(self, base: Sizes, spatial_sizes: Sequence[int]) -> Sizes:
        """Keep the batch size of `base`, if axis 0 is dynamic, and replace the other sizes."""
        return (*base[: len(base) - len(spatial_sizes)], *spatial_sizes)

    def find_runnable_sizes(self, option: str) -> list[Sizes]:
        """Return sizes other than the example's at which the model runs, the least regular first."""
        has_batch = self.axes[0] == 0
        spatial = self.example_sizes[has_batch:]
        groups = []
        if spatial:
            candidates = [
                [(size | 1) + 4 + 6 * i for i, size in enumerate(spatial)],
                [(size * 3 // 4 | 1) + 2 * (size < 8) for size in spatial],
                *([size + step * (1 + i % 2) for i, size in enumerate(spatial)] for step in SIZE_STEPS),
                *([size + step for size in spatial] for step in SIZE_STEPS),
            ]
            groups.append(([self._replace_sizes(self.example_sizes, x) for x in candidates], 3))
        if has_batch:
            batch_sizes = (3, 2) if self.example_sizes[0] == 1 else (1, self.example_sizes[0] + 1)
            groups.append(([(size, *spatial) for size in batch_sizes], 1 if spatial else 2))
        runnable_sizes = []
        for candidates, count in groups:
            candidates = [sizes for sizes in dict.fromkeys(candidates) if sizes != self.example_sizes]
            found_sizes = list(itertools.islice(filter(self._is_runnable, candidates), count))
            if not found_sizes:
                error = self._run_model(candidates[-1])
                raise TumambaError(f"Cannot export with {option}, since the model fixes the size. {error}")
            runnable_sizes += found_sizes
        return runnable_sizes

    def _generate_nearby_sizes(self, base: Sizes) -> Iterator[Sizes]:
        has_batch = self.axes[0] == 0
        spatial = base[has_batch:]
        for size in SEARCHED_BATCH_SIZES if has_batch else ():
            yield size, *spatial
        for step in range(1, 65) if spatial else ():
            yield self._replace_sizes(base, [size + step for size in spatial])
            for index in range(len(spatial)):
                yield self._replace_sizes(
                    base, [size + step * (i == index) for i, size in enumerate(spatial)]
                )
        for size in SEARCHED_SIZES if spatial else ():
            yield self._replace_sizes(base, [size] * len(spatial))

    def find_violating_sizes(
        self, guards: list[SizeGuard], base: Sizes, known_sizes: list[Sizes]
    ) -> list[Sizes]:
        """For each condition in the code of the model, return a violating size that the model accepts."""
        found_sizes: list[Sizes] = []
        max_elements = max(MAX_CHECKED_GROWTH * self._inputs[0].numel(), ALWAYS_CHECKED_ELEMENTS)
        for guard in (guard for guard in guards if guard.is_explicit):
            if not all(map(guard.is_satisfied, (*known_sizes, *found_sizes, self.example_sizes))):
                continue
            violating = (
                sizes for sizes in self._generate_nearby_sizes(base) if not guard.is_satisfied(sizes)
            )
            for sizes in itertools.islice(violating, MAX_GUARD_CHECKS):
                if torch.Size(self.get_shapes(sizes)[0]).numel() > max_elements:
                    raise _FixedSizeError(f"the model branches on the size{guard.location}.")
                if self._is_runnable(sizes):
                    found_sizes.append(sizes)
                    break
        return found_sizes

    def compare_graph(self, graph: fx.GraphModule, guards: list[SizeGuard], sizes: Sizes) -> None:
        """Raise `_FixedSizeError` if `sizes` violate a guard and the graph then differs from the model."""
        violated = [guard for guard in guards if not guard.is_satisfied(sizes)]
        expected = self._run_model(sizes) if violated else ()
        if not violated or isinstance(expected, TumambaError):
            return
        try:
            with torch.no_grad():
                actual = fx.Interpreter(graph).run(*self.create_inputs(sizes))
            if all(map(_is_close, actual, expected)):
                return
        except (RuntimeError, IndexError):  # A size in the graph does not match these inputs.
            pass
        guard = max(violated, key=lambda guard: (guard.is_explicit, guard.is_equality))
        raise _FixedSizeError(
            f"the model fixes the size or branches on it{guard.location}, so its graph is wrong for "
            f"{self.get_shapes(sizes)[0]}."
        )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).double().norm() <= MISMATCH_THRESHOLD * expected.double().norm())
