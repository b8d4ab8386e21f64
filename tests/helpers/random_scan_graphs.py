"""Seeded models that put random chains of ops before and after a scan."""

import random

import torch
import torch.nn.functional as F

from tumamba.scan import selective_scan


def draw_op(rng, batch, groups, width, map_shape):
    """A function from (batch, channels, length) to the same shape."""
    channels, length = groups * width, map_shape[0] * map_shape[1]
    matrix, taps = torch.randn(channels, channels) / channels**0.5, torch.randn(channels, 1, 3)
    bias, positions, order = torch.randn(channels, 1), torch.randn(length), torch.randperm(length)
    grouped = torch.randn(groups, width, width)
    return rng.choice(
        [
            lambda x: x.flip(0),
            lambda x: x.flip(1),
            lambda x: x.flip(2),
            lambda x: x.unflatten(2, map_shape).mT.flatten(2),
            lambda x: x.roll(1, 2),
            lambda x: x[:, :, order],
            lambda x: x.transpose(0, 2).reshape(batch, channels, length),
            lambda x: torch.cat([x[:, 1:], x[:, :1] * 2], 1),
            lambda x: torch.cat([x[:, : channels // 2], x[:, channels // 2 :].flip(2)], 1),
            lambda x: torch.stack([x, x.flip(1)], 1).sum(1),
            lambda x: F.linear(x.mT, matrix, bias[:, 0]).mT,
            lambda x: matrix @ x,
            lambda x: x @ torch.outer(positions, positions.flip(0)) / length,
            lambda x: torch.einsum("bgdl,gcd->bgcl", x.unflatten(1, (groups, width)), grouped).flatten(1, 2),
            lambda x: F.conv1d(x, grouped.reshape(channels, width, 1), bias[:, 0], groups=groups),
            lambda x: F.conv1d(F.pad(x, (2, 0)), taps, bias[:, 0], groups=channels),
            lambda x: F.conv1d(x, taps, padding=1, groups=channels),
            lambda x: F.conv1d(x, taps, padding=2, groups=channels)[..., 2:],
            F.silu,
            lambda x: x + bias,
            lambda x: bias - x,
            lambda x: x + positions,
            lambda x: x * x.flip(2).sigmoid(),
            lambda x: bias / (x.exp() + 1),
        ]
    )


def create_random_scan(seed):
    """Return a function of one tensor, and that tensor's shape. Small sizes make many axes equally long."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, state, rows = (rng.choice([1, 2, 4]) for _ in range(4))
    width, columns = (rng.choice([2, 4]) for _ in range(2))
    channels, length = groups * width, rows * columns
    chains = {
        name: [draw_op(rng, batch, groups, width, (rows, columns)) for _ in range(rng.randint(0, 3))]
        for name in ("x", "u", "delta", "C", "z", "y")
    }
    A, projections = -torch.rand(channels, state), torch.randn(2, groups * state, channels)
    D, delta_bias = (rng.choice([None, torch.randn(channels)]) for _ in range(2))
    has_gate, returns_state, channels_last, sums_groups = (rng.random() < x for x in (0.5, 0.2, 0.7, 0.4))

    def apply_chain(name, x):
        for op in chains[name]:
            x = op(x)
        return x

    def run_model(x):
        x = apply_chain("x", x.mT if channels_last else x)
        u, z = apply_chain("u", x), apply_chain("z", x) if has_gate else None
        B, C = (
            (weight @ y).unflatten(1, (groups, state))
            for weight, y in zip(projections, (u, apply_chain("C", u)), strict=True)
        )
        y, last_state = selective_scan(u, apply_chain("delta", u), A, B, C, D, z, delta_bias, True, True)
        y = apply_chain("y", y)
        y = y.unflatten(1, (groups, width)).sum(1) if sums_groups else y
        return (y, last_state) if returns_state else y

    return run_model, (batch, length, channels) if channels_last else (batch, channels, length)
