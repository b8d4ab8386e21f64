"""Run any .onnx or .tflite file on one thread, so that every candidate goes through the same calls."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime


def load_stock_runner(path: Path, *inputs: np.ndarray) -> Callable[[], np.ndarray]:
    """Return a function that runs the file at `path` on `inputs`, and returns its first output."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        feed = {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feed)[0]
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    # litert-torch reorders the inputs, but numbers their names.
    input_details = sorted(interpreter.get_input_details(), key=lambda detail: detail["name"])
    output_index = interpreter.get_output_details()[0]["index"]

    def run_interpreter() -> np.ndarray:
        for detail, x in zip(input_details, inputs, strict=True):
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return run_interpreter
