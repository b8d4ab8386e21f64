from dataclasses import replace

import pytest
import torch
from tiny_presets import get_tiny_preset

from tumamba.models import build
from tumamba.models.cost import count_cost
from tumamba.models.mix_transformer import EfficientAttention
from tumamba.models.presets import get_preset


def test_cost_matches_paper():
    base, papu = (
        count_cost(build(replace(get_preset(arch), size=224))) for arch in ("segformer", "papu-tonseg")
    )
    assert base.parameters == pytest.approx(3.71e6, rel=0.01)
    assert papu.parameters - base.parameters == pytest.approx(3.34e6, rel=0.01)
    assert papu.multiply_adds - base.multiply_adds == pytest.approx(0.7e9, abs=0.05e9)


@pytest.mark.parametrize("switch", ["parallel", "eca", "progressive"])
def test_switch_adds_trainable_weights(switch):
    plain = build(get_tiny_preset("segformer")).state_dict()
    net = build(replace(get_tiny_preset("segformer"), **{switch: True}))
    net(torch.rand(2, 3, 64, 64) * 255)[0].square().sum().backward()
    added = [weight for name, weight in net.named_parameters() if name not in plain]
    assert added
    assert all(weight.grad.any() for weight in added)


def test_attention_matches_pytorch():
    attention, reference = EfficientAttention(16, 2, 1), torch.nn.MultiheadAttention(16, 2, batch_first=True)
    inputs = (attention.query, attention.key, attention.value)
    reference.in_proj_weight.data = torch.cat([layer.weight for layer in inputs])
    reference.in_proj_bias.data = torch.cat([layer.bias for layer in inputs])
    reference.out_proj.load_state_dict(attention.out.state_dict())
    tokens = torch.randn(2, 9, 16)
    torch.testing.assert_close(attention(tokens), reference(tokens, tokens, tokens)[0])


def test_papu_tonseg_max_rank_and_fp16_error():
    net, image = build(get_tiny_preset("papu-tonseg")).eval(), torch.rand(1, 3, 64, 64) * 255
    values = [node.meta.get("val") for node in torch.export.export(net, (image,)).graph.nodes]
    assert max(value.dim() for value in values if isinstance(value, torch.Tensor)) == 4
    expected = net(image)
    assert (net.half()(image.half()) - expected).norm() < 2e-2 * expected.norm()
