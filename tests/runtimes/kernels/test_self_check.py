import struct

import pytest

from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.kernels import self_check
from tumamba.scan.kernels.vector_math import EXP2_COEFFICIENTS

find_problem = self_check.find_kernel_problem.__wrapped__


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def install_library(monkeypatch, path, content):
    path.write_bytes(content)
    monkeypatch.setattr(self_check, "get_kernel_library_path", lambda: path)


def test_result_is_cached(monkeypatch):
    assert find_problem() is None
    monkeypatch.delattr(self_check, "run_in_worker")
    assert find_problem() is None


def test_changed_library_is_checked_again(tmp_path, monkeypatch):
    assert find_problem() is None
    install_library(monkeypatch, tmp_path / "truncated.so", get_kernel_library_path().read_bytes()[:5000])
    assert "kernel" in find_problem()


def test_wrong_numbers_fail(tmp_path, monkeypatch):
    library, coefficient = get_kernel_library_path(), struct.pack("<f", EXP2_COEFFICIENTS[0])
    if coefficient not in library.read_bytes():
        pytest.skip("this architecture builds its constants from immediates")
    install_library(
        monkeypatch,
        tmp_path / library.name,
        library.read_bytes().replace(coefficient, struct.pack("<f", 0.69)),
    )
    assert "relative error" in find_problem()


def test_unwritable_cache_only_repeats_the_check(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert find_problem() is None


def test_missing_library_is_the_problem(monkeypatch):
    def raise_missing():
        raise TumambaError("no kernel library")

    monkeypatch.setattr(self_check, "get_kernel_library_path", raise_missing)
    assert find_problem() == "no kernel library"
