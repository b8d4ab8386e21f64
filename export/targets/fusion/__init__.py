"""Fuse each scan with the ops around it into calls of the kernel library's ops.

Models build a scan's operands by transposing, flipping and concatenating, once for each direction, and undo
that afterwards. The ops in between treat each token alone, so they commute with any order of tokens. These
passes compute them once on matrices of (tokens, channels), and pass each direction's order as a table.
"""

from collections.abc import Callable

from torch import fx

from ....scan.shape import ScanShape
from ...graph.nodes import CHUNK_SCAN, SCAN
from .chunk_scans import ChunkScanRewriter
from .norms import NormRewriter
from .selective_scans import SelectiveScanRewriter


def fuse_selective_scans(
    module: fx.GraphModule, choose_lowering: Callable[[ScanShape], str]
) -> fx.GraphModule:
    """Like `fuse_all_ops`, for a runtime that has only the op of Mamba-1's scan."""
    return SelectiveScanRewriter(module, choose_lowering, fuses_convolutions=False).build_module()


def fuse_all_ops(module: fx.GraphModule, choose_lowering: Callable[[ScanShape], str]) -> fx.GraphModule:
    """Replace each scan, and the ops of a Mamba layer that the library covers, with `FusedOp` submodules.

    Args:
        module: A captured graph. It is not modified.
        choose_lowering: Returns the lowering of a Mamba-1 scan's portable body.

    Returns:
        A graph that computes the same outputs.
    """
    scan_ops = {node.target for node in module.graph.nodes if node.target in (SCAN, CHUNK_SCAN)}
    if SCAN in scan_ops:
        module = SelectiveScanRewriter(module, choose_lowering, fuses_convolutions=True).build_module()
    if CHUNK_SCAN in scan_ops:
        module = ChunkScanRewriter(module).build_module()
    return NormRewriter(module).build_module() if scan_ops else module
