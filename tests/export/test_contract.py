"""The contract of every architecture on every target. Registering a model or target adds it here."""

import shutil

import pytest
import torch
from drawn_photos import draw_photo
from small_models import Block, Function
from tiny_presets import get_tiny_preset

from tumamba.export import ExportError, export_model
from tumamba.export.targets.base import get_writer_class
from tumamba.models import build
from tumamba.models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint
from tumamba.models.presets import PRESETS
from tumamba.runtimes import Segmenter
from tumamba.runtimes.bundle.check import MAX_TOLERANCE
from tumamba.runtimes.bundle.manifest import get_verified_artifact_path, read_manifest
from tumamba.runtimes.runner import TARGETS, load_runner
from tumamba.scan import chunk_scan
from tumamba.scan.lowerings import LOWERINGS
from tumamba.scan.lowerings.chunked import scan_in_chunks
from tumamba.scan.lowerings.matmul import scan_with_matmuls
from tumamba.scan.standins.mamba2 import Mamba2
from tumamba.scan.standins.mamba3 import Mamba3


def scan_with_zero_output(u, *parameters):
    return u * 0, scan_in_chunks(u, *parameters)[1]


def scan_in_reverse(u, delta, A, B, C):
    y, last_state = scan_in_chunks(u.flip(-1), delta.flip(-1), A, B.flip(-1), C.flip(-1))
    return y.flip(-1), last_state


def scan_without_carry(u, delta, A, B, C):
    halves = zip(*(x.chunk(2, -1) for x in (u, delta, B, C)), strict=True)
    (first, _), (second, last_state) = (scan_in_chunks(u, delta, A, B, C) for u, delta, B, C in halves)
    return torch.cat([first, second], -1), last_state


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name != "onnx")) for name in TARGETS])
def target(request):
    if not get_writer_class(request.param).can_write():
        pytest.skip(f"the {request.param} extra is not installed")
    return request.param


def build_untrained(arch):
    torch.manual_seed(0)
    return build(get_tiny_preset(arch)), torch.zeros(1, 3, 64, 64)


def load_bundled():
    net = load_checkpoint(BUNDLED_CHECKPOINT)
    return net, torch.zeros(1, 3, net.config.size, net.config.size)


@pytest.mark.parametrize("arch", PRESETS)
def test_architecture_exports(tmp_path, arch, target):
    export_model(*build_untrained(arch), tmp_path, [target])
    manifest = read_manifest(tmp_path)
    (artifact,) = manifest.artifacts
    path = get_verified_artifact_path(tmp_path, artifact)
    assert (manifest.task, path.name) == ("tongue", f"model.fp32{TARGETS[target].suffix}")
    assert artifact.verification.error < 1e-4
    assert bool(artifact.verification.scans) == arch.startswith("tumamba")
    if artifact.latency:
        photo, _ = draw_photo(90, 70)
        assert Segmenter(path)(photo).mask.shape == (70, 90)


@pytest.mark.parametrize("faulty_scan", [scan_with_zero_output, scan_in_reverse, scan_without_carry])
def test_faulty_scan_hidden_by_skip_connection_fails(tmp_path, monkeypatch, target, faulty_scan):
    for name in LOWERINGS:
        monkeypatch.setitem(LOWERINGS, name, faulty_scan)
    torch.manual_seed(0)
    with pytest.raises(ExportError, match=r"The scan in .* is wrong"):
        export_model(Block(), torch.randn(1, 4, 6), tmp_path, [target])
    assert not list(tmp_path.iterdir())


def chunk_scan_without_initial_states(x, dt, log_decay, B, C, _initial_states):
    return scan_with_matmuls(x, dt, log_decay, B, C)


def chunk_scan_without_carry(x, dt, log_decay, B, C, initial_states):
    first, second = zip(*(tensor.chunk(2, 1) for tensor in (x, dt, log_decay, B, C)), strict=True)
    (y_first, _), (y_second, states) = scan_with_matmuls(*first, initial_states), scan_with_matmuls(*second)
    return torch.cat([y_first, y_second], 1), states


def chunk_scan_with_zero_states(*inputs):
    y, states = scan_with_matmuls(*inputs)
    return y, states * 0


def run_hidden_chunk_scan(x):
    """A Mamba-2 scan whose results are too small for the output comparison to see."""
    states = x[:, :3].permute(0, 2, 3, 1)
    y, states = chunk_scan(
        x, x[..., 0], -torch.ones(2), x[:, :, :1, :3], x[:, :, 1:, 1:], initial_states=states,
        dt_softplus=True, return_final_states=True,
    )  # fmt: skip
    return x + 1e-12 * (y + states.sum(3)[:, None])


