"""Each shim against the real package's reference code."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import upstream
from torch import nn
from torch.testing import assert_close

from tumamba.scan.standins import (
    UncoveredKernelError,
    kernels,
    layers,
    mamba2,
    mamba3,
    mamba_standins,
    norms,
    spatial_mamba,
)

assert_near = partial(assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def compute_reference_conv(x, weight, bias=None, activation=None):
    width = weight.shape[1]
    y = (F.pad(x, (width - 1, 0)).unfold(2, width, 1) * weight[:, None]).sum(-1)
    y = y if bias is None else y + bias[:, None]
    return F.silu(y) if activation else y


@pytest.fixture
def interface(monkeypatch):
    """Upstream's interface, with its own reference scan in place of the kernel."""
    module = upstream.get_scan_interface()
    for user in (module, upstream.get_module("modules.mamba_simple")):
        monkeypatch.setattr(user, "selective_scan_fn", module.selective_scan_ref)
    monkeypatch.setattr(module, "causal_conv1d_fn", compute_reference_conv)
    return module


def create_scan_inputs(b=2, d=8, length=11, n=3, g=2):
    u, delta = torch.randn(2, b, d, length)
    return u, delta, -torch.rand(d, n), *torch.randn(2, b, g, n, length), torch.randn(d)


