import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawn_photos import (
    STORED_ORIENTATIONS,
    compute_iou,
    draw_photo,
    save_redness_onnx,
    save_with_orientation,
)
from PIL import Image
from typer.testing import CliRunner

from tumamba.cli import app
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.images.color import create_display_p3_profile
from tumamba.runtimes.images.decoding import read_upright
from tumamba.runtimes.tasks.output_directory import RECORD_NAME
from tumamba.runtimes.utils.locking import DirectoryLockedError, lock_directory

PHOTO, TRUTH = draw_photo()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_redness_onnx(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture
def predict(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(
        app, ["predict", "--model", str(model), *args], catch_exceptions=False
    )


def save_photo(path, photo=PHOTO):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    photo.save(path)


def read_mask(path):
    return np.asarray(read_upright(path)) > 0


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
def test_phone_photo_outputs(predict, orientation):
    photo, truth = draw_photo(803, 601)
    grain = np.random.default_rng(0).integers(0, 20, (601, 803, 3), np.uint8)
    save_with_orientation(
        np.asarray(photo) + grain,
        "舌 [red].JPG",
        orientation,
        icc_profile=create_display_p3_profile(),
        comment="Ann",
    )
    assert predict("舌 [red].JPG", "--out", "out").exit_code == 0

    mask, cutout = (Image.open(f"out/{kind}/舌 [red].png") for kind in ("masks", "cutouts"))
    overlay = Image.open("out/overlays/舌 [red].jpg")
    assert (mask.mode, np.unique(mask).tolist()) == ("L", [0, 255])
    tongue = np.asarray(mask) > 0
    assert compute_iou(tongue, truth) > 0.98
    stored = STORED_ORIENTATIONS[orientation]
    colors = np.asarray(Image.open("舌 [red].JPG")) * stored(tongue)[..., None]
    np.testing.assert_array_equal(stored(np.asarray(cutout)[..., :3]), colors)
    np.testing.assert_array_equal(cutout.getchannel("A"), mask)
    assert cutout.info == {"icc_profile": create_display_p3_profile()}
    assert not overlay.getexif()
    assert "comment" not in overlay.info
    brightness = np.asarray(overlay)[..., 0]
    assert np.median(brightness[truth]) > 200 > 80 > np.median(brightness[~truth])
    # libpng checks the checksums that Pillow ignores.
    assert cv2.imdecode(np.fromfile(cutout.filename, np.uint8), cv2.IMREAD_UNCHANGED).shape == (601, 803, 4)


def test_no_tongue_removes_stale_cutout(predict):
    save_photo("a.png")
    predict("a.png", "--out", "out")
    save_photo("a.png", Image.new("RGB", (50, 40), "gray"))
    result = predict("a.png", "--out", "out")
    assert result.exit_code == 0
    assert "a.png: no tongue" in result.output
    assert not read_mask("out/masks/a.png").any()
    assert not os.listdir("out/cutouts")


def test_save_option(predict):
    save_photo("a.jpg")
    predict("a.jpg", "--out", "out", "--save", "masks")
    assert sorted(os.listdir("out")) == ["masks", RECORD_NAME]


def test_unreadable_photos_do_not_stop_run(tumamba, model, tmp_path):
    for name in ("a.jpg", "cut.jpg", "z.heic"):
        save_photo(tmp_path / "in" / name)
    os.truncate(tmp_path / "in/cut.jpg", 1000)
    for name in ("empty.png", ".DS_Store", "._a.jpg", "Thumbs.db"):
        (tmp_path / "in" / name).touch()
    result = tumamba("predict", "in", "--out", "out", "--model", model)
    assert result.returncode == 1
    truncated, empty, total = result.stderr.splitlines()
    assert "cut.jpg" in truncated and "empty.png" in empty and total.startswith("2 of 4")
    assert sorted(os.listdir(tmp_path / "out/masks")) == ["a.png", "z.png"]


def test_colliding_stems_are_stable_across_runs(predict):
    paths = [
        "in/a.jpg",
        "in/a.png",
        "in/A.bmp",
        "in/x/a.png",
        "in/y/x/a.png",
        "in/a_x_png.png",
        "later/a.jpg",
    ]
    truths = {}
    for index, path in enumerate(paths):
        photo, truths[f"../{path}"] = draw_photo(left=index * 0.07)
        save_photo(path, photo)
    for directory in ("in", "later", "in"):
        assert "saved as" in predict(directory, "--out", "out").output
    names = json.loads(Path("out", RECORD_NAME).read_text())["photos"]
    assert len({name.lower() for name in os.listdir("out/masks")}) == len(names) == len(paths)
    assert names["a_x_png"] == "../in/a_x_png.png"
    for name, source in names.items():
        assert compute_iou(read_mask(f"out/masks/{name}.png"), truths[source]) > 0.98


@pytest.mark.parametrize("out", ["in", "in/out"])
def test_outputs_are_not_searched(predict, out):
    save_photo("in/a.png")
    predict("in", "--out", out)
    before = read_files("in")
    predict("in", "--out", out)
    assert read_files("in") == before
    predict("in", "--out", "elsewhere")
    assert os.listdir("elsewhere/masks") == ["a.png"]


@pytest.mark.parametrize("source", ["data", "data/images", "data/masks/a.png"])
def test_dataset_masks_are_not_overwritten(predict, source):
    save_photo("data/images/a.jpg")
    save_photo("data/masks/a.png")
    before = read_files("data")
    with pytest.raises(TumambaError, match="another --out"):
        predict(source, "--out", "data")
    assert read_files("data") == before


def test_user_file_among_outputs_is_kept(predict):
    save_photo("a.jpg")
    save_photo("b.jpg")
    predict("a.jpg", "--out", "out")
    Path("out/masks/b.png").write_text("mine")
    assert predict("b.jpg", "--out", "out").exit_code == 0
    assert Path("out/masks/b.png").read_text() == "mine"


def test_unwritable_output_stops_run(predict):
    save_photo("in/a.jpg")
    os.mkdir("out")
    Path("out/masks").touch()
    with pytest.raises(TumambaError, match="Cannot write to output directory out"):
        predict("in", "--out", "out")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_non_unicode_file_name(predict):
    name = os.fsdecode("舌头".encode("gbk") + b"\xff")
    save_photo(f"in/{name}.jpg", Image.new("RGB", (50, 40)))
    for _ in range(2):
        assert "no tongue" in predict("in", "--out", "out").output
    assert os.listdir("out/masks") == [f"{name}.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.jpg --out out", "does not exist"),
        ("empty --out out", "no photos"),
        ("a.jpg --out a.jpg", "is a file"),
        ("a.jpg --out out --save mask", "Choose from masks"),
        ("a.jpg --out out --model a.jpg", "not a bundle"),
        ("a.jpg --out out --model damaged.onnx", "Export it again"),
        ("a.jpg --out newer", "Upgrade"),
        ("a.jpg --out traversal", "path separator"),
    ],
)
def test_invalid_arguments_write_nothing(predict, arguments, message):
    save_photo("a.jpg")
    Path("damaged.onnx").write_text("damaged")
    for directory in ("empty", "newer", "traversal"):
        os.mkdir(directory)
    Path("newer", RECORD_NAME).write_text('{"format_version": 2}')
    Path("traversal", RECORD_NAME).write_text('{"format_version": 1, "photos": {"../../b": "../a.jpg"}}')
    before = read_files(".")
    with pytest.raises(TumambaError, match=rf"\A.*{message}.*\Z"):
        predict(*arguments.split())
    assert read_files(".") == before


