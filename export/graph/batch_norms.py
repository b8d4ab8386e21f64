"""Fold batch norms into the convolutions before them, which removes most of a CNN's ops."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from .constants import delete_unused_attributes

aten = torch.ops.aten


def fold_batch_norms(module: fx.GraphModule) -> None:
    """Replace each convolution and the batch norm that is its only user by one convolution, in place."""
    graph = module.graph
    for norm in graph.find_nodes(
        op="call_function", target=aten._native_batch_norm_legit_no_training.default
    ):
        conv, scale, shift, mean, variance, _, eps = norm.args
        if conv.target not in (aten.conv1d.default, aten.conv2d.default) or len(conv.users) > 1:
            continue
        x, weight, bias, *options = conv.args if conv.args[2:] else (*conv.args, None)
        sources = (weight, bias, mean, variance, scale, shift)
        if any(source is not None and source.op != "get_attr" for source in sources):
            continue
        values: list[Any] = [source and operator.attrgetter(source.target)(module) for source in sources]
        values.insert(4, eps)
        folded = []
        for part, value in zip(("weight", "bias"), fuse_conv_bn_weights(*values), strict=True):
            module.register_buffer(f"{norm.name}_{part}", value.detach())
            with graph.inserting_before(conv):
                folded.append(graph.get_attr(f"{norm.name}_{part}"))
            folded[-1].meta["val"] = norm.meta["val"][0].new_empty(value.shape)
            if "parameter_name" in weight.meta:
                folded[-1].meta["parameter_name"] = weight.meta["parameter_name"]
        conv.args = (x, *folded, *options)
        for result in norm.users:
            result.replace_all_uses_with(conv)
    graph.eliminate_dead_code()
    delete_unused_attributes(module)
    module.recompile()
