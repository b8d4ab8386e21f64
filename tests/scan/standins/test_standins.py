"""`mamba_standins`: imports, errors, rerouting and restoration."""

import builtins
import re
import runpy
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import upstream
from torch import nn
from torch.testing import assert_close

from tumamba.scan import selective_scan
from tumamba.scan.standins import UncoveredKernelError, layers, mamba_standins, packages, register_shim

PATTERNS = Path(__file__).parents[2] / "helpers" / "foreign" / "patterns.py"


@pytest.fixture
def patterns():
    with mamba_standins():
        yield SimpleNamespace(**runpy.run_path(str(PATTERNS), run_name="patterns"))


def count_scans(module, x):
    graph = torch.export.export(module, (x,), strict=False).graph
    return len(graph.find_nodes(op="call_function", target=torch.ops.tumamba.scan.default))


def scan_four_directions(x):
    rows, columns = x.flatten(2), x.mT.flatten(2)
    return torch.stack([rows, columns, rows.flip(2), columns.flip(2)], 1)


@pytest.mark.parametrize(("x_layout", "y_layout"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("directions", [2, 4])
def test_cross_scan_and_merge(patterns, directions, x_layout, y_layout):
    x, y = torch.randn(2, 3, 4, 6, requires_grad=True), torch.randn(2, directions, 3, 24)
    scanned = scan_four_directions(x)[:, :: 4 // directions]
    (merged,) = torch.autograd.grad(scanned, x, y)  # The merge is the scan's transpose.
    as_x = lambda t: t.detach().movedim(1, 3 if x_layout else 1).contiguous()  # noqa: E731
    as_y = lambda t: t.detach().movedim(3, 1 if y_layout else 3).contiguous()  # noqa: E731
    launch = partial(
        patterns.launch, shape=x.shape, directions=directions, x_layout=x_layout, y_layout=y_layout
    )
    assert_close(launch(as_x(x), as_y(y * 0)), as_y(scanned))
    assert_close(launch(as_x(x * 0), as_y(y), merge=1), as_x(merged))


@pytest.mark.parametrize("merge", [0, 1])
def test_modified_cross_scan_raises(patterns, merge):
    x = torch.randn(1, 2, 4, 4)
    with pytest.raises(UncoveredKernelError, match=r"shuffle.*not VMamba's cross-scan"):
        patterns.launch(x, scan_four_directions(x), x.shape, merge=merge, snake=1)


@pytest.mark.parametrize("kind", ["layer", "function", "triton", "profiler"])
def test_unsupported_kernel_error_location(patterns, kind):
    if kind == "profiler" and not type(patterns.flop_count).__module__.startswith("tumamba"):
        pytest.skip("fvcore is installed, so it has no shim")
    line = next(n for n, text in enumerate(PATTERNS.read_text().split("\n"), 1) if text.endswith(f"# {kind}"))
    module = "MambaLMHeadModel (1.layer" if kind == "layer" else "UnsupportedCalls (1"
    with pytest.raises(UncoveredKernelError, match=re.escape(f"in {module} at {PATTERNS}:{line}),")):
        patterns.create_unsupported_model(kind)(torch.ones(4))


def test_cuda_devices_map_to_cpu(patterns):
    x = torch.ones(2)
    tensors = [x.cuda(0), x.to("cuda"), x.to(0, torch.half), x.to(device=torch.device("cuda:1"))]
    tensors += [torch.tensor([1.0], device="cuda"), x.type(torch.cuda.FloatTensor), torch.cuda.LongTensor(2)]
    tensors += [nn.Linear(2, 2, device="cuda").cuda().to("cuda").weight, torch.compile(torch.relu)(x)]
    assert torch.cuda.is_available()
    torch.cuda.synchronize()
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


def test_is_cuda_depends_on_imported_kernels():
    with mamba_standins():
        for imports, expected in (("", False), ("from causal_conv1d import causal_conv1d_fn", True)):
            names = {"__name__": "model", "x": torch.ones(1)}
            exec(f"{imports}\nanswer = x.is_cuda", names)
            assert names["answer"] is expected


def test_nested_contexts_restore_state(monkeypatch):
    def get_global_state():
        prefixes = ("mamba_ssm", "selective_scan", "causal_conv1d", "fvcore", "timm.models.layers.")
        modules = {name: module for name, module in sys.modules.items() if name.startswith(prefixes)}
        patched = [dict(vars(owner)) for owner in (torch.Tensor, torch.cuda.device)]
        functions = (
            builtins.__import__,
            torch.load,
            torch.compile,
            torch.cuda.FloatTensor,
            torch.cuda.set_device,
        )
        return (
            modules,
            patched,
            functions,
            [*sys.meta_path],
            [*sys.path],
            torch._C._len_torch_function_stack(),
        )

    import_module("timm")
    monkeypatch.setitem(sys.modules, "causal_conv1d", real := ModuleType("causal_conv1d"))
    before = get_global_state()
    with pytest.raises(ZeroDivisionError), mamba_standins():
        with mamba_standins(nn.Identity()):
            runpy.run_path(str(PATTERNS), run_name="patterns")
        assert import_module("causal_conv1d") is not real
        assert not type(sys.modules.get("triton")).__module__.startswith("tumamba")
        sys.path.append("elsewhere")
        raise ZeroDivisionError
    assert get_global_state() == before


def test_runs_without_optional_packages():
    script = f"""
import runpy, sys, torch
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *a: None if name in ("mamba_ssm", "triton", "einops") else find(name, *a)
from tumamba.scan.standins import layers, mamba2, mamba_standins
with mamba_standins():
    patterns = runpy.run_path({str(PATTERNS)!r}, run_name="patterns")
    assert patterns["Mamba"] is layers.Mamba and patterns["Mamba2"] is mamba2.Mamba2
    for name in ("Tokens", "FourDirections"):
        patterns[name]()(torch.ones(1, 3, 8, 8))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PATTERNS.parent)


def test_reroute_upstream_layers():
    interface, simple = upstream.get_scan_interface(), upstream.get_module("modules.mamba_simple")
    block = upstream.get_module("modules.block")
    reference = block.Block(8, simple.Mamba, nn.Identity, block.RMSNorm, fused_add_norm=True)
    actual = layers.Block(8, layers.Mamba, nn.Identity, partial(nn.RMSNorm, eps=1e-5))
    actual.load_state_dict(reference.state_dict())
    x, before = torch.randn(2, 5, 8), [dict(vars(module)) for module in (interface, simple, block)]
    with mamba_standins(reference):
        assert_close(reference(x), actual(x))
        assert count_scans(reference, x) == 1
    assert [vars(module) for module in (interface, simple, block)] == before


LIVE_MODEL = """
class Function(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, *inputs):
        return extension.fwd(*inputs, None, None, False, 1)[0]

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.held, self.bound = scan, functools.partial(scan, D=None)

    def forward(self, x):
        inputs = x, x.abs(), -torch.ones(4, 4), x[:, None], x[:, None]
        return self.held(*inputs) + self.bound(*inputs) + helpers.renamed(*inputs) + Function.apply(*inputs)
"""


def test_reroute_model_bindings():
    real_scan, helpers = upstream.get_scan_interface().selective_scan_ref, ModuleType("helpers")
    helpers.renamed, extension = real_scan, ModuleType("selective_scan_cuda_core")
    names = {"torch": torch, "functools": import_module("functools"), "__name__": "model"}
    exec(LIVE_MODEL, names := {**names, "scan": real_scan, "helpers": helpers, "extension": extension})
    model, x = names["Model"](), torch.randn(1, 4, 6)
    with mamba_standins(model):
        assert_close(model(x), 4 * selective_scan(x, x.abs(), -torch.ones(4, 4), x, x))
        assert count_scans(model, x) == 4
    assert (model.held, model.bound.func, helpers.renamed) == (real_scan,) * 3
    assert names["extension"] is extension


def test_reroute_real_triton_kernel(patterns):
    triton = pytest.importorskip("triton")
    model, x = patterns.FourDirections(), torch.randn(1, 3, 8, 12)
    expected, names = model(x), patterns.launch.__globals__
    names["shuffle"] = triton.heuristics({})(triton.jit(names["shuffle"].fn))
    with mamba_standins(model):
        assert_close(model(x), expected)


CUDA_CHECKS = [
    "assert x.is_cuda",
    "assert (\n    x.dim() == 1\n    and x.is_cuda\n), 'needs a GPU'",
    "assert x.dim() == 1 and \\\n    x.is_cuda",
    "assert all(\n    t.is_cuda\n    for t in (x, x)\n)",
    "y = x; assert (\n    y\n    .is_cuda\n)",
    "if not x.is_cuda: raise RuntimeError",
    "if not (\n    x.is_cuda\n):\n    # No CPU path.\n    print()\n    raise RuntimeError",
    "if x.is_cuda == False:\n    raise RuntimeError",
    "if x.is_cuda:\n    pass\nelse:\n    raise RuntimeError",
    "torch._assert(x.is_cuda, 'needs a GPU')",
    "assert (\n    torch.cuda.is_available()\n)",
    "import selective_scan_cuda\nassert (\n    not x.is_cuda\n)",
    "on_gpu = x.is_cuda\nassert not on_gpu",
]


@pytest.mark.parametrize("source", CUDA_CHECKS)
def test_cuda_checks_pass_in_any_formatting(tmp_path, source):
    (path := tmp_path / "model.py").write_text(f"import torch\nx = torch.ones(1)\n{source}\npassed = True")
    with mamba_standins():
        assert runpy.run_path(str(path), run_name="model")["passed"]


def test_autocast_is_disabled():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    decorated = torch.autocast("cpu", torch.bfloat16)(layer.forward)
    with torch.autocast("cpu", torch.bfloat16):
        with mamba_standins(), torch.autocast("cpu", torch.bfloat16):
            assert layer(x).dtype == decorated(x).dtype == torch.float32
        assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["my_kernel_cuda", "my_kernels.ops.gate"])
def test_register_shim(monkeypatch, name):
    monkeypatch.setattr(packages, "_registered_modules", set())
    monkeypatch.setitem(packages.SHIMS, name, {})
    register_shim(name, forward=torch.neg)
    with mamba_standins():
        assert import_module(name).forward(torch.ones(1)) == -1
        with pytest.raises(UncoveredKernelError, match=f"{name}.backward"):
            import_module(name).backward()
    with pytest.raises(ModuleNotFoundError):
        import_module(name)


def test_ties_are_ordered_by_index():
    keys = torch.arange(64)[None] % 2
    expected = torch.cat([torch.arange(1, 64, 2), torch.arange(0, 64, 2)])[None]
    with mamba_standins():
        orders = [keys.sort(1, True).indices, torch.argsort(-keys, stable=False), keys.topk(64).indices]
    assert_close(orders, [expected] * 3)


def test_mamba2_source_is_imported_on_first_use():
    with mamba_standins():
        package = import_module("mamba_ssm")
        assert "mamba_ssm.modules.mamba2" not in sys.modules
        assert package.modules.mamba2.Mamba2 is package.Mamba2
        assert package.Mamba2(4, 2, headdim=2)(torch.ones(1, 3, 4)).shape == (1, 3, 4)
