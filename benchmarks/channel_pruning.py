"""Prune a trained TUMamba with a MobileNetV4-Conv-Small encoder and a `light` decoder, with no gradients.

Channels are removed greedily by the error that remains after the others compensate for them, as in Optimal
Brain Surgeon. Each dense convolution is then refitted by least squares to the unpruned network's output.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tumamba.models import TongueNet, build
from tumamba.models.tumamba import TUMambaConfig

ENCODER = "body.encoder.net"
MAX_ROWS = 40_000
"""Positions sampled for each regression."""
MAX_UNFOLDED_IMAGES = 48


class ChannelGroup(NamedTuple):
    """Channels that are removed together."""

    width: int
    producers: list[str]
    """Convolutions that output them."""
    consumers: list[str]
    """Convolutions that read them. The first one decides which are kept."""


def list_channel_groups(config: TUMambaConfig) -> Iterator[ChannelGroup]:
    blocks = [f"{ENCODER}.blocks.{stage}.{index}" for stage in (2, 3) for index in range(6)]
    chain = [f"{ENCODER}.conv_stem", *(f"{ENCODER}.blocks.{s}.{i}.conv" for s in (0, 1) for i in (0, 1))]
    for index, consumer in enumerate([*chain[1:], f"{blocks[0]}.pw_exp.conv"]):
        depthwise = [f"{blocks[0]}.dw_start.conv"] if index == 4 else []
        lateral = [f"body.ups.{index // 2 - 1}.lateral.0"] if index in (2, 4) else []
        yield ChannelGroup(config.encoder_widths[index], [chain[index], *depthwise], [consumer, *lateral])
    for block, width in zip(blocks, config.encoder_widths[len(chain) :], strict=True):
        yield ChannelGroup(width, [f"{block}.pw_exp.conv", f"{block}.dw_mid.conv"], [f"{block}.pw_proj.conv"])
    for level, width in enumerate(config.widths[:-1]):
        up = f"body.ups.{level}"
        yield ChannelGroup(width, [f"{up}.reduce.0", f"{up}.lateral.0"], [f"{up}.conv.0"])
        if level:
            yield ChannelGroup(
                width, [f"{up}.conv.0"], [f"body.ups.{level - 1}.reduce.0", f"body.heads.{level}"]
            )


def find_batch_norms(net: nn.Module) -> dict[str, str]:
    """Map the name of each convolution to that of the batch norm registered right after it."""
    leaves = [(name, x) for name, x in net.named_modules() if isinstance(x, nn.Conv2d | nn.BatchNorm2d)]
    return {conv: norm for (conv, _), (norm, x) in pairwise(leaves) if isinstance(x, nn.BatchNorm2d)}


def compute_gain(norm: Any) -> Tensor:
    return norm.weight / (norm.running_var + norm.eps).sqrt()


def sample_rows(conv: nn.Conv2d, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Arrange a convolution's inputs and outputs as two matrices with one row per position."""
    if conv.kernel_size != (1, 1):
        inputs = F.unfold(inputs[:MAX_UNFOLDED_IMAGES], 3, padding=1, stride=conv.stride)
    x, y = (tensor[: len(inputs)].flatten(2).mT.flatten(0, 1) for tensor in (inputs, outputs))
    stride = len(x) // MAX_ROWS | 1
    return x[::stride], y[::stride]


def select_channels(weight: Tensor, covariance: Tensor, width: int) -> Tensor:
    """Choose `width` input channels of a convolution, given the `covariance` of its unfolded input."""
    tap_count, kept = weight[0, 0].numel(), list(range(weight.shape[1]))
    weight = weight.flatten(1).double()
    inverse = torch.linalg.inv(covariance + 1e-4 * covariance.diag().mean() * torch.eye(len(covariance)))
    while len(kept) > width:
        columns = torch.tensor(kept)[:, None] * tap_count + torch.arange(tap_count)
        residuals = torch.linalg.inv(inverse[columns[:, :, None], columns[:, None, :]])
        taps = weight[:, columns].transpose(0, 1)
        index = int((taps @ residuals * taps).sum((1, 2)).argmin())
        update = residuals[index] @ inverse[columns[index]]
        weight, inverse = (x - x[:, columns[index]] @ update for x in (weight, inverse))
        del kept[index]
    return torch.tensor(kept)


