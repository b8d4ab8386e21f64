"""The page's JavaScript against the vectors that the Kotlin code is tested with."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tumamba.runtimes.bundle.manifest import read_manifest, to_json


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_inputs_and_results_match_python(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "android_demo")
    from tools.image_cases import write_processing_cases

    write_processing_cases(tmp_path)
    cases = json.loads((tmp_path / "processing.json").read_text())
    manifests = {case["model"]: read_manifest(tmp_path / case["model"] / "bundle") for case in cases}
    for model, manifest in manifests.items():
        (tmp_path / model / "info.json").write_bytes(to_json(manifest))
    for case in cases:  # The browser applies the orientation when it decodes; test_demo_page.py covers that.
        pixels = (tmp_path / f"{case['path']}.rgba").read_bytes()
        image = Image.frombytes("RGBA", (case["width"], case["height"]), pixels)
        image.getexif()[ExifTags.Base.Orientation] = case["exif"]
        (tmp_path / f"{case['path']}.upright").write_bytes(ImageOps.exif_transpose(image).tobytes())
    subprocess.run(["node", Path(__file__).with_name("run_vectors.mjs"), tmp_path], check=True)

    assert {manifest.task for manifest in manifests.values()} == {"tongue", "classification", "segmentation"}
    for case in cases:
        manifest = manifests[case["model"]]
        actual_input, expected_input, actual, expected = (
            np.fromfile(tmp_path / f"{case['path']}.{suffix}", "<f4")
            for suffix in ("actual_input", "input", "actual", "expected")
        )
        black, white = manifest.preprocessing.pixel_range if manifest.preprocessing else (0, 255)
        levels = np.abs(actual_input - expected_input) * 255 / (white - black)
        assert levels.mean() < 1, case
        # Python reduces a large photo while decoding it, which averages the noise differently.
        if case["width"] * case["height"] < 1_000_000:
            assert levels.max() < 1.01, case
        if manifest.task == "classification":
            np.testing.assert_allclose(actual, expected, atol=1e-6)
        else:
            assert np.count_nonzero(actual != expected) <= 1e-4 * np.count_nonzero(expected), case
