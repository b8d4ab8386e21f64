"""Downloads without npm, from a registry on loopback. The browser tests download with npm."""

import base64
import hashlib
import io
import tarfile
from dataclasses import replace

import pytest

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.web import packages
from tumamba.runtimes.web.packages import Package, fetch_package
from tumamba.runtimes.web.server import serve_files


@pytest.fixture
def registry(tmp_path, monkeypatch):
    with tarfile.open(fileobj=(tarball := io.BytesIO()), mode="w:gz") as archive:
        for name in ("package/dist/index.js", "package/unused.js"):
            member = tarfile.TarInfo(name)
            member.size = 4
            archive.addfile(member, io.BytesIO(b"code"))
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(tarball.getvalue()).digest()).decode()}"
    files = {"@scope/name/-/name-1.0.0.tgz": tarball.getvalue()}
    monkeypatch.setattr(packages, "DEFAULT_REGISTRY", "unused:")
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    monkeypatch.setattr("os.environ", {"PATH": "", "no_proxy": "*"})
    with serve_files(files) as urls:
        (tmp_path / ".npmrc").write_text(f"; comment\nregistry = {urls[0]}\n")
        yield Package("@scope/name", "1.0.0", "MIT", integrity, ("dist/index.js",)), files


def test_package_is_downloaded_once(registry):
    package, files = registry
    (path,) = fetch_package(package, print)
    assert path.read_bytes() == b"code" and list(path.parent.iterdir()) == [path]
    files.clear()
    assert fetch_package(package, print) == [path]


def test_wrong_integrity_caches_nothing(registry, tmp_path):
    with pytest.raises(TumambaError, match="expected sha512-other"):
        fetch_package(replace(registry[0], integrity="sha512-other"), print)
    assert not (tmp_path / ".cache").exists()


def test_missing_package(registry):
    with pytest.raises(TumambaError, match=r"404.*NPM_CONFIG_REGISTRY"):
        fetch_package(replace(registry[0], version="2.0.0"), print)
