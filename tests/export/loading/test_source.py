"""Loading a model from a user's repository, and its weights."""

import argparse
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.testing import assert_close

from tumamba.export.graph.capture import translate_model_errors
from tumamba.export.loading.source import load_module
from tumamba.export.loading.weights import load_weights
from tumamba.runtimes.errors import TumambaError
from tumamba.scan.standins import mamba_standins

NET = "import torch\ndef build(outputs=2): return torch.nn.Linear(WIDTH, outputs)\n"


@pytest.fixture
def load(tmp_path, monkeypatch, pytestconfig):
    """Writes a repository, then loads from it."""
    # `python -m pytest` adds the checkout, whose `models` would shadow the repository's.
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x != str(pytestconfig.rootpath)])

    def write_and_load(files, spec, repository="repo", **kwargs):
        for name, text in files.items():
            (path := tmp_path / repository / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return load_module(f"{tmp_path / repository}/{spec}", kwargs, None)

    with mamba_standins():
        yield write_and_load
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


LAYOUTS = {
    "sibling": ("from sizes import WIDTH", {"models/deep/sizes.py": "WIDTH = 7"}),
    "relative": ("from .sizes import WIDTH", {"models/deep/sizes.py": "WIDTH = 7"}),
    "two up": ("from ..sizes import WIDTH", {"models/sizes.py": "WIDTH = 7"}),
    "from the top": ("from utils.sizes import WIDTH", {"utils/sizes.py": "WIDTH = 7"}),
    "own package": ("from models.deep.sizes import WIDTH", {"models/deep/sizes.py": "WIDTH = 7"}),
    "set by __init__": ("from . import WIDTH", {"models/deep/__init__.py": "WIDTH = 7\nfrom .net import *"}),
    "heavy __init__": ("WIDTH = 7", {"models/__init__.py": "import absent", "models/deep/__init__.py": ""}),
    "arguments": ("import argparse; argparse.ArgumentParser().parse_args(); print(WIDTH := 7)", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_repository_layouts(load, layout, capsys):
    first_line, files = LAYOUTS[layout]
    model = load(
        {"models/deep/net.py": f"{first_line}\n{NET}", **files}, "models/deep/net.py:build", outputs=3
    )
    assert (model.in_features, model.out_features, model.training) == (7, 3, False)
    assert not capsys.readouterr().out


def test_module_name_collision_between_repositories(load):
    for width in (3, 5):
        files = {"models/net.py": f"from utils import WIDTH\n{NET}", "utils.py": f"WIDTH = {width}"}
        assert load(files, "models/net.py:build", repository=f"repo{width}").in_features == width


def test_repository_does_not_shadow_libraries(load):
    files = {"code/net.py": f"from .sizes import WIDTH\n{NET}", "code/sizes.py": "WIDTH = 1", "wave.py": ""}
    load(files, "code/net.py:build")
    import code
    import wave

    assert code.interact and wave.open


def test_mamba_ssm_fork(load):
    fork = """
import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
class Mamba(torch.nn.Module):
    def forward(self, x):
        return 10 * selective_scan_fn(x, x, torch.zeros(1, 1), x, x)
"""
    files = {
        "LICENSE": "",
        "fork/mamba_ssm/__init__.py": "import tilelang",
        "fork/mamba_ssm/modules/mamba_simple.py": fork,
        "src/net.py": "from mamba_ssm import Mamba",
    }
    with pytest.warns(UserWarning, match="repository's own copy"):
        model = load(files, "src/net.py:Mamba")
    assert model(torch.ones(1, 1, 3)).flatten().tolist() == [10, 20, 30]


def test_import_inside_forward(load):
    text = "import torch\nclass Net(torch.nn.Module):\n def forward(self):\n  from late import X\n  return X"
    model = load({"models/net.py": text, "late.py": "X = 4"}, "models/net.py:Net")
    with translate_model_errors(model, "run the model"):
        assert model() == 4
    assert vars(model).keys() == vars(nn.Module()).keys()


def test_initialization_is_seeded(load):
    first, second = (load({"net.py": f"WIDTH = 2\n{NET}"}, "net.py:build") for _ in range(2))
    assert_close(first.weight, second.weight)


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("", "net.py", "is not FILE.py:FACTORY"),
        ("", "other.py:build", "does not exist"),
        (NET, "net.py:Build", "has no Build. It defines build"),
        ("\nimport absent", "net.py:build", r"net.py:2 with ModuleNotFoundError.*'absent'. Install it"),
        ("def build(:", "net.py:build", r"SyntaxError.*net.py, line 1"),
        ("raise SystemExit(2)", "net.py:build", "net.py:1 with SystemExit"),
        ("def build(config): ...", "net.py:build", r"'config'. Check its arguments in `kwargs`"),
        ("def build(): return 1, 2", "net.py:build", "returned a tuple"),
    ],
)
def test_invalid_source_message(load, text, spec, message):
    with pytest.raises(TumambaError, match=message) as error:
        load({"net.py": text}, spec)
    assert "\n" not in str(error.value)


def create_net(width=3, depth=2):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)), nn.BatchNorm1d(width))


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


