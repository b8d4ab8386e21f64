"""The chunked lowering in segments that fit the cache: up to twice as fast on a CPU, for many more ops."""

import math

from torch import Tensor

from ..shape import ScanShape
from .chunked import CHUNK_STEPS, scan_in_chunks

# State values in one step of a segment. A segment keeps sixteen such tensors.
SEGMENT_ELEMENTS = 32768
# Each is about 130 ops, which take time to write and to load. Past this many, segments grow too.
PREFERRED_MAX_SEGMENTS = 32


def count_segments(shape: ScanShape) -> int:
    """Return the number of segments for a scan of this shape."""
    # Narrow rows are fast only with many chunks as the innermost axis.
    chunks = max(SEGMENT_ELEMENTS / shape.step_elements, 64 if shape.width < 32 else 4)
    count = shape.length / (CHUNK_STEPS * chunks)
    return max(1, round(min(count, math.sqrt(count * PREFERRED_MAX_SEGMENTS))))


def scan_in_segments(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `scan_op`, with the same arguments and results."""
    return scan_in_chunks(u, delta, A, B, C, count_segments(ScanShape.from_tensors(u, B)))
