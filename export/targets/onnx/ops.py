"""The ATen ops that Mamba blocks are made of, as ONNX nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ....scan import lowerings  # noqa: F401  # Registers tumamba::steps.
from ..recorder import Call, OpRecorder, Shape, convert_padding, handles
from .graph import Graph, get_permutation, get_producer_input, get_value_shape

aten = torch.ops.aten

UNARY_OPS = aten.abs, aten.exp, aten.neg, aten.relu, aten.sigmoid, aten.tanh, aten.sqrt, aten.erf
BINARY_OPS = aten.add, aten.sub, aten.mul, aten.div
# A slice with a negative step runs through the first element when its end is below any index.
REVERSE_SLICE_END = -(2**31)


class OnnxRecorder(OpRecorder[ir.Value]):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.graph = graph

    def _add_op(self, op_type: str, operands: Sequence[Any], shape: Shape, **attributes: Any) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value) else self.get_handle(x) for x in operands if x is not None]
        return self.graph.add_op(op_type, inputs, shape, **attributes)

    @handles(*UNARY_OPS)
    def record_unary(self, call: Call, x: Tensor) -> ir.Value:
        return self._add_op(call.name.title(), [x], call.shape)

    @handles(*BINARY_OPS)
    def record_binary(
        self, call: Call, left: Any, right: Any, alpha_or_rounding: Any = None
    ) -> ir.Value | None:
        if alpha_or_rounding not in (None, 1):
            return None
        operands = [self.get_handle(left), self.get_handle(right)]
        return self._add_before_transposes(call, operands) or self._add_op(
            call.name.title(), operands, call.shape
        )

    def _add_before_transposes(self, call: Call, operands: list[ir.Value]) -> ir.Value | None:
        """op(transpose(x), transpose(y)) as transpose(op(x, y)), which a later transpose can cancel."""
        transposed = [get_producer_input(x, "Reshape") or x for x in operands]
        sources = [source for x in transposed if (source := get_producer_input(x, "Transpose"))]
        if len(sources) < 2 or any(get_value_shape(x) != call.shape for x in operands):
            return None
        shape, permutation = get_value_shape(sources[0]), get_permutation(transposed[0])
        if (shape, permutation) != (get_value_shape(sources[1]), get_permutation(transposed[1])):
            return None
        result = self.graph.transpose(self._add_op(call.name.title(), sources, shape), permutation)
        return self.graph.reshape(result, call.shape)

    @handles(aten.silu)
    def record_silu(self, call: Call, x: Tensor) -> ir.Value:
        return self._add_op("Mul", [x, self._add_op("Sigmoid", [x], call.shape)], call.shape)

    @handles(aten.rsqrt)
    def record_rsqrt(self, call: Call, x: Tensor) -> ir.Value:
        return self._add_op("Reciprocal", [self._add_op("Sqrt", [x], call.shape)], call.shape)

    @handles(aten.clamp.default)
    def record_clamp(self, call: Call, x: Tensor, low: float | None, high: float | None) -> ir.Value:
        inputs = [None if value is None else self.get_handle(value) for value in (x, low, high)]
        return self.graph.add_node("Clip", inputs, call.shapes)[0]

    @handles(aten.gelu)
    def record_gelu(self, call: Call, x: Tensor, approximate: str) -> ir.Value | None:
        if approximate != "none":
            return None
        # In the order that ONNX Runtime fuses into one op.
        error_function = self._add_op("Erf", [self._add_op("Div", [x, 2**0.5], call.shape)], call.shape)
        product = self._add_op("Mul", [x, self._add_op("Add", [error_function, 1.0], call.shape)], call.shape)
        return self._add_op("Mul", [product, 0.5], call.shape)

    @handles(aten.matmul, aten.mm.default, aten.bmm.default)
    def record_matmul(self, call: Call, left: Tensor, right: Tensor) -> ir.Value:
        return self._add_op("MatMul", [left, right], call.shape)

    @handles(aten.linear)
    def record_linear(self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> ir.Value | None:
        if weight.is_meta:
            return None
        product = self._add_op("MatMul", [x, weight.t()], call.shape)
        return product if bias is None else self._add_op("Add", [product, bias], call.shape)

    @handles(aten.conv1d.default, aten.conv2d.default)
    def record_convolution(
        self, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None,
        stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int,
    ) -> ir.Value | None:  # fmt: skip
        if x.dim() != weight.dim():
            return None
        strides, pads, dilations = ((list(sizes) * 2)[: x.dim() - 2] for sizes in (stride, padding, dilation))
        options = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
        return self._add_op("Conv", [x, weight, bias], call.shape, kernel_shape=weight.shape[2:], **options)

    @handles(aten.convolution.default)
    def record_general_convolution(self, call: Call, *arguments: Any) -> ir.Value | None:
        *operands, is_transposed, _, groups = arguments
        return None if is_transposed else self.record_convolution(call, *operands, groups=groups)

    @handles(aten.layer_norm)
    def record_layer_norm(
        self, call: Call, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float, *_: Any
    ) -> ir.Value:
        operands = [x, torch.ones(tuple(shape)) if weight is None else weight, bias]
        return self._add_op(
            "LayerNormalization", operands, call.shape, axis=-len(shape), epsilon=float(epsilon)
        )

    @handles(aten.sum.dim_IntList, aten.mean.dim)
    def record_reduction(
        self, call: Call, x: Tensor, dims: Any, keepdim: bool, dtype: Any
    ) -> ir.Value | None:
        if not dims or not x.dim():
            return None
        operands = [x, self.graph.add_integers(dims)]
        return self._add_op(f"Reduce{call.name.title()}", operands, call.shape, keepdims=int(keepdim))

    @handles(aten.adaptive_avg_pool2d)
    def record_adaptive_average_pool(self, call: Call, x: Tensor, size: Sequence[int]) -> ir.Value | None:
        is_global = x.dim() == 4 and call.shape[2:] == (1, 1)
        return self._add_op("GlobalAveragePool", [x], call.shape) if is_global else None

    @handles(aten.upsample_bilinear2d.vec)
    def record_bilinear_upsample(
        self, call: Call, x: Tensor, size: Any, align_corners: bool, scales: Sequence[float] | None
    ) -> ir.Value | None:
        # With a fractional scale, PyTorch samples by the scale and ONNX by the ratio of the sizes.
        if any(scale % 1 for scale in scales or ()) or min(call.shape[2:]) == 1:
            return None
        inputs = [self.get_handle(x), None, None, self.graph.add_integers(call.shape)]
        mode = "align_corners" if align_corners else "half_pixel"
        return self.graph.add_node(
            "Resize", inputs, call.shapes, mode="linear", coordinate_transformation_mode=mode
        )[0]

    @handles(aten.flip)
    def record_flip(self, call: Call, x: Tensor, dims: Sequence[int]) -> ir.Value | None:
        if not dims or not x.dim():
            return None
        bounds = [-1] * len(dims), [REVERSE_SLICE_END] * len(dims), dims, [-1] * len(dims)
        return self._add_op("Slice", [x, *map(self.graph.add_integers, bounds)], call.shape)

    @handles(aten.pad)
    def record_pad(self, call: Call, x: Tensor, pad: Sequence[int], mode: str, value: Any) -> ir.Value | None:
        return self.record_constant_pad(call, x, pad, value) if mode == "constant" else None

    @handles(aten.constant_pad_nd)
    def record_constant_pad(self, call: Call, x: Tensor, pad: Sequence[int], value: Any) -> ir.Value | None:
        if value or min(pad, default=-1) < 0:
            return None
        return self._add_op(
            "Pad", [x, self.graph.add_integers(convert_padding(pad, x.dim()).T.ravel())], call.shape
        )

    @handles(aten.stack)
    def record_stack(self, call: Call, tensors: Sequence[Tensor], dim: int) -> ir.Value:
        axis = dim % len(call.shape)
        part_shape = (*call.shape[:axis], 1, *call.shape[axis + 1 :])
        return self.graph.concatenate(
            [self.graph.reshape(self.get_handle(x), part_shape) for x in tensors], axis
        )

    @handles(aten.select.int)
    def record_select(self, call: Call, x: Tensor, dim: int, index: int) -> ir.Value:
        return self._add_op(
            "Gather", [x, self.graph.add_integers(index % x.shape[dim])], call.shape, axis=dim
        )

    @handles(aten.index_select)
    def record_index_select(self, call: Call, x: Tensor, dim: int, indices: Tensor) -> ir.Value | None:
        if indices.is_meta or indices.dim() != 1 or not x.dim():
            return None
        return self._add_op(
            "Gather", [x, self.graph.add_constant(indices.numpy().astype(np.int32))], call.shape, axis=dim
        )

    def record_split(self, call: Call, x: Tensor, sizes: Any, dim: int) -> Sequence[ir.Value]:
        sizes = self.graph.add_integers([shape[dim] for shape in call.shapes])
        return self.graph.add_node("Split", [self.get_handle(x), sizes], call.shapes, axis=dim)

    @handles(torch.ops.tumamba.steps.default)
    def record_scan_steps(self, call: Call, *operands: Tensor) -> Sequence[ir.Value]:
        graph, (*sequences, A), (y_shape, state_shape) = (
            self.graph,
            map(self.get_handle, operands),
            call.shapes,
        )
        first_body_index = len(graph.nodes)
        previous = graph.create_value(state_shape)
        delta, drive, B, C = steps = [graph.create_value(get_value_shape(x)[1:]) for x in sequences]
        # A Mul would broadcast one short row at a time.
        update = graph.add_op("MatMul", [B, drive], state_shape)
        decay = graph.add_op("Exp", [graph.add_op("Mul", [delta, A], state_shape)], state_shape)
        state = graph.add_op(
            "Add", [update, graph.add_op("Mul", [decay, previous], state_shape)], state_shape
        )
        y = graph.add_op("MatMul", [C, state], y_shape[1:])
        body = ir.Graph([previous, *steps], [state, y], nodes=graph.nodes[first_body_index:], name="step")
        del graph.nodes[first_body_index:]
        zeros = graph.add_op("ConstantOfShape", [graph.add_integers(state_shape)], state_shape)
        return graph.add_node(
            "Scan", [zeros, *sequences], [state_shape, y_shape], body=body, num_scan_inputs=4
        )[::-1]
