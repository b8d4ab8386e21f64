"""Tests on the nodes around a scan, from which the matchers are built."""

from typing import Any

import torch
from torch import fx

from .addressing import RESHAPE_OPS, get_op, get_shape, is_movement


def is_call(node: Any, op: Any, argument_count: int) -> bool:
    return (
        isinstance(node, fx.Node)
        and node.target is op
        and len(node.args) == argument_count
        and not node.kwargs
    )


def find_only_operand(node: fx.Node, op: Any) -> tuple[fx.Node, Any] | None:
    """Return the only user of `node` and its other argument, if that user is the commutative `op`."""
    users = list(node.users)
    if len(users) == 1 and is_call(user := users[0], op, 2) and user.args[0] is not user.args[1]:
        return user, user.args[user.args[0] is node]
    return None


def skip_reshapes(node: fx.Node) -> fx.Node:
    """Return the last of the reshapes that are the only use of `node`, or `node` itself."""
    while len(node.users) == 1 and is_movement(user := next(iter(node.users))):
        is_copy = user.target is torch.ops.aten.cat.default and get_shape(user) == get_shape(node)
        if get_op(user) not in RESHAPE_OPS and not is_copy:
            break
        node = user
    return node
