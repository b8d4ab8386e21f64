import os
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from drawn_photos import draw_photo
from PIL import Image
from tiny_presets import get_tiny_preset
from training_runs import (
    TINY_FLAGS,
    TINY_OPTIONS,
    assert_runs_equal,
    interrupt_at_step,
    read_files,
    write_dataset,
)

from tumamba.cli.train import train
from tumamba.models import build
from tumamba.models.checkpoint import load_checkpoint, read_tensors
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes import Segmenter
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.utils.locking import lock_directory
from tumamba.train import loop, trainer
from tumamba.train.losses import compute_segmentation_loss
from tumamba.train.options import TrainingOptions
from tumamba.train.recipes import RECIPES


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data")


def read_best_miou(run):
    return np.genfromtxt(run / "history.csv", delimiter=",", names=True)["val_miou"].max()


def test_training_converges_and_writes_run_files(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(loop, "MAX_VALIDATIONS", 3)
    run = tmp_path / "run [red]"
    train([data], run, epochs=20, lr=0.02, **TINY_OPTIONS)
    photo, expected = draw_photo(200, 150, left=0.33)
    actual = Segmenter(TorchRunner(run / "best.safetensors"))(photo).mask
    assert (actual & expected).sum() / (actual | expected).sum() > 0.85
    images, tables = {"augmented.png", "curves.png", "overlays.png"}, {"history.csv", "split.json"}
    weights = {f"{name}.safetensors" for name in ("best", "last", "state")}
    assert {file.name for file in run.iterdir()} == images | tables | weights
    assert f"tumamba export '{run / 'best.safetensors'}'" in capsys.readouterr().out


def test_resume_matches_uninterrupted_run(data, tmp_path, monkeypatch):
    train([data], tmp_path / "complete", epochs=2, **TINY_OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, 7)
        train([data], tmp_path / "resumed", epochs=2, resume=True, **TINY_OPTIONS)
    with pytest.raises(TumambaError, match="epochs=3"):
        train([data], tmp_path / "resumed", epochs=3, resume=True)
    with pytest.raises(TumambaError, match="photos or masks differ"):
        train([write_dataset(tmp_path / "other", 9)], tmp_path / "resumed", resume=True)
    train([data], tmp_path / "resumed", resume=True)
    assert_runs_equal(tmp_path / "resumed", tmp_path / "complete")


def test_overwrite_replaces_run_only_at_first_checkpoint(data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train([data], run, epochs=1, **TINY_OPTIONS)
    (run / "notes.txt").write_text("user file")
    original_files = read_files(run)
    with pytest.raises(TumambaError, match="previous run"):
        train([data], run, epochs=1, **TINY_OPTIONS)
    with pytest.raises(TumambaError):
        train([tmp_path / "missing"], run, overwrite=True, **TINY_OPTIONS)
    with pytest.raises(TumambaError, match="NaN"):
        train([data], run, init=str(run / "best.safetensors"), lr=1e30, batch=2, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, 2)
        train([data], run, epochs=1, overwrite=True, **TINY_OPTIONS)
    assert read_files(run) == original_files

    (run / f".{'0' * 32}.partial").touch()
    train([data], run, epochs=1, seed=1, overwrite=True, **TINY_OPTIONS)
    new_files = read_files(run)
    assert new_files.keys() == original_files.keys()
    assert {name for name in new_files if new_files[name] == original_files[name]} <= {
        "notes.txt",
        "split.json",
        "overlays.png",
    }


def test_locked_output_directory_is_rejected(data, tmp_path):
    with lock_directory(tmp_path / "run"), pytest.raises(TumambaError, match="locked"):
        train([data], tmp_path / "run", epochs=1, overwrite=True, **TINY_OPTIONS)
    assert not (tmp_path / "run").exists()


def test_nan_loss_keeps_last_finite_checkpoint(data, tmp_path, monkeypatch):
    compute_loss, factors = trainer.compute_training_loss, iter([1] * 6 + [torch.nan])
    monkeypatch.setattr(trainer, "compute_training_loss", lambda *x: compute_loss(*x) * next(factors))
    with pytest.raises(TumambaError, match="NaN at step 7"):
        train([data], tmp_path / "run", epochs=3, **TINY_OPTIONS)
    for name in ("best", "last", "state"):
        tensors, _ = read_tensors(tmp_path / "run" / f"{name}.safetensors")
        assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize(("recipe", "fit"), [("tumamba", "letterbox"), ("papu-tonseg", "stretch")])
def test_paper_recipe_sets_fit(recipe, fit, data, tmp_path):
    train([data], tmp_path / "run", recipe=recipe, epochs=1, **TINY_OPTIONS)
    assert load_checkpoint(tmp_path / "run" / "best.safetensors").config.fit == fit


def test_data_summary_precedes_training(data, tmp_path, capsys):
    (tmp_path / "no_tongue").mkdir()
    Image.new("RGB", (50, 80), "green").save(tmp_path / "no_tongue" / "wall.jpg")
    train([data, tmp_path / "no_tongue"], tmp_path / "run", epochs=1, **TINY_OPTIONS)
    summary = capsys.readouterr().out.partition("epoch 1")[0]
    assert "with no tongue" in summary
    assert "Training on 9 photos and validating on 1; 3 test photos" in summary


def test_switch_parsing():
    options = TrainingOptions("tumamba", 256, ("mamba=False", "order=parallel"), rate=0.5)
    config, recipe = options.resolve_settings()
    assert (config.size, config.mamba, config.order) == (256, False, "parallel")
    assert recipe == replace(RECIPES["default"], rate=0.5)
    assert TrainingOptions(switches=("encoder=resnet18",)).resolve_settings()[0].encoder_widths == ()
    for switch in ("color=red", "mamba=maybe", "mamba", "widths=a,b", "state=1.5", "order=sideways"):
        with pytest.raises(TumambaError):
            TrainingOptions(switches=(switch,)).resolve_settings()


def test_fp16_autocast_gives_finite_gradients():
    net = build(get_tiny_preset("tumamba"))
    with torch.autocast("cpu", torch.float16):
        maps = net(torch.rand(2, 3, 64, 64) * 255)
    labels = torch.zeros(2, 2, 64, 64, dtype=torch.uint8)
    compute_segmentation_loss(maps, labels, RECIPES["default"]).mean().backward()
    assert maps[0].dtype == torch.float16
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


@pytest.mark.cuda
def test_gpu_training_uses_mixed_precision(data, tmp_path):
    train([data], tmp_path / "run", epochs=20, lr=0.02, **TINY_OPTIONS)
    assert loop.create_accelerator().mixed_precision in ("bf16", "fp16")
    assert read_best_miou(tmp_path / "run") > 85


@pytest.mark.slow
def test_resume_after_sigkill(data, tmp_path, tumamba):
    arguments, cpu_only = (
        ["train", data, "--epochs=4", *TINY_FLAGS],
        {**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert tumamba(*arguments, "--out=complete", env=cpu_only).returncode == 0
    command = [sys.executable, "-m", "tumamba", *arguments, "--out=resumed"]
    with subprocess.Popen(command, cwd=tmp_path, env=cpu_only) as process:
        while process.poll() is None and not (tmp_path / "resumed" / "history.csv").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    assert tumamba(*arguments, "--out=resumed", "--resume", env=cpu_only).returncode == 0
    assert_runs_equal(tmp_path / "resumed", tmp_path / "complete")


def test_moving_average_follows_replaced_buffers():
    net = torch.nn.BatchNorm2d(2)
    average = trainer.MovingAverage(net, decay=0.5)
    net.running_var = torch.full((2,), 5.0)
    average.update(step=100)
    assert average.net.running_var.tolist() == [3.0, 3.0]


@pytest.mark.slow
def test_distributed_training_on_loopback(data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = ["train", data, "--out=run", "--epochs=12", "--lr=0.02", *TINY_FLAGS, "--batch=4"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", *launcher, "-m", "tumamba", *arguments]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on 2 x cpu") == result.stdout.count("Best:") == 1
    assert read_best_miou(tmp_path / "run") > 80
