"""Check each of a saved model's functions alone, as its body and as the fused kernel.

The scan probe runs bare scans. This runs them with the options, layout and token order that the file calls.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from ....runtimes.bundle.check import compute_relative_error
from ....runtimes.kernels.library import get_kernel_library_path
from ....runtimes.kernels.reference import compute_fused_op
from ....runtimes.kernels.self_check import find_kernel_problem
from ....scan.kernels.schema import DOMAIN, MIN_LOG_DECAY, get_signature
from ...verification.errors import VerificationError

TOLERANCE = 1e-5
STEP_RANGE, RATE_RANGE = (1e-4, 20.0), (0.5, 16.0)


def verify_functions(model: onnx.ModelProto) -> list[str]:
    """Compare each function with a float64 loop, on seeded operands of the shapes that it is called with.

    Args:
        model: A saved model, whose values have shapes.

    Returns:
        A manifest note for each path.

    Raises:
        VerificationError: A function is wrong on one of the paths.
    """
    calls = {node.op_type: node for node in reversed(model.graph.node) if node.domain == DOMAIN}
    if not calls:
        return []
    problem = find_kernel_problem()
    errors = dict.fromkeys(["portable body"] + ([] if problem else ["fused kernel"]), 0.0)
    for call in calls.values():
        attributes = {attribute.name: attribute.i for attribute in call.attribute}
        signature = get_signature(call.op_type)
        operands = _generate_operands(model.graph, call, attributes)
        expected = compute_fused_op(signature.name, operands, attributes)[: len(call.output)]
        for path_name in errors:
            actual = _run_call(model, call, operands, use_kernel=path_name == "fused kernel")
            error = compute_relative_error(actual, expected)
            if not error <= TOLERANCE:
                raise VerificationError(
                    f"The {path_name} of the {signature.name} in {call.name.rpartition('/')[0]} is wrong: "
                    f"relative error {error:.1e}, limit {TOLERANCE:.0e}."
                )
            errors[path_name] = max(error, errors[path_name])
    notes = [f"Each function alone, {name}: error {error:.1e}" for name, error in errors.items()]
    return notes + ([f"The fused kernel was not run. {problem.partition(' Delete ')[0]}"] if problem else [])


def _generate_operands(
    graph: onnx.GraphProto, call: onnx.NodeProto, attributes: dict[str, int]
) -> dict[str, np.ndarray]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in values}
    shapes |= {name: list(tensor.dims) for name, tensor in constants.items()}
    names = {
        operand: name
        for operand, name in zip(get_signature(call.op_type).inputs, call.input, strict=False)
        if name
    }
    random = np.random.default_rng(0)

    def draw_log_uniform(operand: str, low: float, high: float) -> np.ndarray:
        return np.exp(random.uniform(np.log(low), np.log(high), shapes[names[operand]]))

    operands = {operand: random.standard_normal(shapes[name], np.float32) for operand, name in names.items()}
    if "A" in names:
        operands["A"] = -draw_log_uniform("A", *RATE_RANGE)
    for name in names.keys() & {"delta", "dt"}:
        # With softplus, the negative logarithms become the small steps.
        steps = draw_log_uniform(name, *STEP_RANGE)
        operands[name] = np.log(np.expm1(steps)) if attributes.get(f"{name}_softplus") else steps
    if "log_decay" in names:
        operands["log_decay"] = -draw_log_uniform("log_decay", STEP_RANGE[0], -MIN_LOG_DECAY)
    if "epsilon" in names:
        operands["epsilon"] = np.abs(operands["epsilon"])
    if "delta_weight" in names:
        weights = draw_log_uniform("delta_weight", 1e-6, 1)
        operands["delta_weight"] = weights / weights.sum(1, keepdims=True)
    if "delta_bias" in names:
        operands["delta_bias"] = draw_log_uniform("delta_bias", 1e-4, 1e-1)
    if "D" in names:
        operands["D"] *= 1e-2  # A large D u would hide the recurrence.
    operands = {operand: array.astype(np.float32) for operand, array in operands.items()}
    if "order" in names:
        operands["order"] = numpy_helper.to_array(constants[names["order"]])
    return operands


def _run_call(
    model: onnx.ModelProto, call: onnx.NodeProto, operands: dict[str, np.ndarray], use_kernel: bool
) -> list[np.ndarray]:
    node = helper.make_node(
        call.op_type,
        [x if x in operands else "" for x in get_signature(call.op_type).inputs],
        call.output,
        domain=DOMAIN,
    )
    node.attribute.extend(call.attribute)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in operands.items()
    ]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in call.output]
    single_call = helper.make_model(
        helper.make_graph([node], "scan", inputs, outputs),
        functions=[function for function in model.functions if function.name == call.op_type],
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if use_kernel:
        options.register_custom_ops_library(str(get_kernel_library_path()))
    session = onnxruntime.InferenceSession(single_call.SerializeToString(), options, ["CPUExecutionProvider"])
    return list(map(np.asarray, session.run(None, operands)))
