"""Spatial-Mamba's CUDA extensions: a scan that returns every state, and a large depthwise convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import create_workspace, selective_scan_fn


def state_scan_fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, D: Tensor | None = None, delta_bias: Tensor | None = None,
    delta_softplus: bool = False, nrows: int = 1, out_float: bool = False,
) -> list[Tensor]:  # fmt: skip
    """`selective_scan_cuda_oflex_rh.fwd`: every state (b, d, n, l), and the workspace. It ignores `D`.

    Each of the n state indices becomes a group of one scan whose state size is 1 and whose C is 1.
    """
    state_size = A.shape[1]
    u = u.float() if out_float else u
    if state_size > 1:
        u, delta = (torch.cat([x] * state_size, 1) for x in (u, delta))
        delta_bias = None if delta_bias is None else torch.cat([delta_bias] * state_size)
        A, B = A.T.reshape(-1, 1), B.transpose(1, 2).flatten(1, 2).unsqueeze(2)
    states = selective_scan_fn(u, delta, A, B, torch.ones_like(B), None, None, delta_bias, delta_softplus)
    states = states.unflatten(1, (state_size, -1)).transpose(1, 2).contiguous()
    return [states, create_workspace(states[..., -1])]


def convolve_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding_h: int, padding_w: int
) -> Tensor:
    """`dwconv2d.dwconv2dbias_fp32`. It replicates the border, except for 3x3, where cuDNN pads zeros."""
    if weight.shape[2:] == (3, 3) and (bias is not None or padding_h == padding_w == 1):
        return F.conv2d(x, weight, bias, padding=(padding_h, padding_w), groups=x.shape[1])
    padded = F.pad(x, (padding_w, padding_w, padding_h, padding_h), mode="replicate")
    return F.conv2d(padded, weight, bias, groups=x.shape[1])


class DepthwiseFunction:
    """`Dwconv.dwconv_layer.DepthwiseFunction`, which is installed together with the extension."""

    @staticmethod
    def apply(x: Tensor, weight: Tensor, bias: Any, padding_h: int, padding_w: int, is_bias: bool) -> Tensor:
        return convolve_depthwise(x, weight, bias if is_bias else None, padding_h, padding_w)
