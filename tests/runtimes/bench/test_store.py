import threading

import pytest
from bench_bundles import write_bundle

from tumamba.runtimes.bench.publish import publish_results
from tumamba.runtimes.bench.results import Results, Row
from tumamba.runtimes.bench.store import read_bundle_results, recommend_row, save_results
from tumamba.runtimes.bundle.manifest import read_manifest
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.utils.locking import lock_directory


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle")


def create_row(**fields):
    defaults = {"device": "d", "model": "m", "file": "f", "runtime": "onnx", "backend": "cpu", "status": "ok"}
    return Row(**defaults | fields)


def create_results(bundle, **fields):
    return Results(rows=[create_row(sha256=read_manifest(bundle).artifacts[0].sha256, **fields)])


def test_corrupt_results_are_not_overwritten(bundle):
    (bundle / "bench.json").write_text("{half")
    with pytest.raises(TumambaError, match="delete it"):
        save_results(bundle, Results())
    assert (bundle / "bench.json").read_text() == "{half"
    (bundle / "bench.json").write_text("")
    assert read_bundle_results(bundle) == Results()


def test_rows_of_replaced_artifacts_are_hidden_but_kept(bundle):
    original = create_results(bundle, p50_ms=1)
    save_results(bundle, Results(rows=[*original.rows, create_row(runtime="torch")]))
    assert not read_bundle_results(write_bundle(bundle, name="retrained")).rows
    save_results(bundle, retrained := create_results(bundle, p50_ms=2))
    assert read_bundle_results(bundle) == retrained
    assert read_bundle_results(write_bundle(bundle)) == original


def test_publish_waits_for_the_lock_and_merges(bundle):
    waiting = threading.Event()
    arguments = (bundle, create_results(bundle, device="second"), [], lambda _: waiting.set())
    thread = threading.Thread(target=publish_results, args=arguments)
    with lock_directory(bundle):
        thread.start()
        assert waiting.wait(60) and not (bundle / "bench.json").exists()
        save_results(bundle, create_results(bundle, device="first"))
    thread.join()
    assert [row.device for row in read_bundle_results(bundle).rows] == ["first", "second"]


def test_recommendation_needs_correct_output_and_min_speedup():
    fp32, int8 = create_row(precision="fp32", p50_ms=10), create_row(precision="int8", p50_ms=9.8)
    ineligible = [
        create_row(p50_ms=1, **fields)
        for fields in ({"status": "wrong"}, {"status": "unchecked"}, {"runtime": "torch"})
    ]
    assert recommend_row([*ineligible, create_row(fell_back=True, p50_ms=1), int8, fp32]) is fp32
    assert recommend_row([fp32, faster := create_row(precision="int8", p50_ms=9)]) is faster
    assert recommend_row(ineligible) is None
