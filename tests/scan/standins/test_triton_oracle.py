"""The shims of Triton kernels against those kernels, as Triton's interpreter runs them."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from triton_oracle import run_kernels

from tumamba.scan.standins.packages import SHIMS

pytestmark = pytest.mark.slow


def create_calls():
    generator = torch.Generator().manual_seed(0)

    def sample(*shape):
        return torch.randn(shape, generator=generator)

    def create_scan_call(groups=1, function="mamba_chunk_scan_combined", **options):
        B, C = sample(2, 2, 37, groups, 3)
        return (
            "ssd_combined",
            function,
            (sample(2, 37, 2, 4), sample(2, 37, 2), -sample(2).exp() / 4, B, C, 16),
            options,
        )

    def create_fused_call(D, mlp_channels=0, **options):
        channels = 8 + 8 * options.get("ngroups", 1)
        inputs = sample(1, 21, 2 * mlp_channels + 8 + channels + 2), sample(channels, 4) / 2, sample(channels)
        args = *inputs, sample(2), -sample(2).exp(), D, 16
        return "ssd_combined", "mamba_split_conv1d_scan_combined", args, options

    def create_norm_call(module, function, **options):
        return (
            module,
            function,
            (sample(2, 3, 8) / 300, sample(8), sample(8)),
            options,
        )  # Small, so eps matters.

    def create_mamba3_call(groups, pair_count, D=None, Z=None, **options):
        Q, K = sample(2, 2, 70, groups, 8)
        dt, rates, mix = sample(3, 2, 4, 70)
        scalars = -rates.exp() * dt.exp() / 8, dt.exp() / 8, mix
        args = Q, K, sample(2, 70, 4, 4), *scalars, *sample(2, 4, 8), sample(2, 70, 4, pair_count), D, Z
        return "mamba3.mamba3_siso_combined", "mamba3_siso_combined", args, options

    seq_idx = torch.tensor([[0] * 5 + [1] * 11 + [2] * 21, [0] * 30 + [1] * 7], dtype=torch.int32)
    update = "selective_state_update", "selective_state_update"
    return {
        "scan clamps negative dt": create_scan_call(),
        "scan with all options": create_scan_call(
            2, D=sample(2, 4), z=sample(2, 37, 2, 4), dt_bias=sample(2), initial_states=sample(2, 2, 4, 3),
            dt_softplus=True, dt_limit=(0.1, 0.9), return_final_states=True,
        ),
        "scan of packed sequences": create_scan_call(
            D=sample(2), seq_idx=seq_idx, dt_softplus=True, return_final_states=True
        ),
        "scan forward function": create_scan_call(
            function="_mamba_chunk_scan_combined_fwd", D=sample(2), z=sample(2, 37, 2, 4), dt_softplus=True
        ),
        "gated norm forward function": (
            "layernorm_gated", "_layer_norm_fwd", (sample(3, 8), sample(8), None, 0.1, sample(3, 8)), {}
        ),
        "swiglu": ("k_activations", "swiglu", (sample(2, 3, 8),), {}),
        "fused without norm": create_fused_call(sample(2), 3, headdim=4, activation=None),
        "fused with all options": create_fused_call(
            sample(2, 4), ngroups=2, initial_states=sample(1, 2, 4, 4), return_final_states=True,
            dt_limit=(0.1, 0.9), rmsnorm_weight=sample(8), norm_before_gate=False,
            outproj_weight=sample(5, 8), outproj_bias=sample(5),
        ),
        "fused with norm before gate": create_fused_call(sample(2), headdim=4, rmsnorm_weight=sample(8)),
        "layer norm": create_norm_call("layer_norm", "layer_norm_fn", rowscale=sample(2, 3)),
        "rms norm": create_norm_call(
            "layer_norm", "rms_norm_fn", residual=sample(2, 3, 8) / 300, prenorm=True
        ),
        "parallel norms": create_norm_call(
            "layer_norm", "rms_norm_fn", x1=sample(2, 3, 8), weight1=sample(8), bias1=sample(8)
        ),
        "gated layer norm": create_norm_call("layernorm_gated", "layernorm_fn", z=sample(2, 3, 8)),
        "gated rms norm": create_norm_call(
            "layernorm_gated", "rmsnorm_fn", z=sample(2, 3, 8), group_size=4, norm_before_gate=False
        ),
        "Mamba-1 step": (
            *update, (sample(2, 4, 3), *sample(2, 2, 4), -sample(4, 3).exp(), *sample(2, 2, 3), sample(4)),
            {"z": sample(2, 4), "dt_bias": sample(4), "dt_softplus": True},
        ),
        "Mamba-2 step": (
            *update,
            (sample(2, 4, 5, 3), *sample(2, 2, 4, 5), -sample(4, 5, 3).exp(), *sample(2, 2, 2, 3),
             sample(4, 5)),
            {"dt_bias": sample(4, 5), "dt_softplus": True},
        ),
        "Mamba-3": create_mamba3_call(1, 4),
        "Mamba-3 with all options": create_mamba3_call(
            2, 2, sample(4), sample(2, 70, 4, 4), return_final_states=True,
            Input_States=(sample(2, 4, 2), sample(2, 4, 4, 8), sample(2, 4, 8), sample(2, 4, 4)),
        ),
    }  # fmt: skip


CALLS = create_calls()
# The other results are workspaces for the backward kernels.
FORWARD_RESULT_INDICES = {"_mamba_chunk_scan_combined_fwd": (0, 1, 5), "_layer_norm_fwd": (0,)}


@pytest.fixture(scope="module")
def kernel_results(tmp_path_factory):
    return run_kernels(CALLS, tmp_path_factory.mktemp("oracle"))


@pytest.mark.parametrize("case", CALLS)
def test_shim_matches_triton_kernel(kernel_results, case):
    module, function, args, kwargs = deepcopy(CALLS[case])
    actual = SHIMS[f"mamba_ssm.ops.triton.{module}"][function](*args, **kwargs)
    expected, expected_args = kernel_results[case]
    if indices := FORWARD_RESULT_INDICES.get(function):
        actual, expected = ([results[index] for index in indices] for results in (actual, expected))
    # The arguments are compared too, since the step kernel updates its state in place.
    assert_close((actual, args), (expected, expected_args), rtol=1e-4, atol=2e-5)
