"""Outputs whose shape depends on tensor values."""

import numpy as np
import pytest
import torch
from small_models import Function
from torch import nn
from torchvision.ops import nms

from tumamba.export import export_model
from tumamba.export.pipeline import ExportError, list_installed_targets
from tumamba.runtimes.bundle.check import read_device_check
from tumamba.runtimes.runner import load_runner


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 5, 2, 2)

    def forward(self, image):
        corners, sides, scores = self.head(image)[0].flatten(1).T.split(2, 1)
        boxes = torch.cat([corners, corners + sides.abs() + 1], 1)
        kept = nms(boxes, scores[:, 0], 0.3)
        return {"boxes": boxes[kept], "indices": kept, "scores": scores}


@pytest.mark.parametrize(
    ("build_model", "dynamic_axes"),
    [
        (Detector, [[0], [0], []]),
        (lambda: Function(lambda x: (x[x > 1] * 2, (x > 2).nonzero().T)), [[0], [1]]),
        (lambda: Function(lambda x: (x[x > 1000], x + 1)), [[0], []]),
    ],
)
def test_onnx_outputs_follow_the_input(tmp_path, build_model, dynamic_axes):
    torch.manual_seed(0)
    model = build_model()
    manifest = export_model(model, torch.randn(1, 3, 12, 12), tmp_path, ["onnx"])
    assert [spec.dynamic_axes for spec in manifest.outputs] == dynamic_axes

    runner, check = load_runner(tmp_path), read_device_check(tmp_path, manifest, manifest.artifacts[0])
    assert check.compute_error(runner(*check.inputs)) <= check.tolerance
    shapes = set()
    for x in (scale * torch.randn(1, 3, 12, 12) for scale in (0.1, 3, 2000)):
        outputs = model(x)
        for actual, expected in zip(
            runner(x.numpy()), outputs.values() if isinstance(outputs, dict) else outputs, strict=True
        ):
            np.testing.assert_allclose(actual, expected.detach(), rtol=1e-3, atol=1e-3, strict=True)
        shapes.add(runner(x.numpy())[0].shape)
    assert len(shapes) > 1


@pytest.mark.parametrize("target", sorted(set(list_installed_targets()) - {"onnx"}))
def test_other_targets_name_the_op_and_its_line(tmp_path, target):
    with pytest.raises(
        ExportError, match=r"depends on tensor values, through torchvision.nms.* \(.*outputs.py:\d+\)"
    ) as error:
        export_model(Detector(), torch.randn(1, 3, 12, 12), tmp_path, [target, "onnx"])
    assert [artifact.target for artifact in error.value.manifest.artifacts] == ["onnx"]


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7])
def test_iou_equal_to_the_threshold(tmp_path, threshold):
    model = Function(lambda x: nms(x[:, :4].sort(1).values, x[:, 4], threshold))
    export_model(model, torch.rand(2, 5), tmp_path, ["onnx"])
    boxes = torch.tensor([[0, 0, 1, 10, 2.0], [0, 0, 1, 10 * threshold, 1]])
    assert load_runner(tmp_path)(boxes.numpy())[0].tolist() == model(boxes).tolist()


@pytest.mark.slow
def test_with_dynamic_input_axes(tmp_path):
    torch.manual_seed(0)
    model, x = Detector(), torch.randn(1, 3, 20, 6)
    export_model(model, torch.randn(1, 3, 12, 12), tmp_path, dynamic_axes=[2, 3])
    assert load_runner(tmp_path)(x.numpy())[1].tolist() == model(x)["indices"].tolist()
