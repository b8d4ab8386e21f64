"""A writer, a runner and one registry entry are all that export, doctor and bench need of a new target."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
from toy_target import ToyRunner
from typer.testing import CliRunner

from tumamba.cli import app
from tumamba.export import export_model
from tumamba.export.targets.base import ArtifactExecutor, ExecutionMethod, LoadedArtifact, Writer
from tumamba.runtimes.bundle.manifest import to_json
from tumamba.runtimes.runner import TARGETS, Target


class ToyWriter(Writer):
    required_module = "numpy"

    def write_fp32(self, path):
        feature_count = self.info.inputs[0].shape[1]
        points = torch.cat([torch.zeros(1, feature_count), torch.eye(feature_count)])
        values = np.concatenate([self.lowered(point[None])[0].detach().numpy() for point in points])
        with path.open("wb") as stream:
            np.savez(stream, weight=values[1:] - values[0], bias=values[0], info=to_json(self.info))

    def load_artifact(self, path, precision):
        runner = ToyRunner(path)
        return LoadedArtifact([ArtifactExecutor(ExecutionMethod.NATIVE, runner.runtime, runner)])

    def get_min_runtime(self, path):
        return ToyRunner.runtime


def run_json_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_registered_target_works_in_export_doctor_and_bench(tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "toy", Target("toy", ".toy", "NCHW", "toy_target:ToyRunner"))
    monkeypatch.setitem(sys.modules, "tumamba.export.targets.toy.writer", SimpleNamespace(WRITER=ToyWriter))

    (artifact,) = export_model(torch.nn.Linear(4, 3), torch.randn(1, 4), tmp_path, ["toy"]).artifacts
    assert (artifact.file, artifact.verification.runtime) == ("model.fp32.toy", ToyRunner.runtime)

    capabilities = {entry["name"]: entry["works"] for entry in run_json_command("doctor")["capabilities"]}
    assert capabilities["export toy"] and capabilities["run and time toy"]

    (row,) = run_json_command("bench", tmp_path, "--threads", 1, "--seconds", 0.05)["rows"]
    assert (row["file"], row["runtime"], row["status"]) == ("model.fp32.toy", "toy", "ok")
    assert "model.fp32.toy" in (tmp_path / "report.html").read_text()
