"""The bodies of the kernel library's simpler ops: what any runtime without the library runs."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....scan.kernels import schema
from ....scan.lowerings import CHUNK_SCAN_LOWERING, LOWERINGS
from ...graph.decompositions import COMMON_DECOMPOSITIONS

compute_softplus = COMMON_DECOMPOSITIONS[torch.ops.aten.softplus.default]


class FusedOp(nn.Module):
    """One call of a fused op, in tensor ops. `forward` takes the signature's inputs, and returns a tuple."""

    signature: ClassVar[schema.Signature]

    def get_attributes(self) -> dict[str, int]:
        return {name: int(value) for name in self.signature.attributes if (value := getattr(self, name))}


class FusedChunkScan(FusedOp):
    signature = schema.CHUNK_SCAN

    def __init__(self, dt_softplus: bool, returns_state: bool) -> None:
        super().__init__()
        self.dt_softplus, self.returns_state = dt_softplus, returns_state

    def forward(
        self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, log_decay: Tensor | None, A: Tensor | None,
        D: Tensor | None, z: Tensor | None, initial_states: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """Exactly one of `log_decay` and `A` is given, and `log_decay` is already clamped."""
        dt = compute_softplus(dt) if self.dt_softplus else dt
        if A is not None:
            log_decay = (dt * A).clamp(min=schema.MIN_LOG_DECAY)
        y, final_states = LOWERINGS[CHUNK_SCAN_LOWERING](x, dt, log_decay, B, C, initial_states)
        y = y if D is None else y + x * D
        y = y if z is None else y * F.silu(z)
        return (y, final_states) if self.returns_state else (y,)


class FusedTokenConvolution(FusedOp):
    signature = schema.TOKEN_CONVOLUTION

    def __init__(self, left_padding: int) -> None:
        super().__init__()
        self.left_padding = left_padding

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor]:
        padding = self.left_padding, len(weight) - 1 - self.left_padding
        image = torch.constant_pad_nd(x[:, None].permute(0, 3, 1, 2), padding)
        y = F.conv2d(image, weight.T[:, None, None], bias, groups=len(bias))
        return (F.silu(y.permute(0, 2, 3, 1).squeeze(1)),)


class FusedRmsNorm(FusedOp):
    signature = schema.RMS_NORM

    def forward(self, x: Tensor, weight: Tensor, epsilon: Tensor) -> tuple[Tensor]:
        return (x * torch.rsqrt((x * x).mean(1, keepdim=True) + epsilon) * weight,)
