"""One ONNX file at several sizes."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from torch import nn
from torch.testing import assert_close

from tumamba.export.graph.capture import Exportable, describe_graph
from tumamba.export.graph.dynamic_axes import capture_dynamic_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.dynamic import get_dynamic_writer_class
from tumamba.runtimes import get_kernel_library_path
from tumamba.scan import chunk_scan, selective_scan


class AnySize(nn.Module):
    """Pads to its stride, scans with both ops and crops the padding."""

    def __init__(self):
        super().__init__()
        self.stem, self.project = nn.Conv2d(3, 8, 2, 2), nn.Linear(8, 12)
        self.A = nn.Parameter(-torch.rand(8, 3))

    def forward(self, image):
        height, width = image.shape[2:]
        features = self.stem(F.pad(image, (0, width % 2, 0, height % 2)))
        u = features.flatten(2)
        B, C = self.project(u.mT).unflatten(2, (2, 2, 3)).unbind(2)
        y, state = selective_scan(
            u,
            u.flip(2),
            self.A,
            B.movedim(1, 3),
            C.movedim(1, 3),
            delta_softplus=True,
            return_last_state=True,
        )
        y, states = chunk_scan(
            y.mT.unflatten(2, (4, 2)), u.mT[..., :4], self.A[:4, 0], B, C, dt_softplus=True,
            initial_states=state.unflatten(1, (4, 2)), return_final_states=True,
        )  # fmt: skip
        y = F.interpolate(y.flatten(2).mT.reshape(features.shape), scale_factor=2.0)
        return y[:, :, :height, :width], states


@pytest.mark.slow
@torch.no_grad()
def test_one_file_at_several_sizes(tmp_path):
    torch.manual_seed(0)
    model, path = Exportable(AnySize(), None, 4).eval(), tmp_path / "model.onnx"
    capture = capture_dynamic_graph(model, [torch.randn(1, 3, 16, 16)], (0, 2, 3))
    info = describe_graph(graph := run_graph_passes(capture.graph))
    for specs, axes in ((info.inputs, capture.input_axes), (info.outputs, capture.output_axes)):
        specs[:] = [structs.replace(spec, dynamic_axes=x) for spec, x in zip(specs, axes, strict=True)]
    writer = get_dynamic_writer_class("onnx")(graph, info)
    writer.write(path, "fp32")
    assert len(writer.load_artifact(path, "fp32").executors) == len(writer.compile_artifact(path)) == 2
    names = [node.name for node in onnx.load(path).graph.node]
    assert any(name.startswith("stem/Conv") for name in names)

    for uses_kernel in (False, True):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        if uses_kernel:
            options.register_custom_ops_library(str(get_kernel_library_path()))
        session = onnxruntime.InferenceSession(path, options)
        op_types = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
        assert op_types.count("SelectiveScan1") == op_types.count("ChunkScan0") == uses_kernel
        for shape in [(1, 3, 16, 16), (3, 3, 7, 41), (1, 3, 2, 1)]:
            x = torch.randn(shape)
            for actual, expected in zip(session.run(None, {"input_0": x.numpy()}), model(x), strict=True):
                assert_close(torch.tensor(actual), expected, rtol=1e-4, atol=1e-4)


def test_other_targets_have_no_dynamic_writer():
    assert [get_dynamic_writer_class(name) for name in ("litert", "coreml", "tensorrt")] == [None] * 3
