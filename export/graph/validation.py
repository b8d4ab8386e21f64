"""Reject captured graphs that no artifact can reproduce."""

import torch
from torch import fx

from ...runtimes.errors import TumambaError, format_parameter
from ...scan.torch_private import OpOverload, bind_arguments
from .nodes import get_source_location

DROPOUT_PROBABILITY_ARGUMENTS = ("dropout_p", "dropout", "p")


def check_deterministic(graph: fx.GraphModule) -> None:
    """Raise a TumambaError that names the first op of `graph` that draws random numbers, and its line."""
    for node in graph.graph.nodes:
        if not isinstance(op := node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
            continue
        arguments = bind_arguments(op, node.args, node.kwargs)
        is_dropout = "dropout" in str(op) or not arguments.keys().isdisjoint(("dropout_p", "dropout"))
        if arguments.get("train", arguments.get("training")) is False:
            continue
        if is_dropout and any(arguments.get(name) == 0 for name in DROPOUT_PROBABILITY_ARGUMENTS):
            continue
        location, option = get_source_location(node), format_parameter("deterministic", True)
        if is_dropout:
            raise TumambaError(
                f"Dropout is active in eval mode in {location}, so no file can match the model. "
                f"Make it depend on self.training, or pass {option}."
            )
        raise TumambaError(
            f"{location} draws random numbers in eval mode ({op}), so no file can match the model. "
            f"Pass {option} to export it without dropout and without Gumbel, normal or uniform noise."
        )
