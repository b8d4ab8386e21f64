"""Model-local functions that compute the scans at any batch size and length."""

import onnx
import onnx_ir as ir

from ....scan.kernels import schema

CHUNK_SCAN_NAME = schema.CHUNK_SCAN.get_op_name(0)
CHUNK_STEPS = 32

# The fused op with channels_first, as `scan.kernels.schema` defines it. The state is (b, g, n, w).
SELECTIVE_SCAN = """
{name} <{attributes}> ({inputs}) => (y, last_state) {{
    row_axis = Constant <value_ints = [3]> ()
    column_axis = Constant <value_ints = [4]> ()
    {compute_step_size}
    drive = Mul (step_size, u)
    steps_first = Transpose <perm = [3, 0, 1, 2]> (step_size)
    drives_first = Transpose <perm = [3, 0, 1, 2]> (drive)
    B_first = Transpose <perm = [3, 0, 1, 2]> (B)
    C_first = Transpose <perm = [3, 0, 1, 2]> (C)
    step_rows = Unsqueeze (steps_first, row_axis)
    drive_rows = Unsqueeze (drives_first, row_axis)
    B_columns = Unsqueeze (B_first, column_axis)
    C_rows = Unsqueeze (C_first, row_axis)
    batch_size = Shape <end = 1> (u)
    rates_shape = Shape (A)
    state_shape = Concat <axis = 0> (batch_size, rates_shape)
    zeros = ConstantOfShape (state_shape)
    last_state, y_rows = Scan <
        num_scan_inputs = 4,
        body = step (previous, step_t, drive_t, B_t, C_t) => (state, y_t) {{
            exponent = Mul (step_t, A)
            decay = Exp (exponent)
            decayed = Mul (decay, previous)
            update = MatMul (B_t, drive_t)
            state = Add (decayed, update)
            y_t = MatMul (C_t, state)
        }}
    > (zeros, step_rows, drive_rows, B_columns, C_rows)
    y_first = Squeeze (y_rows, row_axis)
    flat_shape = Constant <value_ints = [0, 0, -1]> ()
    y_flat = Reshape (y_first, flat_shape)
    y = Transpose <perm = [1, 2, 0]> (y_flat)
}}
"""

# The argument of Softplus is never positive, so that no runtime overflows.
SOFTPLUS = """
    magnitude = Abs (delta)
    negative = Neg (magnitude)
    remainder = Softplus (negative)
    positive = Relu (delta)
    step_size = Add (positive, remainder)
"""

# Pads a tensor (b, l, g m, w) with steps that change nothing, and cuts it into chunks (k, b, g, m, t, w).
SPLIT_CHUNKS = """
    {x}_padded = Pad ({x}, padding, "", length_axis)
    {x}_width = Shape <start = 3> ({x})
    {x}_shape = Concat <axis = 0> (batch_size, chunk_count, steps, groups, any, {x}_width)
    {x}_split = Reshape ({x}_padded, {x}_shape)
    {x}_chunks = Transpose <perm = [1, 0, 3, 4, 2, 5]> ({x}_split)
"""

