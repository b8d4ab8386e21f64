import json

import pytest
from bench_bundles import write_bundle

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.web import demo
from tumamba.runtimes.web.demo import collect_demo_files, write_site


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "get_vendor_files", lambda *_: {})
    return write_bundle(tmp_path / "bundle", ["model.fp32.trt.onnx", "model.int8.onnx", "model.fp32.onnx"])


def test_site_has_only_the_page_and_browser_artifacts(bundle):
    files = collect_demo_files(bundle, print)
    artifacts = json.loads(files["config.json"])["artifacts"]
    assert [files[artifact["url"]].name for artifact in artifacts] == ["model.fp32.onnx", "model.int8.onnx"]
    assert sum(str(bundle) in str(content) for content in files.values()) == 2


def test_modified_artifact_is_refused(bundle):
    (bundle / "model.int8.onnx").write_bytes(b"modified")
    with pytest.raises(TumambaError, match="hash differs"):
        collect_demo_files(bundle, print)


def test_task_without_a_display_is_refused(bundle):
    manifest = bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"task":"tongue"', '"task":"tensors"'))
    with pytest.raises(TumambaError, match="task=tensors"):
        collect_demo_files(bundle, print)


def test_rewriting_a_site_never_changes_user_files(tmp_path):
    write_site({"index.html": b"1", "stale": b"1", "edited": b"1"}, tmp_path)
    (tmp_path / "edited").write_bytes(b"user")
    write_site({"index.html": b"2"}, tmp_path)
    with pytest.raises(TumambaError, match="Refusing to overwrite"):
        write_site({"index.html": b"3", "edited": b"3"}, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == {
        "index.html": b"2",
        "edited": b"user",
    }