class Config(dict):
    pass


CHECKPOINT_LAYOUTS = {
    "bare": lambda w: w,
    "state_dict": lambda w: {"state_dict": w, "epoch": 3, "best": torch.ones(1)},
    "parallel": lambda w: {"model": add_prefix("module.", w)},
    "compiled": lambda w: add_prefix("module._orig_mod.", w),
    "lightning": lambda w: {"state_dict": add_prefix("net.", w)},
    "any key": lambda w: {"G": w, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    "thop": lambda w: {**w, "total_ops": torch.ones(1), "0.total_params": torch.ones(1)},
    "half": lambda w: {key: value.half() for key, value in w.items()},
    "extras": lambda w: {
        "model_state_dict": w,
        "loss": np.float64(0.1),
        "history": np.ones(3),
        "args": argparse.Namespace(out=Path("runs")),
        "config": Config(a=Config(b=1)),
    },
}


@pytest.mark.parametrize("style", CHECKPOINT_LAYOUTS)
def test_checkpoint_layouts(tmp_path, style):
    trained, model = create_net().half().float(), create_net()
    torch.save(CHECKPOINT_LAYOUTS[style](trained.state_dict()), tmp_path / "w.pth")
    load_weights(model, tmp_path / "w.pth")
    assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_legacy_serialization_format(tmp_path):
    trained, model, path = create_net(), create_net(), tmp_path / "w.pth"
    torch.save(trained.state_dict(), path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(TumambaError, match="only the zip format"):
            load_weights(model, path)
    else:
        load_weights(model, path)
        assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_safetensors_with_tied_weights(tmp_path):
    trained, model = create_net(), create_net()
    for each in (trained, model):
        each[1].weight = each[0].weight
    save_model(trained, tmp_path / "w.safetensors")
    load_weights(model, tmp_path / "w.safetensors")
    assert_close(model.state_dict(), trained.state_dict())


def test_multiple_state_dicts_warning(tmp_path):
    trained, model = create_net(), create_net()
    torch.save({"ema": create_net().state_dict(), "model": trained.state_dict()}, tmp_path / "w.pth")
    with pytest.warns(UserWarning, match=r"\(ema, model\); using model"):
        load_weights(model, tmp_path / "w.pth")
    assert_close(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({k: v for k, v in create_net().state_dict().items() if k != "1.bias"}, r"missing \(1\): 1.bias"),
        ({**create_net().state_dict(), "head.bias": torch.ones(1)}, r"not in the model \(1\): head.bias"),
        (create_net(width=4).state_dict(), r"0.weight is \(4, 4\) in the file and \(3, 3\) in the model"),
        ({"other": torch.ones(1)}, "missing.*0.weight.*not in the model.*other"),
        (create_net(), r"whole pickled model"),
    ],
)
def test_mismatched_weights_message(tmp_path, saved, message):
    torch.save(saved, tmp_path / "w.pth")
    with pytest.raises(TumambaError, match=message):
        load_weights(create_net(), tmp_path / "w.pth")


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_missing_and_damaged_files(tmp_path, name):
    with pytest.raises(TumambaError, match="is not a file"):
        load_weights(create_net(), tmp_path / name)
    (tmp_path / name).write_text("<html>Sign in to download</html>")
    with pytest.raises(TumambaError, match="cannot be read"):
        load_weights(create_net(), tmp_path / name)


def test_checkpoint_code_is_not_executed(tmp_path):
    class Note:
        def __reduce__(self):
            return np.save, (str(tmp_path / "written.npy"), 1)

    torch.save({"model": create_net().state_dict(), "note": Note()}, tmp_path / "w.pth")
    load_weights(create_net(), tmp_path / "w.pth")
    assert not (tmp_path / "written.npy").exists()