def run_with_hooks(net: nn.Module, images: Tensor, hook: Any, shortcuts: dict[str, Tensor]) -> None:
    """Call `hook(name, conv, inputs, output)` after each dense convolution but the stem's and Mamba's.

    `shortcuts` receives the input of each residual block, under the name of the block's last convolution.
    """

    def record_shortcut(name: str, _block: nn.Module, inputs: tuple[Tensor]) -> None:
        shortcuts[f"{name}.pw_proj.conv"] = inputs[0]

    with ExitStack() as stack:
        for name, module in net.named_modules():
            is_dense = isinstance(module, nn.Conv2d) and module.groups == 1
            if is_dense and "attention" not in name and "stem" not in name:
                stack.enter_context(module.register_forward_hook(partial(hook, name)))
            if getattr(module, "has_skip", False):
                stack.enter_context(module.register_forward_pre_hook(partial(record_shortcut, name)))
        net(images)


@torch.no_grad()
def prune_network(parent: TongueNet, config: TUMambaConfig, images: Tensor) -> TongueNet:
    """Return a network of `config` that approximates `parent` on `images`. No block may be removed."""
    norms, state, targets, covariances = find_batch_norms(parent), parent.state_dict(), {}, {}

    def record_activations(name: str, conv: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = sample_rows(conv, inputs[0], output)[0]
        targets[name], covariances[name] = output.clone(), torch.cov(rows.T).double()

    parent_shortcuts, shortcuts = {}, {}
    run_with_hooks(parent, images, record_activations, parent_shortcuts)
    for width, producers, consumers in list_channel_groups(config):
        consumer: Any = parent.get_submodule(consumers[0])
        gain = compute_gain(parent.get_submodule(norms[consumers[0]]))
        kept = select_channels(consumer.weight * gain.view(-1, 1, 1, 1), covariances[consumers[0]], width)
        modules = {*producers, *map(norms.get, producers)}
        state |= {key: x[kept] for key, x in state.items() if key.rpartition(".")[0] in modules and x.dim()}
        state |= {f"{name}.weight": state[f"{name}.weight"][:, kept] for name in consumers}
        targets |= {name: targets[name][:, kept] for name in producers if name in targets}
    net = build(config).eval()
    net.load_state_dict({key: state[key] for key in net.state_dict()})  # `config` may omit the Mamba blocks

    def refit_convolution(name: str, conv: nn.Conv2d, inputs: tuple[Tensor], _output: Tensor) -> Tensor:
        if name in shortcuts:  # the branch also corrects the error that its shortcut has accumulated
            gain = compute_gain(net.get_submodule(norms[name])).view(-1, 1, 1)
            targets[name] += ((parent_shortcuts[name] - shortcuts[name]) / gain).where(gain.abs() > 1e-3, 0)
        x, y = sample_rows(conv, inputs[0], targets[name])
        centered = x - x.mean(0)
        gram = (centered.T @ centered).double()
        ridge = 1e-3 * gram.diag().mean()  # towards the current weights
        right_side = (centered.T @ (y - y.mean(0))).double() + ridge * conv.weight.flatten(1).T
        weight = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), right_side).float()
        conv.weight.copy_(weight.T.reshape(conv.weight.shape))
        offset = y.mean(0) - x.mean(0) @ weight
        if conv.bias is None:
            net.get_buffer(f"{norms[name]}.running_mean").sub_(offset)
        else:
            conv.bias.copy_(offset)
        return conv.forward(inputs[0])

    run_with_hooks(net, images, refit_convolution, shortcuts)
    net.training_digests = parent.training_digests
    return net
