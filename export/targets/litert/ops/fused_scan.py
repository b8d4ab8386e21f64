"""The fused scan, as the custom op that `scan.kernels.litert_delegate` runs."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .....runtimes.runners.litert import DELEGATE_METADATA_KEY
from .....scan.kernels.schema import LITERT_OP_NAME
from ...fusion.fused_scan import FusedScan
from ..views import create_view
from .base import ViewRecorder

# An upper bound on the kernel's workspace, in floats, which the delegate checks. Exported files store it, so
# it leaves room for a later kernel's larger tiles.
WORKSPACE_BASE, WORKSPACE_PER_STATE_OR_RANK = 65536, 1024


class FusedScanRecorder(ViewRecorder):
    def record_fused_scan(
        self, scan: FusedScan, operands: Sequence[Tensor | None], examples: Sequence[Tensor]
    ) -> list[Tensor]:
        """Add the custom op for `scan`, and return meta tensors of the shapes of `examples`."""
        graph, views = self.graph, self.views
        inputs = [-1 if x is None else views.arrange(self.get_handle(x), range(x.dim())) for x in operands]
        inputs.append(-1 if scan.order is None else graph.add_int32_constant(scan.order))
        A, delta_weight = inputs[2], inputs[5]
        row_count = sum(graph.get_shape(tensor)[1] for tensor in (A, delta_weight) if tensor >= 0)
        workspace = graph.add_tensor([WORKSPACE_BASE + WORKSPACE_PER_STATE_OR_RANK * row_count])
        outputs = [graph.add_tensor(x.shape) for x in examples]

        graph.add_op("CUSTOM", inputs, [outputs[0], workspace, *outputs[1:]])
        op = graph.ops[-1]
        op.customOptions = np.array([getattr(scan, name) for name in scan.signature.attributes], np.uint8)
        graph.model.operatorCodes[op.opcodeIndex].customCode = LITERT_OP_NAME
        graph.metadata[DELEGATE_METADATA_KEY] = LITERT_OP_NAME.encode()
        return [
            self.create_meta_tensor(create_view(tensor, x.shape, range(x.dim())), x.shape)
            for tensor, x in zip(outputs, examples, strict=True)
        ]
