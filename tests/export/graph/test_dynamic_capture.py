"""Graphs with symbolic sizes."""

import pytest
import torch
import torch.nn.functional as F
from small_models import Function
from torch import fx
from torch.testing import assert_close

from tumamba.export.graph.capture import Exportable
from tumamba.export.graph.dynamic_axes import capture_dynamic_graph
from tumamba.runtimes.errors import TumambaError

POSITIONS = torch.randn(1, 2, 16, 16)


def capture_any_size(function, axes=(0, 2, 3)):
    return capture_dynamic_graph(Exportable(Function(function), None, 4), [torch.randn(1, 2, 16, 16)], axes)


def pool_windows(x):
    height, width = x.shape[2:]
    if height % 4 or width % 4:
        x = F.pad(x, (0, -width % 4, 0, -height % 4))
    return x.unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).mean((3, 5)), x.sum((2, 3))


def test_conditional_padding_stays_dynamic():
    capture = capture_any_size(pool_windows)
    assert (capture.input_axes, capture.output_axes) == ([[0, 2, 3]], [[0, 2, 3], [0]])
    assert any(shape[2] % 2 and shape[3] % 2 for (shape,) in capture.check_shapes)
    for shape in [(1, 2, 16, 16), (5, 2, 9, 8), (1, 2, 3, 50)]:
        x = torch.randn(shape)
        assert_close(fx.Interpreter(capture.graph).run(x), pool_windows(x))


def test_check_shapes_respect_the_stride():
    capture = capture_any_size(lambda x: F.pixel_unshuffle(x, 8), (2, 3))
    assert len(capture.check_shapes) == 3
    assert all(shape[2] % 8 == shape[3] % 8 == 0 for (shape,) in capture.check_shapes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + POSITIONS,
        lambda x: x.view(x.shape[0], 2, 256),
        lambda x: torch.stack([x[index] * index for index in range(len(x))]),
        lambda x: x / int(x.shape[2]),
        lambda x: x * 2 if x.shape[3] > 70 else x,
        lambda x: x * 2 if x.shape[3] > 3000 else x,
    ],
)
def test_fixed_size_error_names_line(function):
    with pytest.raises(TumambaError, match=rf"dynamic_axes.*capture.py:{function.__code__.co_firstlineno}\)"):
        capture_any_size(function)


def test_axis_out_of_range():
    with pytest.raises(TumambaError, match="must list axes of the first input, which has 4"):
        capture_any_size(torch.relu, (0, 4))
