"""The Mamba-3 shim on long sequences, which Triton's interpreter is too slow for."""

import math

import torch

from tumamba.scan.standins.mamba3 import mamba3_siso_combined

LENGTH = 4096


def create_operands():
    torch.manual_seed(0)
    Q, K, V = torch.randn(3, 1, LENGTH, 1, 4)
    dt = torch.rand(1, 1, LENGTH)
    # The angles keep one sign, so that their sum reaches thousands of radians.
    return [
        Q,
        K,
        V,
        -dt / 20,
        dt,
        torch.randn_like(dt),
        *torch.zeros(2, 1, 4),
        torch.rand(1, LENGTH, 1, 2) + 1,
    ]


def compute_trapezoidal_recurrence(Q, K, V, ADT, DT, Trap, _Q_bias, _K_bias, Angles):
    """One head in complex128."""
    dt, decay, mix = (x.double().flatten() for x in (DT, ADT.double().exp(), Trap.double().sigmoid()))
    rotations = (1j * (math.pi * Angles[0, :, 0].double().tanh() * dt[:, None]).cumsum(0)).exp()
    queries, keys = (torch.view_as_complex(x.double().reshape(-1, 2, 2)) * rotations for x in (Q, K))
    state, previous, outputs = 0, 0, []
    for t, value in enumerate(V[0, :, 0].double()):
        current = value[:, None] * keys[t]
        state = decay[t] * (state + dt[t] * (1 - mix[t]) * previous) + dt[t] * mix[t] * current
        outputs.append((state @ queries[t].conj()).real)
        previous = current
    return torch.stack(outputs)[None, :, None]


def test_angles_keep_their_precision_on_a_long_sequence():
    operands = create_operands()
    expected = compute_trapezoidal_recurrence(*operands)
    assert (mamba3_siso_combined(*operands) - expected).norm() < 1e-5 * expected.norm()


def test_final_states_continue_the_sequence():
    operands, outputs, states = create_operands(), [], None
    for steps in torch.arange(LENGTH).split([1000, 1, LENGTH - 1001]):
        part = [x.index_select(x.shape.index(LENGTH), steps) if LENGTH in x.shape else x for x in operands]
        y, *states = mamba3_siso_combined(*part, Input_States=states, return_final_states=True)
        outputs.append(y)
    expected = compute_trapezoidal_recurrence(*operands)
    assert (torch.cat(outputs, 1) - expected).norm() < 1e-5 * expected.norm()
