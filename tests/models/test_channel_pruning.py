from dataclasses import replace
from pathlib import Path

import torch

from tumamba.models import build
from tumamba.models.presets import PRESETS


def test_pruning_removes_duplicate_channels_without_error(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from channel_pruning import prune_network

    torch.manual_seed(0)
    config = replace(PRESETS["tumamba-mobile"], size=64, encoder_widths=(8,) * 17, widths=(8, 8, 8, 128))
    parent, images = build(config), torch.rand(64, 3, 64, 64) * 255
    torch.optim.swa_utils.update_bn([images], parent)
    for name, tensor in parent.state_dict().items():
        if name.startswith(("body.encoder.net.conv_stem", "body.encoder.net.bn1")) and tensor.dim():
            tensor[1::2] = tensor[::2]

    pruned = prune_network(parent.eval(), replace(config, encoder_widths=(4, *[8] * 16)), images)
    actual, expected = pruned(images), parent(images)
    assert pruned.body.encoder.net.conv_stem.out_channels == 4
    assert (actual - expected).norm() < 0.05 * (expected - expected.mean()).norm()
