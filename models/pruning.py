"""Structured channel pruning of timm's MobileNetV4-Conv-Small, which keeps its pretrained filters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtimes.errors import TumambaError

PRUNABLE_ENCODER = "mobilenetv4_conv_small"


def prune_mobilenet(net: Any, widths: Sequence[int]) -> None:
    """Reduce each layer, in place, to its most important channels.

    Args:
        net: timm's feature extractor for `PRUNABLE_ENCODER`.
        widths: The output channels of the five plain convolutions, then the hidden channels of the twelve
            inverted bottlenecks. 0 removes a bottleneck that has a residual connection.
    """
    plain = [(net.conv_stem, net.bn1), *((x.conv, x.bn1) for stage in net.blocks[:2] for x in stage)]
    bottlenecks = [(stage, index) for stage in net.blocks[2:4] for index in range(len(stage))]
    blocks = [stage[index] for stage, index in bottlenecks]
    limits = [range(1, conv.out_channels + 1) for conv, _ in plain]
    limits += [range(0 if x.has_skip else 1, x.pw_exp.conv.out_channels + 1) for x in blocks]
    if len(widths) != len(limits) or any(x not in limit for x, limit in zip(widths, limits, strict=True)):
        expected = ", ".join(f"{limit[0]}-{limit[-1]}" for limit in limits)
        raise TumambaError(f"encoder_widths={list(widths)} is invalid: expected integers within {expected}.")

    groups = [[layer] for layer in plain]
    groups[-1].append((blocks[0].dw_start.conv, blocks[0].dw_start.bn))
    consumers = [*(conv for conv, _ in plain[1:]), blocks[0].pw_exp.conv]
    for block in blocks:
        groups.append([(x.conv, x.bn) for x in (block.pw_exp, block.dw_mid) if hasattr(x, "conv")])
        consumers.append(block.pw_proj.conv)
    for group, consumer, width in zip(groups, consumers, widths, strict=True):
        if width:
            _prune_channels(group, consumer, width)
    for (stage, index), width in zip(bottlenecks, widths[len(plain) :], strict=True):
        if not width:
            stage[index] = nn.Identity()


@torch.no_grad()
def _prune_channels(group: Sequence[tuple[Any, Any]], consumer: nn.Conv2d, width: int) -> None:
    """Keep `width` channels of `group`: a convolution and any depthwise ones, each with its batch norm."""
    # Importance is the variance that a channel contributes to the consumer's normalized outputs.
    norm = group[-1][1]
    deviation = norm.weight.abs() * (norm.running_var / (norm.running_var + norm.eps)).sqrt()
    active_fraction = torch.special.ndtr(norm.bias / deviation.clamp(min=1e-6))
    contribution = consumer.weight.square().sum((2, 3)) * deviation.square() * active_fraction
    importance = (contribution / contribution.sum(1, keepdim=True).clamp(min=1e-12)).sum(0)
    kept = importance.topk(width).indices.sort().values
    for conv, norm in group:
        _select_channels(conv, ["weight"], 0, kept)
        _select_channels(norm, ["weight", "bias", "running_mean", "running_var"], 0, kept)
        conv.out_channels = norm.num_features = width
        if conv.groups > 1:
            conv.in_channels = conv.groups = width
    _select_channels(consumer, ["weight"], 1, kept)
    consumer.in_channels = width


def _select_channels(module: nn.Module, names: Sequence[str], axis: int, indices: Tensor) -> None:
    for name in names:
        tensor = getattr(module, name)
        selected = tensor.index_select(axis, indices)
        setattr(module, name, nn.Parameter(selected) if isinstance(tensor, nn.Parameter) else selected)
