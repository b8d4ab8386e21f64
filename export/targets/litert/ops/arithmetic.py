"""Elementwise ops and reductions. They run in the layout of their largest input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...recorder import Call, Shape, aten, handles
from ..decompositions import decompose_group_norm
from ..views import View, create_view, get_frame, get_frame_shape, pad_frame
from .base import ViewRecorder

UNARY_OP_TYPES = {
    **{name: name.upper() for name in ("abs", "cos", "exp", "floor", "log", "neg", "relu", "relu6")},
    **{name: name.upper() for name in ("rsqrt", "sign", "sin", "sqrt", "square", "tanh")},
    "hardswish": "HARD_SWISH",
    "sigmoid": "LOGISTIC",
}
REDUCTION_OP_TYPES = {"sum": "SUM", "mean": "MEAN", "amax": "REDUCE_MAX", "amin": "REDUCE_MIN"}
ROOT_OP_TYPES = {0.5: "SQRT", -0.5: "RSQRT"}
# XNNPACK reduces and broadcasts one innermost run at a time. Shorter runs are slower than transposing.
MIN_NORM_RUN = 32


class ArithmeticRecorder(ViewRecorder):
    def emit_unary(self, op_type: str, view: View, **options: Any) -> View:
        shape = self.graph.get_shape(view.tensor)
        return replace(view, tensor=self.graph.emit_op(op_type, [view.tensor], shape, **options))

    def emit_binary(self, op_type: str, first: View, second: View, shape: Shape) -> View:
        graph, operands = self.graph, [self.views.raise_rank(view, len(shape)) for view in (first, second)]
        full_views = [view for view in operands if view.size > 1 or not graph.is_constant(view.tensor)]
        if len({(view.shape, view.order, graph.get_shape(view.tensor)) for view in full_views}) == 1:
            # Nothing but a scalar is broadcast, so the tensors are used in the shape that they have.
            inputs = [x.tensor if x in full_views else graph.reshape(x.tensor, ()) for x in operands]
            tensor = graph.emit_op(op_type, inputs, graph.get_shape(full_views[0].tensor))
            return View(tensor, shape, full_views[0].order, any(x.is_layer_layout for x in full_views))
        frame, is_layer_layout = self.views.choose_frame(operands, shape)
        inputs = [self.views.arrange(view, frame) for view in operands]
        tensor = graph.emit_op(op_type, inputs, get_frame_shape(shape, frame))
        return create_view(tensor, shape, frame, is_layer_layout)

    @handles(*(getattr(aten, name).default for name in UNARY_OP_TYPES))
    def record_unary(self, call: Call, x: Tensor) -> View:
        return self.emit_unary(UNARY_OP_TYPES[call.name], self.get_handle(x))

    @handles(aten.gelu.default)
    def record_gelu(self, call: Call, x: Tensor, approximate: str) -> View:
        return self.emit_unary("GELU", self.get_handle(x), approximate=approximate == "tanh")

    @handles(aten.leaky_relu.default)
    def record_leaky_relu(self, call: Call, x: Tensor, negative_slope: float) -> View:
        return self.emit_unary("LEAKY_RELU", self.get_handle(x), alpha=negative_slope)

    @handles(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
    def record_clamp(self, call: Call, x: Tensor, minimum: Any, maximum: Any) -> View:
        view = self.get_handle(x)
        if not isinstance(minimum, Tensor) and minimum == 0 and maximum in (None, 6):
            return self.emit_unary("RELU6" if maximum else "RELU", view)
        for op_type, bound in (("MAXIMUM", minimum), ("MINIMUM", maximum)):
            if bound is not None:
                view = self.views.broadcast(view, call.shape)
                view = self.emit_binary(op_type, view, self.get_handle(bound), call.shape)
        return view

    @handles(
        *(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar),
        *(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar),
        *(aten.maximum.default, aten.minimum.default),
    )
    def record_binary(self, call: Call, x: Tensor, other: Any, alpha: float = 1) -> View:
        first, second = self.get_handle(x), self.get_handle(other)
        if alpha != 1:
            with self:
                other = other * alpha
            second = self.get_handle(other)
        if call.name == "mul" and first == second:
            return self.emit_unary("SQUARE", first)
        return self.emit_binary(call.name.upper(), first, second, call.shape)

    @handles(aten.pow.Tensor_Scalar)
    def record_pow(self, call: Call, x: Tensor, exponent: float) -> View:
        view = self.get_handle(x)
        if exponent in ROOT_OP_TYPES:
            return self.emit_unary(ROOT_OP_TYPES[exponent], view)
        if not exponent or exponent % 1:
            return self.emit_binary("POW", view, self.get_handle(exponent), call.shape)
        # GPUs compute POW through a logarithm, which fails on a negative base.
        power = view
        for bit in f"{abs(int(exponent)):b}"[1:]:
            power = self.emit_unary("SQUARE", power)
            power = self.emit_binary("MUL", power, view, call.shape) if bit == "1" else power
        return power if exponent > 0 else self.emit_binary("DIV", self.get_handle(1.0), power, call.shape)

    @handles(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
    def record_reduction(self, call: Call, x: Tensor, dims: Sequence[int] | None, *_: Any) -> View:
        view = self.get_handle(x)
        axes = [axis for axis in view.order if not dims or axis in dims or axis - x.dim() in dims]
        if axes:
            frame = get_frame(view, view.shape)
            frame_axes = sorted(map(frame.index, axes))
            tensor = self.graph.reduce(
                REDUCTION_OP_TYPES[call.name], self.views.arrange(view, frame), frame_axes
            )
            shape = [1 if axis in axes else size for axis, size in enumerate(view.shape)]
            view = create_view(tensor, shape, frame, view.is_layer_layout)
        return self.views.reshape(view, call.shape)

    @handles(aten.sum.default, aten.mean.default)
    def record_full_reduction(self, call: Call, x: Tensor, dtype: Any) -> View:
        return self.record_reduction(call, x, None)

    @handles(aten.group_norm.default)
    def record_group_norm(self, call: Call, x: Tensor, groups: int, *args: Any) -> View:
        view, group_size = self.get_handle(x), x.shape[1] // groups
        if (group_size if group_size > 1 else groups) < MIN_NORM_RUN and groups > 1:
            view = self.views.change_layout(view, range(x.dim()))
        x = self.create_meta_tensor(view, x.shape)
        with self:
            y = decompose_group_norm(x, groups, *args)
        return self.get_handle(y)

    @handles(aten.softmax.int, aten._softmax.default)
    def record_softmax(self, call: Call, x: Tensor, dim: int, *_: Any) -> View | None:
        if not x.dim():
            return None
        view, dim = self.get_handle(x), dim % x.dim()
        frame = pad_frame([*(axis for axis in view.order if axis != dim), dim])
        view = create_view(self.views.arrange(view, frame), view.shape, frame)
        return self.emit_unary("SOFTMAX", view, beta=1.0)
