import numpy as np
import pytest
import torch
from drawn_sets import create_mask, create_photo, save_file
from PIL import Image
from tiny_presets import get_tiny_preset
from torch import nn

from tumamba.models import TongueNet, build
from tumamba.models.checkpoint import save_checkpoint
from tumamba.models.presets import PRESETS
from tumamba.runtimes.errors import TumambaError
from tumamba.train.gradcam import compute_grad_cam, compute_photo_heatmap


class Pyramid(nn.Module):
    def forward(self, image):
        return [image.relu(), nn.functional.avg_pool2d(image.relu(), 2)]


class Redness(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Pyramid()

    def forward(self, image):
        deep = self.encoder(image)[-1]
        return [deep[:, :1] - deep[:, 1:2] - 0.5]


def test_heatmap_matches_tongue_region():
    net = TongueNet(get_tiny_preset("unet"), Redness()).eval()
    heatmap = compute_photo_heatmap(net, create_photo("10"))
    assert ((heatmap > 0.5) == create_mask("10")).mean() > 0.97
    assert not compute_photo_heatmap(net, create_photo("10") * 0).any()
    with pytest.raises(TumambaError, match="from 1 to 2"):
        compute_photo_heatmap(net, create_photo("10"), stage=3)


@pytest.mark.parametrize("arch", PRESETS)
def test_heatmap_for_every_architecture(arch):
    torch.manual_seed(0)
    net, image = build(get_tiny_preset(arch)).eval(), torch.rand(1, 3, 64, 64) * 255
    heatmaps = []
    # Random weights may give no positive logit, or no feature that raises the logits. One sign has both.
    for sign in (1, -1):
        with net.register_forward_hook(lambda _module, _inputs, logits, sign=sign: sign * logits + 10):
            heatmaps.append([compute_grad_cam(net, image, stage) for stage in (1, 2, None)])
    for pair in zip(*heatmaps, strict=True):
        assert all(np.isfinite(heatmap).all() and heatmap.min() >= 0 for heatmap in pair)
        assert max(heatmap.max() for heatmap in pair) == 1


def test_explain_skips_damaged_photo_and_deduplicates_names(tmp_path, tumamba):
    save_checkpoint(build(get_tiny_preset("unet")), tmp_path / "net.safetensors")
    for name, content in {
        "a/0.jpg": "damaged",
        "a/1.jpg": create_photo("1"),
        "b/1.jpg": create_photo("2"),
    }.items():
        save_file(tmp_path / name, content)
    result = tumamba("explain", "a", "b", "--model", "net.safetensors", "--out", "out")
    assert result.returncode == 1
    assert "0.jpg" in result.stderr
    sizes = {file.name: Image.open(file).size for file in (tmp_path / "out").iterdir()}
    assert sizes == {"1.gradcam.jpg": (240, 90), "1_2.gradcam.jpg": (240, 90)}
