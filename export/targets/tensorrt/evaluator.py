"""Evaluate a .trt.onnx file on ONNX Runtime, each op in its own type, for machines that have no GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import onnx_ir as ir
import onnxruntime

from ..base import Arrays

RUNTIME = f"onnxruntime {onnxruntime.__version__}, in place of TensorRT"


def create_evaluator(path: Path) -> Callable[..., Arrays]:
    """Return a function that maps input arrays to the outputs of the file at `path`."""
    model = ir.load(path)
    _force_fp16_rounding(model.graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Fused int8 kernels would saturate on x86, unlike a GPU.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    serialized = ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]

    def evaluate_model(*inputs: np.ndarray) -> Arrays:
        return cast(Arrays, session.run(None, dict(zip(names, inputs, strict=True))))

    return evaluate_model


def _force_fp16_rounding(graph: ir.Graph) -> None:
    """ONNX Runtime runs fp16 layers in float32 and drops the casts between them, which hides an overflow.

    It keeps an Identity in fp16 if that has an fp16 neighbour, so each result passes through two of them.
    """
    for node in list(graph):
        for result in (x for x in node.outputs if x.dtype == ir.DataType.FLOAT16):
            copied, rounded = (
                ir.val(f"{result.name}_{i}", result.dtype, result.shape) for i in ("copied", "rounded")
            )
            result.replace_all_uses_with(rounded)
            copies = ((result, copied), (copied, rounded))
            graph.insert_after(node, [ir.node("Identity", [x], outputs=[y]) for x, y in copies])
