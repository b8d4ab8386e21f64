import pytest
from bench_bundles import write_bundle
from typer.testing import CliRunner

from tumamba.cli import app
from tumamba.runtimes.bench.profiling.tree import MAX_LINE_COUNT, build_profile_tree
from tumamba.runtimes.bench.store import read_bundle_results


def run_profile(bundle):
    result = CliRunner().invoke(
        app, ["bench", str(bundle), "--profile", "--threads", "1", "--seconds", "0.02"]
    )
    assert result.exit_code == 0, result.output
    return result.output


def test_tree_sums_sorts_and_omits_single_child_containers():
    lines = build_profile_tree(
        {"head": 2, "body.net.a": 1, "body.net.b.conv": 4, "body.net": 3, "tiny": 1e-9}
    )
    assert [(line.module, line.depth, line.ms) for line in lines] == [
        ("body.net", 0, 8),
        ("body.net.b.conv", 1, 4),
        ("body.net.a", 1, 1),
        ("head", 0, 2),
    ]
    assert lines[0].share == pytest.approx(0.8)
    assert len(build_profile_tree({f"layers.{index}": 1 for index in range(99)})) == MAX_LINE_COUNT
    assert build_profile_tree({"idle": 0}) == []


def test_file_without_module_names(tmp_path):
    output = run_profile(write_bundle(tmp_path / "bundle", ["model.fp32.onnx", "model.fp32.tflite"]))
    assert output.count("has no module names") == 2 and "Time by module" not in output


@pytest.mark.slow
def test_time_is_attributed_to_the_expensive_module(tmp_path):
    torch = pytest.importorskip("torch", reason="the device install cannot export")
    from tumamba.export import export_model
    from tumamba.runtimes.bench.profiling.onnx import profile_modules
    from tumamba.runtimes.runners.onnx import CPU_PROVIDER
    from tumamba.scan import selective_scan

    class Scan(torch.nn.Module):
        def forward(self, x):
            u = x.flatten(2)[..., :16]
            return selective_scan(u, u.clamp(0.1, 1.0), -torch.ones(8, 4), u[:, :4], u[:, 4:])

    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.stem, model.heavy = torch.nn.Conv2d(3, 64, 1), torch.nn.Conv2d(64, 64, 9, padding=4)
    model.activation = torch.nn.ReLU()
    model.head, model.mixer = torch.nn.Conv2d(64, 8, 1), Scan()
    example = torch.rand(1, 3, 32, 32)
    export_model(model.eval(), example, tmp_path, ["onnx", "litert"], ["fp32", "fp16"])

    output = run_profile(tmp_path)
    profiles = [row.profile for row in read_bundle_results(tmp_path).rows if row.profile]
    assert len(profiles) == output.count("Time by module") == 4
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count(">heavy</span>") == 4
    profiles.append(profile_modules(tmp_path / "model.fp32.onnx", CPU_PROVIDER, 1, [example.numpy()], 5))
    for profile in profiles:
        # `heavy` has over 300 times the multiply-adds of any other module.
        assert {"stem", "head", "mixer"} <= profile.keys() and max(profile, key=profile.get) == "heavy"