# The fused op with log_decay and initial_states, as `scan.lowerings.matmul` with one chunk in each segment.
# The states are (b, g, m, n, p).
CHUNK_SCAN = """
{name} <{attributes}> ({inputs}) => (y, final_states) {{
    zero = Constant <value_ints = [0]> ()
    length_axis = Constant <value_ints = [1]> ()
    any = Constant <value_ints = [-1]> ()
    steps = Constant <value_ints = [{steps}]> ()
    square = Constant <value_ints = [{steps}, {steps}]> ()
    below = Constant <value_int = -1> ()
    ones = ConstantOfShape <value = float[1] {{1}}> (square)
    causal = Trilu <upper = 0> (ones)
    later = Trilu <upper = 0> (ones, below)
    batch_size = Shape <end = 1> (x)
    length = Shape <start = 1, end = 2> (x)
    groups = Shape <start = 2, end = 3> (B)
    dt_columns = Unsqueeze (dt, any)
    drive = Mul (x, dt_columns)
    log_decay_columns = Unsqueeze (log_decay, any)
    states_shape = Shape (initial_states)
    matrix_shape = Shape <start = 2> (initial_states)
    grouped_shape = Concat <axis = 0> (batch_size, groups, any, matrix_shape)
    initial_grouped = Reshape (initial_states, grouped_shape)
    initial_state = Transpose <perm = [0, 1, 2, 4, 3]> (initial_grouped)
    negative_length = Neg (length)
    missing_steps = Mod (negative_length, steps)
    padding = Concat <axis = 0> (zero, missing_steps)
    padded_length = Add (length, missing_steps)
    chunk_count = Div (padded_length, steps)
    {split_chunks}
    final_state, y_chunks = Scan <
        num_scan_inputs = 4,
        body = chunk (previous, drive_k, log_decay_k, B_k, C_k) => (state, y_k) {{
            log_decay_row = Transpose <perm = [0, 1, 2, 4, 3]> (log_decay_k)
            B_columns = Transpose <perm = [0, 1, 2, 4, 3]> (B_k)
            log_decays_so_far = Mul (log_decay_row, causal)
            pair_sums = MatMul (log_decays_so_far, later)
            prefix_sums = ReduceSum (log_decays_so_far, any)
            suffix_sums = MatMul (log_decay_row, later)
            total = ReduceSum (log_decay_row, any)
            pair_decays = Exp (pair_sums)
            prefix_decays = Exp (prefix_sums)
            suffix_decays = Exp (suffix_sums)
            total_decay = Exp (total)
            scores = MatMul (C_k, B_columns)
            causal_scores = Mul (scores, causal)
            weights = Mul (pair_decays, causal_scores)
            y_within = MatMul (weights, drive_k)
            decayed_C = Mul (C_k, prefix_decays)
            y_carried = MatMul (decayed_C, previous)
            y_k = Add (y_within, y_carried)
            decayed_B = Mul (B_columns, suffix_decays)
            update = MatMul (decayed_B, drive_k)
            decayed = Mul (previous, total_decay)
            state = Add (decayed, update)
        }}
    > (initial_state, drive_chunks, log_decay_columns_chunks, B_chunks, C_chunks)
    y_split = Transpose <perm = [1, 0, 4, 2, 3, 5]> (y_chunks)
    head_shape = Shape <start = 2> (x)
    y_shape = Concat <axis = 0> (batch_size, any, head_shape)
    y_padded = Reshape (y_split, y_shape)
    y = Slice (y_padded, zero, length, length_axis)
    final_grouped = Transpose <perm = [0, 1, 2, 4, 3]> (final_state)
    final_states = Reshape (final_grouped, states_shape)
}}
"""


def get_selective_scan_name(delta_softplus: bool) -> str:
    """Return the name of the function, which is one that the kernel library registers."""
    return schema.SELECTIVE_SCAN.get_op_name(int(delta_softplus))


def _format_parameters(signature: schema.Signature) -> dict[str, str]:
    return {"attributes": ", ".join(signature.attributes), "inputs": ", ".join(signature.inputs)}


def create_scan_functions(opset: int) -> list[ir.Function]:
    """Return every function that a dynamic graph may call, for a model with the given ONNX opset."""
    split_chunks = "".join(SPLIT_CHUNKS.format(x=name) for name in ("drive", "log_decay_columns", "B", "C"))
    sources = [
        CHUNK_SCAN.format(
            name=CHUNK_SCAN_NAME,
            steps=CHUNK_STEPS,
            split_chunks=split_chunks,
            **_format_parameters(schema.CHUNK_SCAN),
        )
    ]
    sources += [
        SELECTIVE_SCAN.format(
            name=get_selective_scan_name(delta_softplus),
            **_format_parameters(schema.SELECTIVE_SCAN),
            compute_step_size=SOFTPLUS if delta_softplus else "step_size = Identity (delta)",
        )
        for delta_softplus in (False, True)
    ]
    header = f'<domain: "{schema.DOMAIN}", opset_import: ["" : {opset}]>'
    return [ir.serde.deserialize_function(onnx.parser.parse_function(header + source)) for source in sources]
