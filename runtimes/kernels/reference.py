"""The fused ops in float64 NumPy. `scan/kernels/schema.py` defines their operands."""

from collections.abc import Mapping

import numpy as np

Arrays = Mapping[str, np.ndarray]
Attributes = Mapping[str, int]

SEQUENCES = ("u", "delta", "B", "C", "z")
MIN_LOG_DECAY = -30.0


def compute_fused_op(op_name: str, inputs: Arrays, attributes: Attributes) -> list[np.ndarray]:
    """Compute a fused op.

    Args:
        op_name: The name of its signature.
        inputs: The operands by name, without those that are absent.
        attributes: The op's attributes. An absent one is 0.

    Returns:
        Every output.
    """
    x = {name: array.astype(int if name == "order" else np.float64) for name, array in inputs.items()}
    return REFERENCES[op_name](x, attributes)


def _compute_selective_scan(x: dict[str, np.ndarray], attributes: Attributes) -> list[np.ndarray]:
    if attributes.get("channels_first"):
        x |= {name: np.moveaxis(x[name], 3, 1) for name in SEQUENCES if name in x}
    (batch, length, group_count, _), delta, A = x["B"].shape, x["delta"], x["A"]
    if "delta_weight" in x:
        delta = (delta.swapaxes(1, 2) @ x["delta_weight"]).swapaxes(1, 2)
    delta = delta + x.get("delta_bias", 0)
    if attributes.get("delta_softplus"):
        delta = np.logaddexp(delta, 0)

    drive, groups = delta * x["u"], np.arange(group_count)
    y, state = np.zeros(drive.shape) + x["u"] * x.get("D", 0), np.zeros((batch, *A.shape))
    for tokens in x["order"].T if "order" in x else range(length):
        step = np.s_[:, tokens, groups, None]
        state *= np.exp(delta[step] * A)
        state += x["B"][step].swapaxes(2, 3) * drive[step]
        y[step] += x["C"][step] @ state

    if "z" in x:
        y *= _compute_silu(x["z"])
    if attributes.get("sum_groups"):
        y = y.sum(2, keepdims=True)
    return [y.reshape(batch, length, -1).swapaxes(1, 2) if attributes.get("channels_first") else y, state]


def _compute_chunk_scan(x: Arrays, attributes: Attributes) -> list[np.ndarray]:
    (batch, length, heads, width), (groups, state_size) = x["x"].shape, x["B"].shape[2:]
    dt = np.logaddexp(x["dt"], 0) if attributes.get("dt_softplus") else x["dt"]
    decay = np.exp(np.maximum(x.get("log_decay", 0) + dt * x.get("A", 0), MIN_LOG_DECAY))
    drive, y = x["x"] * dt[..., None], x["x"] * x.get("D", 0)
    state = np.zeros((batch, heads, width, state_size)) + x.get("initial_states", 0)
    for step in range(length):
        B, C = (x[name][:, step].repeat(heads // groups, 1) for name in "BC")
        state *= decay[:, step, :, None, None]
        state += drive[:, step, ..., None] * B[:, :, None]
        y[:, step] += (state @ C[..., None])[..., 0]
    return [y * _compute_silu(x["z"]) if "z" in x else y, state]


def _compute_token_convolution(x: Arrays, attributes: Attributes) -> list[np.ndarray]:
    length = x["x"].shape[1]
    padded = np.pad(x["x"], [(0, 0), (attributes.get("left_padding", 0), len(x["weight"])), (0, 0)])
    terms = (padded[:, tap : tap + length] * weight for tap, weight in enumerate(x["weight"]))
    return [_compute_silu(sum(terms, x["bias"]))]


def _compute_rms_norm(x: Arrays, attributes: Attributes) -> list[np.ndarray]:
    return [x["x"] * x["weight"] / np.sqrt(np.square(x["x"]).mean(1, keepdims=True) + x["epsilon"][0])]


def _compute_silu(x: np.ndarray) -> np.ndarray:
    return x * np.exp(-np.logaddexp(0, -x))


REFERENCES = {
    "SelectiveScan": _compute_selective_scan,
    "ChunkScan": _compute_chunk_scan,
    "TokenConvolution": _compute_token_convolution,
    "RmsNorm": _compute_rms_norm,
}
