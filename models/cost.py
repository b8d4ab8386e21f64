"""Parameters and FLOPs."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from .net import TongueNet


@dataclass(frozen=True)
class Cost:
    parameters: int
    multiply_adds: int
    """Of convolutions and matrix products for one photo. Vision papers, and thop, call these FLOPs."""
    size: int

    def __str__(self) -> str:
        return (
            f"{self.parameters / 1e6:.2f} M parameters, "
            f"{self.multiply_adds / 1e9:.2f} GFLOPs (multiply-adds) at {self.size} px"
        )


def count_cost(net: TongueNet) -> Cost:
    """Count the parameters of `net`, and its multiply-adds at its own input size."""
    size = net.config.size
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        deepcopy(net).cpu().eval().requires_grad_(False)(torch.zeros(1, 3, size, size))
    return Cost(sum(x.numel() for x in net.parameters()), counter.get_total_flops() // 2, size)
