"""Passes over a float32 .tflite graph, in the order in which they run."""

from ..graph import Graph
from . import fusion, legalization, norms, rank
from .base import Pass

FP16_RANGE_PASSES: list[Pass] = [
    norms.replace_scaled_sum_with_mean,
    norms.rescale_norm_input,
    norms.split_long_mean,
]
"""Phone GPUs compute any float file in fp16 by default."""

GPU_LEGALIZATION_PASSES: list[Pass] = [
    legalization.replace_broadcast_with_mul,
    legalization.split_grouped_conv,
    legalization.replace_transpose_conv_with_conv,
    rank.split_pad,
    fusion.fuse_reshape_transpose,
    rank.reduce_op_rank,
    rank.raise_slice_rank,
    legalization.insert_identity_after_pad,
    legalization.replace_constant_operands,
    legalization.reorder_add_operands,
]

CPU_OPTIMIZATION_PASSES: list[Pass] = [
    fusion.fuse_reshape_transpose,
    fusion.fuse_slices,
    fusion.fuse_activation,
    fusion.tile_rgb_constant,
]
"""These keep the graph legal for GPUs."""


def run_passes(graph: Graph) -> None:
    """Run every pass on `graph`, in place. Its ops must be in topological order, and remain so."""
    for graph_pass in (*FP16_RANGE_PASSES, *GPU_LEGALIZATION_PASSES, *CPU_OPTIMIZATION_PASSES):
        graph_pass(graph)
