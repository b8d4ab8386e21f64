"""Fuse the RMS norms that Mamba layers spell out in five or six ops."""

import math
from typing import Any

import torch
from torch import fx

from .addressing import get_constant, get_shape, is_static_float
from .fused_ops import FusedRmsNorm
from .patterns import find_only_operand, is_call, skip_reshapes
from .rewriter import Rewriter

aten = torch.ops.aten


def match_rms_norm(rsqrt: fx.Node) -> tuple[fx.Node, dict[str, Any]] | None:
    """Return the last node of the RMS norm that `rsqrt` belongs to, and the fused op's operands."""
    variance: Any = rsqrt.args[0]
    if not is_call(variance, aten.add.Tensor, 2) or not (step := find_only_operand(rsqrt, aten.mul.Tensor)):
        return None
    (mean, epsilon), (result, x) = variance.args, step
    if not is_call(mean, aten.mean.dim, 3) or not isinstance(epsilon, float) or not isinstance(x, fx.Node):
        return None
    square, axes, keeps_axis = mean.args
    is_square = (square.target, square.args) in ((aten.mul.Tensor, (x, x)), (aten.pow.Tensor_Scalar, (x, 2)))
    if not is_square or not keeps_axis or not is_static_float(x.meta["val"]) or not (shape := get_shape(x)):
        return None
    if list(axes or ()) not in ([-1], [len(shape) - 1]):
        return None
    weight = torch.ones(shape[-1])
    if step := find_only_operand(reshaped := skip_reshapes(result), aten.mul.Tensor):
        constant = get_constant(step[1])
        if constant is not None and constant.shape == get_shape(reshaped)[-1:] == shape[-1:]:
            result, weight = step[0], constant.float()
    return result, {"x": x, "weight": weight, "epsilon": torch.tensor([epsilon])}


class NormRewriter(Rewriter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, fuses_convolutions=False)
        candidates = module.graph.find_nodes(op="call_function", target=aten.rsqrt.default)
        self._operands = dict(filter(None, map(match_rms_norm, candidates)))

    def replace_node(self, node: fx.Node) -> fx.Node | None:
        if (operands := self._operands.get(node)) is None or not is_static_float(node.meta["val"]):
            return None
        *row_sizes, width = get_shape(operands["x"])
        x, shape, self.origin = self.copy_node(operands["x"]), (math.prod(row_sizes), width), node
        (y,) = self.call_fused_op(FusedRmsNorm(), operands | {"x": self.reshape(x, shape)}, [shape])
        return self.reshape(y, get_shape(node))
