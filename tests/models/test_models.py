import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny_presets import get_tiny_preset

from tumamba.models import attention, build
from tumamba.models.checkpoint import load_checkpoint, parse_config, save_checkpoint, write_tensors
from tumamba.models.encoders import create_timm_features
from tumamba.models.presets import PRESETS
from tumamba.models.pruning import prune_mobilenet
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes.errors import TumambaError


def generate_images(count=2):
    return torch.rand(count, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 255


@pytest.mark.parametrize("arch", PRESETS)
def test_architecture_contract(arch, tmp_path):
    net = build(get_tiny_preset(arch))
    side = net.config.output_size
    maps = net(generate_images())
    assert {tuple(x.shape) for x in maps} == {(2, 1, side, side)}
    sum(x.square().mean() for x in maps).backward()
    assert [name for name, weight in net.named_parameters() if weight.grad is None] == []

    save_checkpoint(net, tmp_path / "net.safetensors")
    runner = TorchRunner(tmp_path / "net.safetensors")
    (logits,) = runner(generate_images(1).numpy())
    assert runner.net.config == net.config
    assert logits.shape == runner.info.outputs[0].shape
    np.testing.assert_array_equal(logits, net.eval()(generate_images(1)).detach())
    with pytest.raises(TumambaError, match="64, 64"):
        net(torch.zeros(1, 3, 96, 96))


@pytest.mark.parametrize(("arch", "millions"), [("unet", 7.36), ("tumamba", 37.87)])
def test_parameter_count_matches_paper(arch, millions):
    with torch.device("meta"):
        net = build(PRESETS[arch])
    assert sum(weight.numel() for weight in net.parameters()) / 1e6 == pytest.approx(millions, rel=0.02)


@pytest.mark.parametrize("mamba", [False, True])
@pytest.mark.parametrize("fusion", [False, True])
def test_ablation_switches(mamba, fusion):
    net = build(replace(get_tiny_preset("tumamba"), mamba=mamba, fusion=fusion))
    assert len(net(generate_images())) == (4 if fusion else 1)
    assert any("A_log" in name for name in net.state_dict()) == mamba


def test_block_order_changes_output():
    outputs = []
    for order in ("spatial-channel", "channel-spatial", "parallel"):
        torch.manual_seed(0)
        outputs.append(build(replace(get_tiny_preset("tumamba"), order=order)).eval()(generate_images()))
    assert not any(torch.equal(outputs[index - 1], outputs[index]) for index in range(3))


def test_spatial_mamba_scan_directions(monkeypatch):
    block = attention.SpatialMamba(width=1, inner=1, state=1, side=3)
    block.conv = torch.nn.Identity()
    monkeypatch.setattr(attention.F, "silu", lambda x: x)
    monkeypatch.setattr(
        block.ssm, "forward", lambda u: u.cumsum(2) * torch.tensor([[1], [10], [100], [1000]])
    )
    top_right = torch.eye(9)[2].view(1, 1, 9)
    # A digit for each scan that has passed the top right patch: columns back, rows back, columns, rows.
    assert block.mix_tokens(top_right).view(3, 3).tolist() == [
        [1100, 1100, 1111],
        [1001, 1001, 11],
        [1001, 1001, 11],
    ]


@pytest.mark.parametrize(
    "change", [{"size": 100}, {"order": "both"}, {"patches": (5, 4)}, {"patches": (8,)}, {"state": 0}]
)
def test_invalid_config_is_rejected(change):
    with pytest.raises(TumambaError):
        replace(get_tiny_preset("tumamba"), **change)


@pytest.mark.parametrize("encoder", ["resnet10t", "mobilenetv3_small_050"])
def test_other_timm_encoders(encoder):
    assert build(replace(get_tiny_preset("tumamba-mobile"), encoder_widths=(), encoder=encoder)).eval()(
        generate_images()
    ).shape == (
        2,
        1,
        16,
        16,
    )


def test_encoder_name_rejects_directory(tmp_path):
    with pytest.raises(TumambaError, match="Unknown timm model"):
        build(
            replace(
                get_tiny_preset("tumamba-mobile"), encoder_widths=(), encoder=f"local-dir:{tmp_path}/resnet18"
            )
        )


def test_invalid_checkpoint_error_message(tmp_path):
    valid, invalid = tmp_path / "valid.safetensors", tmp_path / "invalid.safetensors"
    save_checkpoint(build(get_tiny_preset("unet")), valid)
    weights = {"weight": torch.zeros(1)}
    for corrupt_file, message in (
        (lambda: None, "is not a file"),
        (lambda: invalid.write_bytes(valid.read_bytes()[:-9]), "damaged"),
        (lambda: save_file(weights, invalid), "not a tumamba checkpoint"),
        (lambda: write_tensors(invalid, weights, {"config": {"arch": "unet"}}), "not a tumamba checkpoint"),
        (lambda: save_file(weights, invalid, {"tumamba": json.dumps({"format_version": 2})}), "Upgrade"),
    ):
        corrupt_file()
        with pytest.raises(TumambaError, match=message) as caught:
            load_checkpoint(invalid)
        assert "\n" not in str(caught.value)


def test_pruning_removes_unused_channels_first():
    encoder = create_timm_features("mobilenetv4_conv_small", False).eval()
    hidden = encoder.blocks[2][1].dw_mid.bn
    with torch.no_grad():
        encoder.bn1.weight[::2] = 0
        hidden.weight[:100] = 0
        encoder.blocks[3][5].pw_proj.bn.weight.zero_()
        expected = encoder(generate_images())[-1]
        prune_mobilenet(
            encoder, (16, 32, 32, 96, 64, 192, 92, 192, 192, 192, 384, 576, 512, 512, 384, 512, 0)
        )
        assert (encoder(generate_images())[-1] - expected).norm() < 1e-4 * expected.norm()
    assert (encoder.conv_stem.weight.shape[0], hidden.weight.shape[0]) == (16, 92)


@pytest.mark.parametrize("widths", [(16, 32), (33, *[8] * 16), (*[8] * 5, 0, *[8] * 11)])
def test_invalid_encoder_widths_are_rejected(widths):
    with pytest.raises(TumambaError, match="encoder_widths"):
        build(replace(PRESETS["tumamba-mobile"], encoder_widths=widths))


def test_stored_config_ignores_later_preset_changes():
    stored = {"arch": "tumamba-mobile", "size": 224, "encoder": "mobilenetv4_conv_small", "decoder": "light"}
    config = parse_config(stored | {"widths": [16, 32, 64, 128], "patches": [0, 0, 1]})
    assert config.encoder_widths == ()
    assert build(config).body.encoder.channels == [32, 64, 96, 128]


def test_separable_decoder_and_deepest_mamba_block_train():
    net = build(replace(get_tiny_preset("tumamba-mobile"), decoder="separable", patches=(0, 0, 0, 1)))
    net(generate_images())[0].square().mean().backward()
    assert net.body.ups[0].conv[0][0].weight.grad.shape == (16, 1, 3, 3)
    assert net.body.attention[3].spatial.ssm.A_log.grad.any()
