import json
import re
import shutil

import pytest
import torch
from training_runs import TINY_OPTIONS, assert_runs_equal, interrupt_at_step, write_dataset

from tumamba.cli.train import train
from tumamba.models.checkpoint import load_checkpoint, save_checkpoint
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.splits import compute_photo_digest
from tumamba.train import loop
from tumamba.train.batches import Batch
from tumamba.train.distillation import Prediction, compute_training_loss
from tumamba.train.options import TrainingOptions
from tumamba.train.recipes import Recipe


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("initial")
    train([write_dataset(directory / "original")], directory / "run", epochs=1, **TINY_OPTIONS)
    return directory / "run"


@pytest.fixture
def finetune(initial_run, tmp_path):
    data = write_dataset(tmp_path / "data")

    def run_finetuning(name="run", init=initial_run / "best.safetensors", **options):
        train([data], tmp_path / name, init=str(init), **{"epochs": 1, "batch": 4} | options)
        return tmp_path / name

    return run_finetuning


def compute_used_digests(run):
    split = json.loads((run / "split.json").read_text())
    return {compute_photo_digest(path) for path in split["train"] + split["val"]}


def test_finetuning_updates_weights_but_not_statistics(finetune, initial_run):
    initial = load_checkpoint(initial_run / "best.safetensors")
    tuned = load_checkpoint(finetune() / "last.safetensors")
    assert tuned.config == initial.config
    max_change = max(
        (a - b).abs().max() for a, b in zip(tuned.parameters(), initial.parameters(), strict=True)
    )
    assert 0 < max_change < 0.01
    torch.testing.assert_close(dict(tuned.named_buffers()), dict(initial.named_buffers()))


def test_incompatible_options_are_rejected(initial_run):
    with pytest.raises(TumambaError, match="model to fine-tune has size=64"):
        TrainingOptions(size=96, init=str(initial_run / "best.safetensors")).resolve_settings()
    with pytest.raises(TumambaError, match="needs a trained model"):
        TrainingOptions(recipe="finetune").resolve_settings()


@pytest.mark.parametrize(("final_miou", "best_miou"), [(80.0, 90.0), (90.3, 90.0), (95.0, 95.0)])
def test_initial_model_is_candidate_for_best(
    final_miou, best_miou, finetune, initial_run, monkeypatch, capsys
):
    validate_network, scores = loop.validate_network, iter([90.0, final_miou])
    monkeypatch.setattr(loop, "validate_network", lambda *x: (next(scores), validate_network(*x)[1]))
    run = finetune()
    expected = run / "last.safetensors" if best_miou > 90 else initial_run / "best.safetensors"
    actual_weights = load_checkpoint(run / "best.safetensors").state_dict()
    torch.testing.assert_close(actual_weights, load_checkpoint(expected).state_dict(), rtol=0, atol=0)
    assert f"val mIoU 90.00 before, {best_miou:.2f} after" in capsys.readouterr().out


def test_digests_are_inherited_and_contain_no_paths(finetune, initial_run):
    run = finetune()
    expected = compute_used_digests(initial_run) | compute_used_digests(run)
    assert len(expected) == 18
    for name in ("best", "last"):
        assert set(TorchRunner(run / f"{name}.safetensors").info.training_digests) == expected
        assert not re.search(rb"\.png|images", (run / f"{name}.safetensors").read_bytes())


def test_unknown_training_photos_stay_unknown(finetune, initial_run, tmp_path):
    net = load_checkpoint(initial_run / "best.safetensors")
    net.training_digests = []
    save_checkpoint(net, tmp_path / "unknown.safetensors")
    run = finetune(init=tmp_path / "unknown.safetensors")
    assert load_checkpoint(run / "best.safetensors").training_digests == []


@pytest.mark.parametrize("step", [1, 3])
def test_resume_needs_no_initial_checkpoint(step, finetune, initial_run, tmp_path, monkeypatch):
    init = tmp_path / "initial.safetensors"
    shutil.copy(initial_run / "best.safetensors", init)
    expected = finetune("complete", init, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, step)
        finetune("resumed", init, epochs=2)
    init.unlink()
    assert_runs_equal(finetune("resumed", init, epochs=2, resume=True), expected)


def test_distillation_applies_only_to_heavily_augmented_images():
    logits, features = torch.zeros(2, 1, 4, 4, requires_grad=True), torch.ones(2, 2, 2, 2, requires_grad=True)
    teacher = Prediction(
        [torch.full((2, 1, 4, 4), 5.0)], [torch.eye(2)[0].view(1, 2, 1, 1).expand(2, 2, 2, 2)]
    )
    batch = Batch(torch.empty(0), torch.zeros(2, 2, 8, 8, dtype=torch.uint8), torch.tensor([True, False]))
    recipe = Recipe(distillation_weight=1.0, feature_weight=1.0)
    compute_training_loss(Prediction([logits], [features]), teacher, batch, recipe).backward()
    # The teacher predicts a tongue everywhere, and the labels have none.
    assert (logits.grad[0] < 0).all() and (logits.grad[1] > 0).all()
    assert (features.grad[0, 0] < 0).all() and not features.grad[1].any()
