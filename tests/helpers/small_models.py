"""Models small enough to export many times."""

import torch
from torch import nn

from tumamba.export import export_model
from tumamba.scan import selective_scan


class Block(nn.Module):
    """A Mamba block with initial weights, in which the skip term D u dominates the recurrence."""

    def __init__(self, channels=4, state=2):
        super().__init__()
        self.project = nn.Conv1d(channels, channels + 2 * state, 1)
        self.A_log = nn.Parameter(torch.rand(channels, state))
        self.register_buffer("bias", torch.full((channels,), -6.0))
        self.register_buffer("D", torch.full((channels,), 100.0))

    def forward(self, u):
        delta, B, C = self.project(u).split([u.shape[1], *self.A_log.shape[1:] * 2], 1)
        return selective_scan(u, delta, -self.A_log.exp(), B, C, self.D, None, self.bias, True)


class Function(nn.Module):
    """Wraps a function of tensors as a model."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export_onnx(module, out, shape=(1, 4, 20), **options):
    return export_model(module, torch.randn(shape), out, ["onnx"], **options)