def test_predict_imports_no_torch(tumamba, model, tmp_path):
    save_photo(tmp_path / "a.jpg")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = tumamba("predict", "a.jpg", "--out", "out", "--model", model, env=environment)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "onnxruntime" in imported
    assert not imported & {"torch", "onnx"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_200_megapixel_photos_fit_in_2_gb(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.resize((16320, 12240), Image.Resampling.NEAREST).save(tmp_path / "a.jpg", exif=exif)
    os.link(tmp_path / "a.jpg", tmp_path / "b.jpg")
    capped = ["sh", "-c", 'ulimit -d 2000000 && exec "$@"', "sh", sys.executable, "-m", "tumamba"]
    arguments = ["predict", ".", "--out", "out", "--model", model, "--workers", "2"]
    result = subprocess.run([*capped, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert Image.open(tmp_path / "out/cutouts/b.png").size == (12240, 16320)
    assert compute_iou(read_mask(tmp_path / "out/masks/b.png")[25::51, 25::51], np.rot90(TRUTH, -1)) > 0.98


@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize("is_released_record", [False, True])
def test_corrected_mask_is_kept_and_used(predict, mode, is_released_record):
    save_photo("in/a.png")
    predict("in", "--out", "out")
    if is_released_record:
        Path("out", RECORD_NAME).write_text('{"format_version": 1, "photos": {"a": "../in/a.png"}}')
    corrected = draw_photo(left=0.3)[1]
    Image.fromarray(corrected).convert(mode).save("out/masks/a.png")
    content = Path("out/masks/a.png").read_bytes()
    save_photo("in/b.png")
    for _ in range(2):
        result = predict("in", "--out", "out")
        assert (result.exit_code, result.output.count("was modified")) == (0, 1)
        assert Path("out/masks/a.png").read_bytes() == content
    np.testing.assert_array_equal(np.asarray(Image.open("out/cutouts/a.png"))[..., 3] > 0, corrected)
    assert compute_iou(read_mask("out/masks/b.png"), TRUTH) > 0.98


def test_corrected_mask_of_replaced_photo_is_an_error(predict):
    save_photo("a.png")
    predict("a.png", "--out", "out")
    Image.fromarray(draw_photo(left=0.3)[1]).save("out/masks/a.png")
    save_photo("a.png", draw_photo(left=0.2)[0])
    before = read_files("out")
    result = predict("a.png", "--out", "out")
    assert result.exit_code == 1
    assert "Refusing to overwrite" in result.output
    assert read_files("out") == before


def test_only_stale_unmodified_outputs_are_removed(predict):
    for name in "abc":
        save_photo(f"in/{name}.png")
    predict("in", "--out", "out")
    for name in "bc":
        save_photo(f"in/{name}.png", draw_photo(left=0.3)[0])
    Path("out/cutouts/c.png").write_text("retouched")
    assert "c.png, which was modified" in predict("in", "--out", "out", "--save", "masks").output
    assert sorted(os.listdir("out/cutouts")) == ["a.png", "c.png"]
    assert os.listdir("out/overlays") == ["a.jpg"]
    predict("in", "--out", "out")
    assert Path("out/cutouts/c.png").read_text() == "retouched"


def test_run_after_kill_adopts_its_outputs(predict):
    save_photo("a.png")
    predict("a.png", "--out", "out")
    record = Path("out", RECORD_NAME).read_bytes()
    save_photo("a.png", draw_photo(left=0.3)[0])
    predict("a.png", "--out", "out")
    expected = read_files("out")
    Path("out", RECORD_NAME).write_bytes(record)
    Path("out/masks/.0123.partial").touch()
    assert "modified" not in predict("a.png", "--out", "out").output
    assert read_files("out") == expected


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_locked_output_directory(predict, model, command):
    save_photo("no_tongue/a.png")
    arguments = [command, "no_tongue", "--out", "out", "--model", str(model)]
    with lock_directory(Path("out")), pytest.raises(DirectoryLockedError):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
