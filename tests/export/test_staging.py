"""Exporting into an existing bundle."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from small_models import export_onnx
from torch import nn
from typer.testing import CliRunner

from tumamba.cli import app
from tumamba.export import staging
from tumamba.export.targets.onnx.writer import OnnxWriter
from tumamba.runtimes.bench.results import Results, Row
from tumamba.runtimes.bundle.check import read_device_check
from tumamba.runtimes.bundle.manifest import read_manifest, to_json
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runner import load_runner
from tumamba.runtimes.utils.locking import DirectoryLockedError, lock_directory

MODEL, OTHER_MODEL = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_precisions(bundle):
    return [artifact.precision for artifact in read_manifest(bundle).artifacts]


def edit_manifest(bundle, edit):
    fields = json.loads((bundle / "manifest.json").read_text())
    edit(fields)
    (bundle / "manifest.json").write_text(json.dumps(fields))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    (artifact,) = export_onnx(MODEL, directory).artifacts
    fields = {"device": "phone", "model": "Conv1d", "runtime": "onnx", "backend": "cpu", "status": "ok"}
    row = Row(file=artifact.file, sha256=artifact.sha256, **fields)
    (directory / "bench.json").write_bytes(to_json(Results(rows=[row])))
    (directory / "notes.txt").write_text("user file")
    return directory


@pytest.fixture
def bundle(template, tmp_path):
    return Path(shutil.copytree(template, tmp_path / "bundle"))


def test_same_model_adds_artifacts_and_keeps_check_input(bundle):
    before = read_files(bundle)
    export_onnx(MODEL, bundle, precisions=["fp16"], pixel_range=(0, 255))
    after = read_files(bundle)
    assert list_precisions(bundle) == ["fp32", "fp16"]
    assert {name for name in before if before[name] != after[name]} == {"manifest.json", "report.html"}
    assert b"model.fp16.onnx" in after["report.html"]


@pytest.mark.parametrize(
    ("module", "options", "difference"),
    [
        (OTHER_MODEL, {}, "weights"),
        (MODEL, {"shape": (1, 4, 30)}, "shapes"),
        (MODEL, {"std": [2]}, "normaliz"),
    ],
)
def test_other_model_requires_overwrite(bundle, module, options, difference):
    before = read_files(bundle)
    removal = r"`overwrite=True` to remove model.fp32.onnx, and their device results \(1\)"
    with pytest.raises(TumambaError, match=f"{difference}.*{removal}"):
        export_onnx(module, bundle, **options)
    assert read_files(bundle) == before


def test_overwrite_lists_removed_files_and_keeps_user_files(bundle):
    before, lines = read_files(bundle), []
    export_onnx(OTHER_MODEL, bundle, precisions=["fp16"], overwrite=True, progress=lines.append)
    after = read_files(bundle)
    assert list_precisions(bundle) == ["fp16"]
    assert before.keys() - after.keys() == {"model.fp32.onnx"}
    assert "Removed the previous model: model.fp32.onnx" in lines[-1]
    assert all(after[name] == before[name] for name in ("notes.txt", "bench.json"))


def test_released_bundle_is_identified_by_check_tensors(bundle):
    (bundle / "check.scale0.bin").unlink()
    edit_manifest(bundle, lambda fields: (fields["check"].pop("scales"), fields.update(source_sha256="0")))
    with pytest.raises(TumambaError, match="other weights"):
        export_onnx(OTHER_MODEL, bundle)
    export_onnx(MODEL, bundle, precisions=["fp16"])
    assert list_precisions(bundle) == ["fp32", "fp16"]


def test_command_records_missing_weights(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\ndef Net(): return nn.Conv1d(4, 2, 1)\n")
    torch.save(nn.Conv1d(4, 2, 1).state_dict(), tmp_path / "best.pth")
    bundle = tmp_path / "bundle"
    command = ["export", f"{tmp_path / 'net.py'}:Net", "--input-shape", "1,4,8", "--to", "onnx"]
    command += ["--out", str(bundle), "--verbose"]
    assert CliRunner().invoke(app, [*command, "--weights", str(tmp_path / "best.pth")]).exit_code == 0
    assert "--overwrite to remove" in str(CliRunner().invoke(app, command).exception)
    assert read_manifest(bundle).weights_given is True
    assert CliRunner().invoke(app, [*command, "--overwrite"]).exit_code == 0
    assert read_manifest(bundle).weights_given is False


def test_support_directory_is_kept_replaced_and_never_overwritten_if_edited(bundle, tmp_path, monkeypatch):
    source, library = tmp_path / "package", bundle / "kernels" / "library.so"
    source.mkdir()

    def export_with_library(content, **options):
        (source / "library.so").write_text(content or "")
        directories = {"kernels": source} if content else {}
        monkeypatch.setattr(OnnxWriter, "get_support_directories", lambda _: directories)
        manifest = export_onnx(MODEL, bundle, **options)
        return list(manifest.support_directories), library.read_text()

    assert export_with_library("version 1") == (["kernels"], "version 1")
    assert export_with_library(None, precisions=["fp16"]) == (["kernels"], "version 1")
    assert export_with_library("version 2") == (["kernels"], "version 2")
    library.write_text("edited")
    assert export_with_library("version 3", shape=(1, 4, 9), overwrite=True) == ([], "edited")


def test_locked_bundle_is_refused(bundle):
    with lock_directory(bundle), pytest.raises(DirectoryLockedError):
        export_onnx(MODEL, bundle)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
@pytest.mark.parametrize("phase", ["writing", "moving"])
def test_interrupted_export_preserves_bundle(bundle, monkeypatch, error, phase):
    before, rename = read_files(bundle), Path.rename

    def raise_error(*_):
        raise error

    def rename_except_manifest(source, destination):
        if source.name == "manifest.json" and source.parent.name.startswith(".staging"):
            raise error
        return rename(source, destination)

    if phase == "writing":
        monkeypatch.setattr(OnnxWriter, "get_min_runtime", raise_error)
    else:
        monkeypatch.setattr(Path, "rename", rename_except_manifest)
    with pytest.raises(type(error)):
        export_onnx(OTHER_MODEL, bundle, overwrite=True)
    assert read_files(bundle) == before


def test_commit_killed_at_any_move_is_completed_by_next_export(bundle, tmp_path, monkeypatch):
    snapshots = []

    def move_and_snapshot(moves):
        for source, destination in moves:
            snapshots.append(Path(shutil.copytree(bundle, tmp_path / f"killed{len(snapshots)}")))
            source.rename(destination)

    with monkeypatch.context() as patch:
        patch.setattr(staging, "_move_all", move_and_snapshot)
        expected = export_onnx(OTHER_MODEL, bundle, overwrite=True)
    assert len(snapshots) > 8
    for snapshot in snapshots:
        (snapshot / ".staging-uncommitted").mkdir()
        with staging.open_staging(snapshot):
            pass
        assert not list(snapshot.glob(".*"))
        assert read_manifest(snapshot) == expected
        check = read_device_check(snapshot, expected, expected.artifacts[0])
        assert check.compute_error(load_runner(snapshot)(*check.inputs)) < 1e-5


def test_edited_artifact_is_not_replaced(bundle):
    (bundle / "model.fp32.onnx").write_text("edited")
    before = read_files(bundle)
    with pytest.raises(TumambaError, match="Refusing to overwrite"):
        export_onnx(MODEL, bundle, overwrite=True)
    assert read_files(bundle) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.update(format_version=2), "Upgrade tumamba"),
        (lambda fields: fields["artifacts"][0].update(file="../model.fp32.onnx"), "inside the bundle"),
        (lambda fields: fields["artifacts"][0].update(sha256="0"), "hash"),
        (lambda fields: fields.pop("inputs"), "damaged"),
    ],
)
def test_invalid_manifest_error(bundle, edit, message):
    edit_manifest(bundle, edit)
    with pytest.raises(TumambaError, match=message):
        load_runner(bundle)
