"""The signatures of the library's ops. Exported files depend on them, so they may grow but never change."""

from dataclasses import dataclass

DOMAIN = "ai.tumamba"
DOMAIN_VERSION = 1
# A function's body is specialized to its shapes, and runtimes identify a function by name alone. So the
# library registers each op under this many names, and a model's further functions run their bodies.
OP_NAME_COUNT = 64
LITERT_OP_NAME = "TumambaSelectiveScan"


@dataclass(frozen=True, eq=False)
class Signature:
    """One op. Its tensors are float32, except an input named `order`, which is int32."""

    name: str
    inputs: dict[str, str]
    """The names of each input's sizes. The first input that has a size defines it."""
    required_input_count: int
    outputs: dict[str, str]
    """All but the first are optional."""
    attributes: tuple[str, ...] = ()
    """Integers from 0 to 255. An absent one is 0."""

    @property
    def size_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(" ".join(self.inputs.values()).split()))

    def get_op_name(self, index: int) -> str:
        return f"{self.name}{index}"


SELECTIVE_SCAN = Signature(
    "SelectiveScan",
    {
        "u": "batch length u_groups width",
        "delta": "batch length groups rank",
        "A": "groups state width",
        "B": "batch length groups state",
        "C": "batch length groups state",
        "delta_weight": "groups rank width",
        "delta_bias": "groups width",
        "D": "groups width",
        "z": "batch length z_groups width",
        "order": "groups length",
    },
    5,
    {"y": "batch length groups width", "last_state": "batch groups state width"},
    ("delta_softplus", "channels_first", "sum_groups"),
)
"""Mamba-1's scan, gated by silu(z).

u_groups and z_groups are `groups`, or 1 if all groups share the tensor. delta_weight projects delta; without
it, rank equals width. `order` holds the token that each group visits at each step. With sum_groups, y has one
group. With channels_first, the length axis of u, delta, B, C and z comes last, there is no order, and y is
(batch, groups * width, length): the shape that a model expects, since a runtime copies when it reshapes a
graph's output.
"""

CHUNK_SCAN = Signature(
    "ChunkScan",
    {
        "x": "batch length heads width",
        "dt": "batch length heads",
        "B": "batch length groups state",
        "C": "batch length groups state",
        "log_decay": "batch length heads",
        "A": "heads",
        "D": "heads width",
        "z": "batch length heads width",
        "initial_states": "batch heads width state",
    },
    4,
    {"y": "batch length heads width", "final_states": "batch heads width state"},
    ("dt_softplus",),
)
"""Mamba-2's scan, gated by silu(z). `groups` divides `heads`.

A step's decay is exp(max(log_decay + dt A, MIN_LOG_DECAY)), where an absent term is 0.
"""
# A decay of 1e-13 is negligible, and a segment's sum of these stays finite in fp16.
MIN_LOG_DECAY = -30.0

TOKEN_CONVOLUTION = Signature(
    "TokenConvolution",
    {"x": "batch length width", "weight": "taps width", "bias": "width"},
    3,
    {"y": "batch length width"},
    ("left_padding",),
)
"""SiLU of a depthwise convolution along the tokens, which are padded with zeros."""

RMS_NORM = Signature(
    "RmsNorm", {"x": "rows width", "weight": "width", "epsilon": "one"}, 3, {"y": "rows width"}
)
"""x weight / sqrt(mean(x²) + epsilon), for each row."""

SCAN_SIGNATURES = (SELECTIVE_SCAN, CHUNK_SCAN)
SIGNATURES = {x.name: x for x in (*SCAN_SIGNATURES, TOKEN_CONVOLUTION, RMS_NORM)}


def get_signature(op_name: str) -> Signature:
    """Return the signature of an op with a name from `Signature.get_op_name`."""
    return SIGNATURES[op_name.rstrip("0123456789")]
