"""The lowerings by name: the scan ops expressed in ops that converters support."""

from collections.abc import Callable

from torch import Tensor

from .chunked import scan_in_chunks
from .matmul import scan_with_matmuls
from .onnx_scan import scan_with_onnx_loop
from .segmented import scan_in_segments

Lowering = Callable[..., tuple[Tensor, Tensor]]

CHUNK_SCAN_LOWERING = "matmul"
"""The one lowering of `chunk_scan_op`, on every target. The others lower `scan_op`."""

LOWERINGS: dict[str, Lowering] = {
    "chunked": scan_in_chunks,
    "segmented": scan_in_segments,
    "scan": scan_with_onnx_loop,
    CHUNK_SCAN_LOWERING: scan_with_matmuls,
}