def randomize_parameters(module):
    """With fresh weights the recurrence is too small a part of the output to be tested by it."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


@pytest.mark.parametrize("gated", [False, True])
def test_extension_fwd(interface, gated):
    inputs, bias = create_scan_inputs(), torch.randn(8)
    z = torch.randn_like(inputs[0]) if gated else None
    y, workspace, *rest = kernels.scan_fwd(*inputs, z, bias, True)
    expected, last_state = interface.selective_scan_ref(*inputs, None, bias, True, True)
    assert_near(y, expected)
    assert y.is_contiguous()
    assert_near(workspace[:, :, -1, 1::2], last_state)
    assert_near(rest, [interface.selective_scan_ref(*inputs, z, bias, True)] if gated else [])


def test_vmamba_fwd_shared_delta_and_output_dtype(interface):
    u, delta, A, B, C, D = create_scan_inputs()
    u, delta, bias = u.half(), delta[:, :2], torch.randn(2)
    channel_map = [0, 0, 0, 0, 1, 1, 1, 1]
    expected = interface.selective_scan_ref(
        u.float(), delta[:, channel_map], A, B, C, D, None, bias[channel_map], True
    )
    assert_near(kernels.vmamba_scan_fwd(u, delta, A, B, C, D, bias, True, 1, True)[0], expected)
    assert kernels.vmamba_scan_fn(u, delta, A, B, C, D, bias, True, nrows=4).dtype == torch.float16


@pytest.mark.parametrize("length", [1, 9])
def test_causal_conv_signatures(length):
    x, weight, bias = torch.randn(2, 5, length), torch.randn(5, 4), torch.randn(5)
    expected = compute_reference_conv(x, weight, bias, "silu")
    assert_near(kernels.causal_conv1d_fn(x, weight), compute_reference_conv(x, weight))
    assert_near(kernels.causal_conv1d_fn(x=x, weight=weight, bias=bias, activation="swish"), expected)
    assert_near(kernels.causal_conv1d_fn(x, weight, bias, "silu"), expected)
    assert_near(kernels.causal_conv1d_fn(x, weight, bias, None, "silu"), expected)
    for unused in (0, 1, 3):
        assert_near(kernels.causal_conv1d_fwd(x, weight, bias, *[None] * unused, True), expected)
    out = torch.empty_like(x)
    kernels.causal_conv1d_fwd(x, weight, bias, None, None, out, None, True)
    assert_near(out, expected)


def test_causal_conv_packed_sequences():
    x, weight, bias = torch.randn(1, 5, 9), torch.randn(5, 4), torch.randn(5)
    seq_idx = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 2]])
    expected = torch.cat(
        [compute_reference_conv(part, weight, bias, "silu") for part in x.split([2, 6, 1], 2)], 2
    )
    assert_near(kernels.causal_conv1d_fn(x, weight, bias, seq_idx, activation="silu"), expected)


def test_causal_conv_initial_states():
    x, weight = torch.randn(2, 5, 9), torch.randn(5, 4)
    head, states = kernels.causal_conv1d_fn(x[..., :2], weight, return_final_states=True)
    tail = kernels.causal_conv1d_fn(x[..., 2:], weight, initial_states=states)
    assert_near(torch.cat([head, tail], 2), compute_reference_conv(x, weight))


def create_inner_weights():
    shapes = (2, 12, 7), (6, 1, 4), (6,), (8, 6), (6, 2), (5, 6), (5,)
    return [torch.randn(shape) / 2 for shape in shapes]


@pytest.mark.parametrize(
    "inputs", [(), ("B",), ("B", "C"), ("D", "delta_bias", "B_proj_bias", "C_proj_bias")]
)
def test_mamba_inner_fn(interface, inputs):
    shapes = {"B": (6, 3), "C": (6, 3), "D": 6, "delta_bias": 6, "B_proj_bias": 3, "C_proj_bias": 3}
    args, options = (
        [*create_inner_weights(), -torch.rand(6, 3)],
        {name: torch.randn(shapes[name]) for name in inputs},
    )
    assert_near(kernels.mamba_inner_fn(*args, **options), interface.mamba_inner_ref(*args, **options))


def test_bimamba_inner_fn(interface, monkeypatch):
    weights, (A, A_b), D = create_inner_weights(), -torch.rand(2, 6, 3), torch.randn(6)

    def scan_both_directions(u, delta, A, B, C, D, z, **options):
        u_b, delta_b, B_b, C_b, z_b = (x.flip(-1) for x in (u, delta, B, C, z))
        backwards = interface.selective_scan_ref(u_b, delta_b, A_b, B_b, C_b, D, z_b, **options)
        return interface.selective_scan_ref(u, delta, A, B, C, D, z, **options) + backwards.flip(-1)

    monkeypatch.setattr(interface, "selective_scan_fn", scan_both_directions)
    assert_near(kernels.bimamba_inner_fn(*weights, A, A_b, D=D), interface.mamba_inner_ref(*weights, A, D=D))


@pytest.mark.parametrize("options", [{}, {"d_state": 3, "d_conv": 2, "bias": True, "conv_bias": False}])
def test_mamba_matches_upstream(interface, options):
    reference = randomize_parameters(upstream.get_module("modules.mamba_simple").Mamba(20, **options))
    actual = layers.Mamba(20, **options)
    actual.load_state_dict(reference.state_dict())
    x = torch.randn(2, 13, 20) / 4
    assert_near(actual(x), reference(x))
    assert_near(*(torch.autograd.grad(model(x).mean(), model.A_log) for model in (actual, reference)))


def test_mamba_initialization(interface):
    reference, actual = upstream.get_module("modules.mamba_simple").Mamba(256), layers.Mamba(256)
    for name, parameter in reference.named_parameters():
        quartiles = [p.quantile(torch.tensor([0.25, 0.75])) for p in (parameter, actual.get_parameter(name))]
        assert_close(*quartiles, rtol=0.25, atol=0)


def test_bidirectional_mamba(interface):
    actual = randomize_parameters(
        layers.Mamba(8, bimamba_type="v2", if_divide_out=True, init_layer_scale=None)
    )
    forwards, backwards = (upstream.get_module("modules.mamba_simple").Mamba(8) for _ in range(2))
    weights = {key: value for key, value in actual.state_dict().items() if "_b" not in key}
    forwards.load_state_dict(weights)
    weights.update(
        {key.replace("_b", ""): value for key, value in actual.state_dict().items() if "_b" in key}
    )
    backwards.load_state_dict(weights)
    x = torch.randn(2, 9, 8)
    assert_near(actual(x), (forwards(x) + backwards(x.flip(1)).flip(1)) / 2)
    with pytest.raises(UncoveredKernelError, match=r"nslices.*fork"):
        layers.Mamba(8, bimamba_type="v3", nslices=5)


@pytest.mark.parametrize("mlp", [nn.Identity, lambda width: nn.Linear(width, width)])
def test_block(mlp):
    reference = randomize_parameters(upstream.get_module("modules.block").Block(8, layers.Mamba, mlp))
    actual = layers.Block(8, layers.Mamba, mlp, fused_add_norm=True)
    actual.load_state_dict(reference.state_dict())
    x, residual = torch.randn(2, 2, 5, 8)
    assert_near((actual(x), actual(x, residual)), (reference(x), reference(x, residual)))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("inputs", [(), ("residual",), ("residual", "rowscale"), ("x1", "weight1", "bias1")])
def test_fused_norms(kind, inputs):
    reference = getattr(upstream.get_module("ops.triton.layer_norm"), f"{kind}_norm_ref")
    shapes = {"residual": (2, 5, 8), "x1": (2, 5, 8), "rowscale": (2, 5), "weight1": 8, "bias1": 8}
    options = {name: torch.randn(shapes[name]) for name in inputs}
    for prenorm, bias in itertools.product((False, True), (None, torch.randn(8))):
        args = torch.randn(2, 5, 8) / 500, torch.randn(8), bias  # Small enough for eps to matter.
        actual = getattr(norms, f"{kind}_norm_fn")(*args, prenorm=prenorm, **options)
        assert_near(actual, reference(*args, prenorm=prenorm, **options))


def test_rms_norm_layer():
    layer, x = randomize_parameters(norms.RMSNorm(8)), torch.randn(2, 5, 8) / 500
    assert list(layer.state_dict()) == ["weight"]
    assert_near(
        layer(x), upstream.get_module("ops.triton.layer_norm").rms_norm_ref(x, layer.weight, None, eps=1e-5)
    )


@pytest.mark.parametrize(("group_size", "before"), [(None, True), (4, False)])
def test_gated_rms_norm(group_size, before):
    layer, (x, z) = (
        randomize_parameters(norms.GatedRMSNorm(8, 1e-2, group_size, before)),
        torch.randn(2, 2, 5, 8),
    )
    reference = upstream.get_module("ops.triton.layernorm_gated").rms_norm_ref
    assert_near(layer(x, z), reference(x, layer.weight, None, z, 1e-2, group_size, before))


def run_steps(layer, x):
    states, outputs = layer.allocate_inference_cache(len(x), x.shape[1]), []
    for token in x.split(1, 1):
        y, *states = layer.step(token, *states)
        outputs.append(y)
    return torch.cat(outputs, 1), *states


MAMBA2_OPTIONS = [
    {},
    {"ngroups": 2, "D_has_hdim": True, "norm_before_gate": True, "bias": True},
    {"d_ssm": 8, "rmsnorm": False, "conv_bias": False},
]


@pytest.mark.parametrize(
    ("name", "options"), [("Mamba", {}), *(("Mamba2", {"headdim": 4, **x}) for x in MAMBA2_OPTIONS)]
)
@torch.no_grad()
def test_layer_and_step_match_upstream_source(name, options):
    source = upstream.get_module("modules.mamba_simple" if name == "Mamba" else "modules.mamba2")
    reference = randomize_parameters(getattr(source, name)(8, d_state=3, **options))
    shim = (layers.Mamba if name == "Mamba" else mamba2.Mamba2)(8, d_state=3, **options)
    shim.load_state_dict(reference.state_dict())
    x = torch.randn(2, 19, 8)
    assert_near(run_steps(shim, x)[0], shim(x))
    with mamba_standins(reference):
        assert_near(shim(x), reference(x))
        if not options.get("D_has_hdim"):  # Upstream's step cannot take this option.
            assert_near(run_steps(shim, x), run_steps(reference, x))


@pytest.mark.parametrize("state_size", [1, 3])
def test_state_scan_returns_every_state(interface, state_size):
    (u, delta, A, B, _, D), bias = create_scan_inputs(n=state_size), torch.randn(8)
    states, workspace = spatial_mamba.state_scan_fwd(u, delta, A, B, D, bias, True, 1, True)
    for length in (1, 6, 11):
        u_head, delta_head, B_head = (x[..., :length] for x in (u, delta, B))
        _, expected = interface.selective_scan_ref(
            u_head, delta_head, A, B_head, B_head, None, None, bias, True, True
        )
        assert_near(states[..., length - 1], expected)
    assert_near(workspace[:, :, -1, 1::2], expected)


@pytest.mark.parametrize(("size", "padding_mode"), [(3, "zeros"), (11, "replicate")])
def test_spatial_mamba_convolution_padding(size, padding_mode):
    layer, x = (
        nn.Conv2d(2, 2, size, 1, size // 2, groups=2, padding_mode=padding_mode),
        torch.randn(1, 2, 5, 6),
    )
    actual = spatial_mamba.DepthwiseFunction.apply(x, layer.weight, layer.bias, size // 2, size // 2, True)
    assert_near(actual, layer(x))


def test_mamba2_simple_matches_upstream_source():
    options = {"d_state": 3, "headdim": 4, "ngroups": 2, "learnable_init_states": True}
    reference = randomize_parameters(upstream.get_module("modules.mamba2_simple").Mamba2Simple(8, **options))
    shim, x = mamba2.Mamba2Simple(8, **options), torch.randn(2, 5, 8)
    shim.load_state_dict(reference.state_dict())
    with mamba_standins(reference):
        assert_near(shim(x), reference(x))


@pytest.mark.parametrize(
    "options", [{}, {"ngroups": 2, "rope_fraction": 1.0, "is_outproj_norm": True, "A_floor": 0.5}]
)
def test_mamba3_matches_upstream_source(options):
    options = {"d_state": 8, "headdim": 4, **options}
    reference = randomize_parameters(upstream.get_module("modules.mamba3").Mamba3(8, **options))
    shim, x = mamba3.Mamba3(8, **options), torch.randn(2, 5, 8)
    shim.load_state_dict(reference.state_dict())
    with mamba_standins(reference):
        assert_near(shim(x), reference(x))
