"""Small functions that cover the LiteRT target's handlers, and the means to write and run them."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tumamba.export.graph.capture import capture_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.litert.writer import LiteRTWriter
from tumamba.runtimes.bundle.manifest import ModelInfo, TensorSpec
from tumamba.runtimes.runners.litert import GPU_BACKEND, LiteRTRunner
from tumamba.scan.torch_private import pytree


def require_gpu():
    if GPU_BACKEND not in LiteRTRunner.detect_backends():
        assert not os.environ.get("VK_ICD_FILENAMES"), "LiteRT cannot use the driver in VK_ICD_FILENAMES"
        pytest.skip("no GPU accelerator; docs/litert.md says how to add a software one")


def wrap_function(function):
    return type("Function", (nn.Module,), {"forward": lambda self, *inputs: function(*inputs)})()


def write_function(directory, function, inputs):
    """Write the fp32 file of a function that returns a tuple, and return its path."""

    def describe_tensors(prefix, tensors):
        return [
            TensorSpec(
                name=f"{prefix}{index}", shape=tuple(x.shape), dtype=str(x.dtype).removeprefix("torch.")
            )
            for index, x in enumerate(tensors)
        ]

    module = function if isinstance(function, nn.Module) else wrap_function(function)
    specs = {
        "inputs": describe_tensors("x", inputs),
        "outputs": describe_tensors("y", pytree.tree_leaves(module(*inputs))),
    }
    info = ModelInfo(name="function", task="tensors", parameters=0, **specs)
    path = directory / "function.tflite"
    path.write_bytes(LiteRTWriter(run_graph_passes(capture_graph(module, inputs)), info).fp32)
    return path


def create_weights(*shape):
    """Return deterministic values of about unit size. Unlike `torch.randn`, export can capture this."""
    return (torch.arange(float(torch.Size(shape).numel())).square() * 0.37 + 1).remainder(2).reshape(
        shape
    ) - 1


def create_inputs():
    """Return an image (2, 4, 6, 6) and a sequence (1, 3, 79)."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 4, 6, 6, generator=generator), torch.randn(1, 3, 79, generator=generator)


def move_data(x, sequence):
    filled = x.clone()
    filled[:, 1:3] = x[:, :2] * 2
    filled[:, :, 0] = 1.5
    return (
        x.flip(1, 3),
        sequence.flip(2),
        sequence[..., :72].flip(2),
        x[:, :, 1::2, ::4],
        sequence[0, 1, 3:9],
        sequence[0, :2, 3:9],
        x[:, :1].expand(2, 3, 6, 6),
        x[:, :1].repeat(1, 3, 1, 2),
        x.repeat_interleave(2, 1),
        torch.stack([x, x * 2], 2).flatten(1, 2),
        torch.cat([create_weights(1, 3, 1), sequence, sequence[..., :0]], 2),
        torch.cat(x.unbind(2), 1),
        x.roll((1, -2), (2, 3)),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 3),
        F.pad(sequence, (2, -1)),
        F.pad(x, (0, 0, 0, 0, 0, 0, 1, 0)),
        F.pad(x, (1, 2), value=3.0),
        *(F.pad(x, (1, 2, 2, 1), mode) for mode in ("reflect", "replicate", "circular")),
        filled,
        sequence,
        sequence,
    )


def use_high_ranks(x, sequence):
    high, volume, kernel = (
        x.reshape(2, 2, 2, 6, 2, 3),
        x.reshape(1, 2, 4, 6, 6),
        create_weights(4, 1, 3, 3, 2),
    )
    return (
        high.permute(5, 0, 3, 1, 4, 2).flatten(1),
        torch.cat([high[:, :, :, 1:4].exp(), high * high[:, :1, :, :1]], 3).sum(4).flatten(2),
        high[:, :1, :, :, :1].expand(2, 3, 2, 6, 2, 3).flatten(1),
        (high[:, :1, :, :1, :, :1] + high[:1, :, :1, :, :1]).flatten(1),
        (high @ high.mT).softmax(2).flatten(1),
        F.linear(high, create_weights(5, 3)).flatten(1),
        F.conv3d(volume, kernel, create_weights(4), (2, 1, 1), (1, 1, 0), groups=2).flatten(2),
        F.conv_transpose3d(volume, kernel.view(2, 2, 3, 3, 2), create_weights(2), (3, 3, 2)).flatten(2),
    )


def index_by_constants(x, sequence):
    order = torch.arange(79) * 7 % 79
    scattered, partial = torch.zeros_like(sequence), sequence.clone()
    scattered[:, :, order] = sequence
    partial[:, :, order[:9]] = sequence[:, :, :9] * 2
    rows = (torch.arange(3)[:, None] + order)[None] % 79
    return (
        sequence[:, :, order],
        sequence.mT.index_select(1, order.flip(0)),
        scattered,
        partial,
        sequence.gather(2, rows),
        torch.zeros_like(sequence).scatter(2, rows, sequence),
        x[:, :, order[:12] % 6, order[5:17] % 6],
        x[:, [3, 0, -2]],
        x.flatten(2)[:, :, order[:36].reshape(6, 6) % 36],
        x.unfold(2, 3, 2).flatten(3),
    )


