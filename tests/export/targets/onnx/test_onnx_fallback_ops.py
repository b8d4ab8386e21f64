"""Ops and types that only torch.onnx converts."""

import pytest
import torch
import torch.nn.functional as F
from graph_runs import capture_function, run_on_target
from torch.testing import assert_close
from torchvision.ops import deform_conv2d, nms, roi_align

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, BIAS, TABLE = (torch.randn(shape, generator=GENERATOR) for shape in ((6, 2, 2, 3), (6,), (5, 3)))


def convolve_deformably(x):
    offset, mask = (
        (x[:, :, :4, :5].repeat(1, 6, 1, 1).roll(1, 1) * 2).split(24, 1)[0],
        x[:, :1, :4, :5].sigmoid(),
    )
    options = {"stride": (2, 1), "padding": (1, 1), "dilation": (2, 2)}
    return (
        deform_conv2d(x, offset, WEIGHT, BIAS, mask=mask * torch.arange(12.0)[:, None, None], **options),
        deform_conv2d(x, offset[:, :12], WEIGHT, **options),
    )


def detect_boxes(x):
    corners = x.flatten()[:40].reshape(20, 2).abs()
    boxes = torch.cat([corners, corners + 1], 1)
    is_kept = torch.zeros(20).index_fill(0, nms(boxes, x.flatten()[40:60], 0.3), 1.0)
    return is_kept, x[x > 0].sum()[None], roi_align(x, [boxes[:2], boxes[2:3]], 2, sampling_ratio=2)


def sort_tokens(x):
    tokens = x.flatten(2)
    order = tokens.argmax(1).sort(dim=-1, stable=True).indices[:, None].expand_as(tokens)
    restored = torch.zeros_like(tokens).scatter(2, order, tokens.gather(2, order).cumsum(2))
    return restored, tokens.argmin(1).argsort(dim=1, descending=True, stable=True), tokens.topk(3).values


def transform_frequencies(x):
    spectrum = torch.fft.rfft2(x[:, :, :6, :6], norm="ortho") * torch.view_as_complex(
        WEIGHT.flatten()[:48].view(6, 4, 2)
    )
    return (torch.fft.irfft2(spectrum, s=(6, 6), norm="ortho"),)


def clamp_twice(x):
    return x.clamp(min=0.5).clamp(max=1), x.clamp(min=-0.5).clamp(max=0)


def mix_scalar_types(x):
    return x.clamp(0.1, 1), x.clamp(min=-1, max=0.5), F.hardtanh(x, 0, 0.5), F.threshold(x, 0.5, 2), x.pow(3)


def branch_in_graph(x):
    return (torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2,)


def sample_volume(x):
    return (F.grid_sample(x[None], x[:1, None, :, :, :3].tanh(), align_corners=False),)


@pytest.mark.parametrize(
    "function",
    [
        sort_tokens,
        *(
            pytest.param(function, marks=pytest.mark.slow)
            for function in (
                convolve_deformably,
                detect_boxes,
                transform_frequencies,
                clamp_twice,
                mix_scalar_types,
                branch_in_graph,
                sample_volume,
            )
        ),
    ],
)
def test_op_matches_pytorch(tmp_path, function):
    traced_input, x = torch.randn(2, 2, 4, 7, 7, generator=GENERATOR)
    for outputs in run_on_target("onnx", capture_function(function, traced_input), [x], tmp_path):
        assert_close(outputs, function(x), rtol=1e-4, atol=1e-4)


def test_integer_inputs_and_outputs(tmp_path):
    def look_up_tokens(ids):
        return (y := F.embedding(ids, TABLE) * 2), y.argmax(2), ids, torch.arange(3)

    ids = torch.tensor([[4, 0, 2, 2]])
    for outputs in run_on_target("onnx", capture_function(look_up_tokens, ids), [ids], tmp_path):
        assert_close(outputs, look_up_tokens(ids))
