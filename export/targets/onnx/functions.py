"""Write fused ops as calls of model-local functions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from ....scan.kernels.schema import DOMAIN
from ..fusion.fused_ops import FusedOp
from ..fusion.fused_scan import FusedScan
from .graph import Graph, get_value_shape
from .ops import OnnxRecorder


class Functions:
    """One model's functions. Ops with equal shapes and options call the same one."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self.definitions: dict[object, ir.Function] = {}
        self._counts: Counter[str] = Counter()

    def record_call(
        self,
        recorder: OnnxRecorder,
        op: FusedOp,
        operands: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
    ) -> list[Tensor]:
        """Add a call to the recorder's graph, and return meta tensors with the shapes of `outputs`."""
        graph, shapes = recorder.graph, [None if x is None else tuple(x.shape) for x in operands]
        inputs = [None if x is None else recorder.get_handle(x) for x in operands]
        key = op.signature, len(outputs), *shapes, *op.get_attributes().items()
        if isinstance(op, FusedScan):
            inputs.append(None if op.order is None else graph.add_constant(op.order.astype(np.int32)))
            key = *key, op.lowering, inputs[-1]
        if key not in self.definitions:
            self.definitions[key] = self._define_function(op, shapes, graph.name_prefix.rpartition("/")[2])
        name, output_shapes = self.definitions[key].name, [x.shape for x in outputs]
        values = graph.add_node(name, inputs, output_shapes, DOMAIN, **op.get_attributes())
        return [recorder.create_meta_tensor(x, get_value_shape(x)) for x in values]

    def _define_function(self, op: FusedOp, shapes: list[Any], name_prefix: str) -> ir.Function:
        """The body is specialized: it has the order and the attributes built in, and does not read them."""
        graph, signature = Graph(), op.signature
        parameters = [ir.val(name) for name in signature.inputs]
        graph.name_prefix, recorder, operands = name_prefix, OnnxRecorder(graph), []
        for parameter, shape in zip(parameters, shapes, strict=False):
            parameter.shape = shape and ir.Shape(shape)
            operands.append(shape and recorder.create_meta_tensor(parameter, shape))
        with recorder:
            results = op(*operands)
        outputs = [graph.add_op("Identity", [recorder.get_handle(x)], x.shape) for x in results]
        # A function has no initializers.
        constants = [
            ir.node("Constant", [], {"value": x.const_value}, outputs=[x]) for x in graph.constants.values()
        ]
        body = ir.Graph(parameters, outputs, nodes=constants + graph.nodes, opset_imports={"": self._opset})
        attributes = [ir.Attr(name, ir.AttributeType.INT, None) for name in signature.attributes]
        name = signature.get_op_name(self._counts[signature.name])
        self._counts[signature.name] += 1
        return ir.Function(DOMAIN, name, graph=body, attributes=attributes)
