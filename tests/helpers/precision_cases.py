"""Models that fail in plain int8 or fp16, and a gate that compares artifacts with PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

from tumamba.export.graph.capture import Exportable, capture_graph, describe_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.precision.search import write_verified_artifact
from tumamba.export.targets.base import get_writer_class
from tumamba.export.verification.errors import VerificationError
from tumamba.runtimes.runner import TARGETS
from tumamba.scan import selective_scan


def create_writer(target, module, example, info=None):
    writer_class = get_writer_class(target)
    if not writer_class.can_write():
        pytest.skip(f"needs the {target} extra")
    with torch.no_grad():
        graph = run_graph_passes(capture_graph(Exportable(module, None, example.dim()).eval(), [example]))
    return writer_class(graph, info or describe_graph(graph))


class ChannelGate:
    """Limits the relative error of each channel of the first output, pooled over the samples."""

    def __init__(self, writer, module, precision, tolerance, shape):
        self.writer, self.module, self.precision, self.tolerance = writer, module, precision, tolerance
        samples = np.random.default_rng(0).normal(size=(32, *shape)).astype(np.float32)
        self.calibration, self.held_out = [[x] for x in samples[:24]], [[x] for x in samples[24:]]
        self.verify_count = 0

    def compute_error(self, executor, dataset):
        actual = np.concatenate([executor.run(*inputs)[0] for inputs in dataset])
        with torch.no_grad():
            expected = self.module(torch.from_numpy(np.concatenate([x for (x,) in dataset]))).numpy()
        axes = (0, *range(2, expected.ndim))
        error = np.sqrt(np.square(actual - expected).sum(axes) / np.square(expected).sum(axes)).max()
        return float(np.nan_to_num(error, nan=np.inf))

    def compute_loss(self, executor):
        return self.compute_error(executor, self.calibration[:8]) / self.tolerance

    def verify(self, path):
        self.verify_count += 1
        executor = self.writer.load_artifact(path, self.precision).executors[0]
        if (error := self.compute_error(executor, self.held_out)) > self.tolerance:
            raise VerificationError(f"Relative error {error:.2g}.")
        return error


def run_search(target, module, shape, precision, tolerance, directory, keep_float=()):
    """Return the artifact's path, its report and the gate."""
    writer = create_writer(target, module.eval(), torch.zeros(shape))
    gate = ChannelGate(writer, module, precision, tolerance, shape)
    path = directory / f"model.{precision}{TARGETS[target].suffix}"
    _, report = write_verified_artifact(writer, path, precision, gate.calibration, gate, keep_float)
    return path, report, gate


class OutlierChannels(nn.Module):
    """Half of the features are 300 times larger than the others, which half of the outputs read."""

    @torch.no_grad()
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 8, 1)
        self.first.weight[:8] *= 300
        self.second.weight[8:, :8] = 0
        self.head.weight[4:, :8] = 0

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu())


class Cancellation(nn.Module):
    """`fragile` reads a small signal on a large offset. `unimportant` does too, but barely counts."""

    @torch.no_grad()
    def __init__(self, offset):
        super().__init__()
        self.offset = offset
        self.first, self.unimportant, self.fragile, self.last = (nn.Linear(48, 48) for _ in range(4))
        self.head = nn.Linear(48, 4)
        for layer in (self.unimportant, self.fragile):
            layer.weight -= layer.weight.mean(1, keepdim=True)

    def forward(self, x):
        x = self.first(x).tanh()
        x = x + 1e-3 * self.unimportant((x + 3 * self.offset).abs()).tanh()
        x = self.fragile((x + self.offset).abs()).tanh()  # abs keeps converters from folding the offset.
        return self.head(self.last(x).tanh()).transpose(1, 2)


class LinearAttention(nn.Module):
    """Its matrix products exceed fp16's range, and their ratio does not."""

    def __init__(self):
        super().__init__()
        self.stem, self.qkv = nn.Conv1d(8, 8, 3, padding=1), nn.Conv1d(8, 24, 1)

    def forward(self, x):
        query, key, value = (self.qkv(self.stem(x)) * 200).chunk(3, 1)
        query, key = query.relu() + 1, key.relu() + 1
        return (value @ key.transpose(1, 2) @ query) / (key.sum(2, keepdim=True) * query).sum(1, keepdim=True)


class ClassToken(nn.Module):
    """Vim's structure: weights on the left of a product, and a small token among large ones."""

    def __init__(self, width=48, state=2):
        super().__init__()
        self.patches = nn.Conv2d(8, width, 2, 2)
        self.token = nn.Parameter(torch.randn(1, 1, width) * 0.01)
        self.norm = nn.RMSNorm(width, 1e-9)
        self.in_proj, self.out_proj = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, width)
        self.conv = nn.Conv1d(width, width, 3, padding=1, groups=width)
        self.x_proj = nn.Linear(width, 1 + 2 * state, bias=False)
        self.A = nn.Parameter(-torch.rand(width, state))
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        u, gate = (self.in_proj.weight @ self.norm(x).transpose(1, 2)).chunk(2, 1)
        u = self.conv(u)
        delta, B, C = (self.x_proj.weight @ u).split([1, *self.A.shape[1:] * 2], 1)
        y = selective_scan(u, delta.expand_as(u), self.A, B, C, delta_softplus=True) + u
        return self.head((x + self.out_proj((y * gate).transpose(1, 2)))[:, 0])
