"""Triton kernels. VMamba's cross-scans and cross-merges run as tensor ops; any other kernel raises an error.

Derived work often edits these kernels and keeps their names. So a kernel is identified by its behavior: its
Python body runs once with NumPy on a tiny map, and must move every value along rows or columns.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .unsupported import raise_unsupported

# A non-square map, with several tiles on each axis and a partial last tile.
PROBE_SIZES = {"BC": 2, "BH": 2, "BW": 4, "DC": 3, "DH": 5, "DW": 7, "NH": 3, "NW": 2}
PROBE_BATCH = 2
MAX_SEQUENCES = 4

Route = tuple[bool, bool]  # (is column-major, is reversed)
ROUTES: list[Route] = list(itertools.product((False, True), (False, True)))


class TritonKernel:
    """The result of `triton.jit`. A cross-scan takes a map x and its sequences y, and fills one."""

    def __init__(self, fn: FunctionType) -> None:
        self.fn = fn
        self.signature = inspect.signature(fn)
        self.is_cross_scan = PROBE_SIZES.keys() <= self.signature.parameters.keys()

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = f"The Triton kernel {self.fn.__name__}"
        if not self.is_cross_scan:
            raise_unsupported(name)
        kwargs = {key: value for key, value in kwargs.items() if key in self.signature.parameters}
        (_, x), (_, y), *rest = self.signature.bind(*args, **kwargs).arguments.items()
        options = dict(rest)
        channels, height, width = options["DC"], options["DH"], options["DW"]
        map_count, count = (part[0].numel() // (channels * height * width) for part in (x, y))
        behavior = _identify_routes(
            self.fn, map_count, count, **{key: value for key, value in rest if key not in PROBE_SIZES}
        )
        if behavior is None:
            raise_unsupported(
                name, "It is not VMamba's cross-scan along rows and columns; write it in plain PyTorch"
            )
        is_merge, routes = behavior
        x_layout, y_layout = options.get("x_layout"), options.get("y_layout")
        if is_merge:
            sequences = _view_as_planes(y, count, channels, height * width, y_layout).unbind(1)
            parts = [
                _merge_route(s, route, height, width) for s, route in zip(sequences, routes, strict=True)
            ]
            _write_planes(
                x, torch.stack(parts, 1) if map_count > 1 else sum(parts[1:], parts[0])[:, None], x_layout
            )
        else:
            sources = _view_as_planes(x, map_count, channels, height * width, x_layout).unbind(1) * (
                count // map_count
            )
            parts = [_scan_route(s, route, height, width) for s, route in zip(sources, routes, strict=True)]
            _write_planes(y, torch.stack(parts, 1), y_layout)


def _view_as_planes(x: Any, count: int, channels: int, length: int, channels_last: Any) -> Any:
    """View a tensor's or an array's memory as (b, count, channels, length)."""
    if channels_last:
        return x.reshape(-1, length, count * channels).swapaxes(1, 2).reshape(-1, count, channels, length)
    return x.reshape(-1, count, channels, length)


def _write_planes(out: Tensor, planes: Tensor, channels_last: Any) -> None:
    out.copy_((planes.permute(0, 3, 1, 2) if channels_last else planes).reshape(out.shape))


def _scan_route(x: Tensor, route: Route, height: int, width: int) -> Tensor:
    x = x.unflatten(2, (height, width)).mT.flatten(2) if route[0] else x
    return x.flip(2) if route[1] else x


def _merge_route(y: Tensor, route: Route, height: int, width: int) -> Tensor:
    # Reversing commutes with transposing, so the inverse is the same route on the transposed map.
    return _scan_route(y, route, width, height)


@functools.lru_cache
def _identify_routes(
    fn: FunctionType, map_count: int, count: int, **options: Any
) -> tuple[bool, tuple[Route, ...]] | None:
    """Return whether the kernel merges, and the route of each of its `count` sequences."""
    if not 0 < count <= MAX_SEQUENCES or map_count not in (1, count):
        return None
    channels, length = PROBE_SIZES["DC"], PROBE_SIZES["DH"] * PROBE_SIZES["DW"]
    plane = PROBE_BATCH * channels * length
    # Integers add exactly in any order.
    before = np.random.default_rng(0).integers(-(2**30), 2**30, (map_count + count) * plane).astype(float)
    after = before.copy()
    try:
        _interpret_kernel(fn, after, (0, map_count * plane), options)
    except Exception:  # It uses more of Triton than a cross-scan does.
        return None
    (x, new_x), (y, new_y) = (
        [
            _view_as_planes(memory[part], planes, channels, length, options.get(layout))
            for memory in (before, after)
        ]
        for part, planes, layout in (
            (np.s_[: map_count * plane], map_count, "x_layout"),
            (np.s_[map_count * plane :], count, "y_layout"),
        )
    )
    cells = np.arange(length).reshape(PROBE_SIZES["DH"], PROBE_SIZES["DW"])
    orders = {route: (cells.T if route[0] else cells).ravel()[:: -1 if route[1] else 1] for route in ROUTES}
    for routes in itertools.product(ROUTES, repeat=count):
        order = np.stack([orders[route] for route in routes])[None, :, None]
        if (new_x == x).all() and (new_y == np.take_along_axis(x, order, 3)).all():
            return False, routes
        parts = np.take_along_axis(y, order.argsort(), 3)
        if (new_y == y).all() and (new_x == (parts if map_count > 1 else parts.sum(1, keepdims=True))).all():
            return True, routes
    return None


def _interpret_kernel(fn: FunctionType, memory: np.ndarray, pointers: tuple[int, int], options: Any) -> None:
    """Run each program of the launch grid in turn, with pointers as indices into `memory`."""

    def load(pointer: np.ndarray, mask: Any = True) -> np.ndarray:
        return np.where(mask, memory.take(pointer, mode="clip"), np.nan)

    def store(pointer: np.ndarray, value: np.ndarray, mask: np.ndarray) -> None:
        memory[pointer[mask]] = value[mask]

    language = SimpleNamespace(arange=np.arange, load=load, store=store)
    body = FunctionType(
        fn.__code__, {**fn.__globals__, "tl": language}, None, fn.__defaults__, fn.__closure__
    )
    for program in np.ndindex(
        PROBE_SIZES["NH"] * PROBE_SIZES["NW"], -(-PROBE_SIZES["DC"] // PROBE_SIZES["BC"]), PROBE_BATCH
    ):
        language.program_id = lambda axis, program=program: program[axis]
        body(*pointers, **options, **PROBE_SIZES)
