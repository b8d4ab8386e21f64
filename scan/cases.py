"""Seeded inputs that distinguish a correct scan from an incorrect one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels.schema import MIN_LOG_DECAY
from .shape import ScanShape

ScanInputs = tuple[Tensor, ...]

# Ranges of delta. Small steps expose a lost carry between chunks; large ones overflow an unguarded exp.
HARD_STEPS = ((1e-4, 1e-3), (1e-3, 1e-1), (1e-4, 20.0))
DECAY_RATES = (0.5, 16.0)


def generate_scan_inputs(
    shape: ScanShape, steps: tuple[float, float] = HARD_STEPS[1], seed: int = 0
) -> ScanInputs:
    """Generate the arguments of `scan_op`.

    Args:
        shape: The dimensions of the scan.
        steps: The range over which delta is log-uniform.
        seed: The seed of the random generator.

    Returns:
        u, delta, A, B and C.
    """
    generator = torch.Generator().manual_seed(seed)
    input_shape = shape.batch, shape.channels, shape.length
    projection_shape = shape.batch, shape.groups, shape.state, shape.length
    u, B, C = (
        torch.randn(size, generator=generator) for size in (input_shape, projection_shape, projection_shape)
    )
    delta = _sample_log_uniform(input_shape, steps, generator)
    return u, delta, -_sample_log_uniform((shape.channels, shape.state), DECAY_RATES, generator), B, C


def generate_chunk_scan_inputs(
    shapes: Sequence[Sequence[int]], steps: tuple[float, float] = HARD_STEPS[1], seed: int = 0
) -> ScanInputs:
    """Generate the arguments of `chunk_scan_op`.

    Args:
        shapes: The shape of each of its five or six arguments.
        steps: The range over which dt is log-uniform.
        seed: The seed of the random generator.

    Returns:
        x, dt, log_decay, B and C, and initial_states if `shapes` has a sixth entry.
    """
    generator = torch.Generator().manual_seed(seed)
    x, B, C, *states = (torch.randn(tuple(size), generator=generator) for size in (shapes[0], *shapes[3:]))
    dt = _sample_log_uniform(shapes[1], steps, generator)
    log_decay = -dt * _sample_log_uniform(shapes[1][-1:], DECAY_RATES, generator)
    # An initial state on the scale of one chunk's additions, so that it does not hide them.
    states = [state * dt.mean() * 4 for state in states]
    return x, dt, log_decay.clamp(min=MIN_LOG_DECAY), B, C, *states


def _sample_log_uniform(
    shape: Sequence[int], limits: tuple[float, float], generator: torch.Generator
) -> Tensor:
    return torch.empty(tuple(shape)).uniform_(*map(math.log, limits), generator=generator).exp()