def compute_elementwise(x, sequence):
    activations = F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.softplus, F.leaky_relu
    return (
        *(activation(x * 3) for activation in activations),
        F.gelu(x, approximate="tanh"),
        F.prelu(x, create_weights(4)),
        x.tanh().sin().cos().neg().abs().sqrt().log().sign() + x.floor(),
        x.clamp(-0.5, 0.7) ** 3 + x.abs() ** 1.5 + (x * x + 1).reciprocal(),
        x**6 / 100 + (x - 5) ** -3 + x**1,
        torch.add(1 - x, x.mT, alpha=2) / (x.amax(1, keepdim=True).abs() + 1),
        x.mean(1, keepdim=True) + x,
        x[:, :1] + x[:, :, :1],
        x[:, :1] + create_weights(4, 1, 1),
        x * create_weights(2, 4, 1, 6),
        torch.maximum(x, x[0, 0]).amin((0, 3)),
        x.tril().masked_fill(create_weights(6, 6) > 0.5, -torch.inf).exp(),
        torch.where(create_weights(6) > 0, x, x.mT),
        sequence.sum(1) + sequence.mean(),
        x.max(1, keepdim=True).values - x.min(-1, True)[0],
        x.softmax(1),
    )


def normalize(x, sequence):
    scale, shift = create_weights(4), create_weights(2, 4)[1]
    return (
        F.layer_norm(x, (6, 6)),
        F.layer_norm(x.permute(0, 2, 3, 1), (4,), scale, shift),
        F.group_norm(x, 2, scale, shift),
        F.group_norm(x, 1),
        F.group_norm(x.flatten(1), 2),
        F.instance_norm(x, weight=scale, bias=shift),
        F.batch_norm(x, shift, scale.abs() + 1, scale, shift),
        F.rms_norm(sequence, (79,), eps=1e-6),
        F.normalize(x, dim=1),
        x.var(1) + x.std(1, correction=0),
    )


def multiply_matrices(x, sequence):
    matrix, matrices = create_weights(5, 6), create_weights(4, 5, 6)
    return (
        matrix @ x,
        matrices @ x[0],
        x @ matrices.mT,
        x @ x.mT,
        x.mT @ x[:1].mT,
        x @ matrix[0],
        F.linear(x[:1].mean((1, 2), keepdim=True), matrix, matrix[:, 0]),
        F.linear(sequence, sequence[0]),
        torch.addmm(matrix[:, 0], x[0, 0], matrix.T),
        torch.einsum("bkdl,kcd->bkcl", x, matrices),
        F.scaled_dot_product_attention(x, x * 2, x.exp(), is_causal=True),
    )


def convolve(x, sequence):
    kernel, bias = create_weights(8, 4, 3, 3), create_weights(8)
    return (
        F.conv2d(x, kernel, bias, padding=1).relu(),
        F.conv2d(x, kernel, stride=2, padding=1),
        F.conv2d(F.pad(x, (1, 1), value=2.0), kernel),
        F.conv2d(x, kernel, stride=(2, 1), padding=(0, 3), dilation=(1, 2)),
        F.conv2d(x, kernel[:, :1], bias, padding="same", dilation=2, groups=4),
        F.conv2d(x, kernel[:6, :2], groups=2),
        F.conv2d(x[0], kernel[:, :, :1, :1], stride=4),
        F.conv1d(sequence, create_weights(3, 1, 4), padding=3, groups=3)[..., :79],
        F.conv1d(sequence, create_weights(5, 3, 2), stride=3),
        F.conv_transpose1d(sequence, create_weights(3, 2, 4), stride=2, padding=1),
        F.conv_transpose2d(x, kernel[:4], bias[:4], 2, 1, 1),
        F.conv_transpose2d(x, create_weights(4, 3, 5, 6), bias[:3], (5, 6)),
    )


def pool_and_resize(x, sequence):
    return (
        F.max_pool2d(x - 5, 3, 2, 1),
        F.max_pool2d(x - 5, 3, 2, ceil_mode=True),
        F.max_pool2d(F.pad(x - 5, (1, 1)), 2),
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 1, 1),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_max_pool2d(x, 1) + F.adaptive_max_pool2d(x, (2, 3)),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, 3, (4, 1), 7)),
        F.adaptive_avg_pool1d(sequence, 5),
        F.interpolate(x, (9, 11), mode="bilinear"),
        F.interpolate(x, (9, 11), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        F.interpolate(x, (9, 11), mode="bicubic"),
        F.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (7, 9)),
        F.interpolate(sequence, 20, mode="linear"),
        F.grid_sample(x, x[..., :2], align_corners=False),
        F.grid_sample(x, x[..., 2:4], padding_mode="border", align_corners=True),
    )


DIRECT_CASES = [
    move_data,
    use_high_ranks,
    index_by_constants,
    compute_elementwise,
    normalize,
    multiply_matrices,
    convolve,
    pool_and_resize,
]
"""Functions of `create_inputs()` that need no converter."""