@pytest.mark.parametrize(
    "faulty_scan",
    [None, chunk_scan_without_initial_states, chunk_scan_without_carry, chunk_scan_with_zero_states],
)
def test_chunk_scan_is_verified_alone(tmp_path, monkeypatch, target, faulty_scan):
    arguments = Function(run_hidden_chunk_scan), torch.randn(1, 6, 2, 4), tmp_path, [target]
    if faulty_scan is None:
        (scan,) = export_model(*arguments).artifacts[0].verification.scans
        assert (scan.lowering, scan.shape) == ("matmul", (1, 1, 8, 6, 3))
        return
    monkeypatch.setitem(LOWERINGS, "matmul", faulty_scan)
    with pytest.raises(ExportError, match=r"The scan in .* lowered as matmul, is wrong"):
        export_model(*arguments)


@pytest.mark.parametrize("layer_class", [Mamba2, Mamba3])
def test_layer_exports(tmp_path, target, layer_class):
    torch.manual_seed(0)
    layer = layer_class(8, d_state=8, headdim=4, ngroups=2)
    (artifact,) = export_model(layer, torch.randn(2, 75, 8), tmp_path, [target]).artifacts
    assert [scan.lowering for scan in artifact.verification.scans] == ["matmul"]


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 8)

    def forward(self, tokens, gain):
        scores = self.embedding(tokens) * gain
        return scores, scores.argmax(2), scores > 0


def test_integer_inputs_and_outputs(tmp_path, target):
    model, tokens = Tagger(), torch.arange(0, 48, 4)[None]
    manifest = export_model(model, tokens, tmp_path, [target], ["fp32", "fp16"], forward_kwargs={"gain": 2})
    assert [spec.dtype for spec in manifest.inputs + manifest.outputs] == [
        "int64",
        "float32",
        "int64",
        "int64",
    ]
    if manifest.artifacts[0].latency:
        for actual, expected in zip(
            load_runner(tmp_path)(tokens.numpy() + 1), model(tokens + 1, 2), strict=True
        ):
            torch.testing.assert_close(
                torch.tensor(actual), expected if expected.is_floating_point() else expected.long()
            )


@pytest.mark.parametrize("faulty_scan", [scan_with_zero_output, scan_in_reverse, scan_without_carry])
@pytest.mark.slow
def test_faulty_scan_in_untrained_tumamba_fails(tmp_path, monkeypatch, faulty_scan):
    monkeypatch.setitem(LOWERINGS, "chunked", faulty_scan)
    with pytest.raises(ExportError, match=r"The scan in body.attention.* is wrong"):
        export_model(*build_untrained("tumamba-mobile"), tmp_path, ["onnx"], lowering="chunked")


def test_failed_target_keeps_other_artifacts(tmp_path, monkeypatch):
    monkeypatch.setattr(get_writer_class("coreml"), "can_write", lambda *_: False)
    with pytest.raises(ExportError, match=r"pip install '\.\[coreml\]'"):
        export_model(torch.nn.Conv1d(4, 4, 1), torch.randn(1, 4, 6), tmp_path, ["coreml", "onnx"])
    assert [artifact.file for artifact in read_manifest(tmp_path).artifacts] == ["model.fp32.onnx"]


@pytest.fixture
def photos(tmp_path, shared_data):
    """Real photos: on drawings the logits are near the threshold, so int8 fails its gate."""
    for kind in ("images", "masks"):
        (tmp_path / "set" / kind).mkdir(parents=True)
        for file in (shared_data / "closeup" / kind).glob("[01]*"):
            shutil.copyfile(file, tmp_path / "set" / kind / file.name)
    return tmp_path / "set"


@pytest.mark.slow
def test_bundled_model_in_every_precision(tmp_path, target, photos):
    drops = {"fp32": 0.01, "fp16": 0.05, "int8": 0.3}
    manifest = export_model(*load_bundled(), tmp_path / "bundle", [target], list(drops), photos)
    fp32, fp16, int8 = manifest.artifacts
    assert fp16.size_bytes < 0.6 * fp32.size_bytes
    assert int8.verification.mask_agreement >= 99
    assert manifest.miou > 97
    for artifact in manifest.artifacts:
        assert artifact.tolerance <= MAX_TOLERANCE
        if artifact.latency:
            assert manifest.miou - artifact.miou < drops[artifact.precision]


@pytest.mark.slow
def test_loss_above_max_drop_fails(tmp_path, photos):
    with pytest.raises(ExportError, match="loses more than `max_drop=-1`"):
        export_model(
            *load_bundled(), tmp_path / "bundle", ["onnx"], data=photos, lowering="scan", max_drop=-1
        )
