import base64
import io
import pickle

import drawn_sets as sets
import numpy as np
import pytest
from drawn_sets import NAMES, create_mask, create_outline, create_photo, save_file
from PIL import Image

from tumamba.runtimes.datasets import audit, find_samples
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.splits import select_split, split_with_paper_seed

LAYOUTS = {
    "images and masks": sets.write_paired_set,
    "TongueSet3": lambda root: sets.write_paired_set(root, "img/{}.jpg", "gt/{}.png"),
    "letter case": lambda root: sets.write_paired_set(root, "Images/{}.JPG", "Ground Truth/{}.PNG"),
    "Chinese": lambda root: sets.write_paired_set(root, "舌象图片/{}.jpg", "舌象掩码/{}.png"),
    "joined words": lambda root: sets.write_paired_set(
        root, "train_images/{}.jpg", "train_masks/{}_mask.gif"
    ),
    "one directory": lambda root: sets.write_paired_set(root, "{}.png", "{}_mask.png"),
    "any photo directory": lambda root: sets.write_paired_set(root, "clinic/{}.jpg", "masks/{}.jpg.png"),
    "mmsegmentation": lambda root: sets.write_paired_set(
        root, "img_dir/train/{}.jpg", "ann_dir/train/{}.png"
    ),
    "BioHit": sets.write_biohit_set,
    "VOC": sets.write_voc_set,
    "LabelMe": sets.write_labelme_set,
    "LabelMe in labels": lambda root: sets.write_labelme_set(root / "标注"),
    "COCO": sets.write_coco_set,
    "YOLO": sets.write_yolo_set,
}


def load_masks(root):
    return {sample.photo.stem: sample.load()[1] for sample in find_samples([root])}


def get_summary(*roots):
    return "\n".join(audit(find_samples(roots), []))


def convert_to_windows_files(root):
    for file in list(root.rglob("*")):
        if file.suffix in (".txt", ".json", ".yaml"):
            file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
        elif file.is_dir():
            for metadata_name in ("Thumbs.db", "desktop.ini", "._1.png"):
                (file / metadata_name).write_bytes(b"\0\1")


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_identical_masks(tmp_path, layout, windows):
    root = tmp_path / "舌诊 数据 [1]"
    LAYOUTS[layout](root)
    if windows:
        convert_to_windows_files(root)
    samples = pickle.loads(pickle.dumps(find_samples([root])))
    assert [sample.photo.stem for sample in samples] == list(NAMES)
    for sample in samples:
        np.testing.assert_array_equal(sample.load()[1], create_mask(sample.photo.stem))
    assert "Unpaired" not in get_summary(root)


@pytest.mark.parametrize(
    ("write", "splits"),
    [
        (sets.write_voc_set, ["train", "train", "val", "test"]),
        (sets.write_coco_set, ["train", "train", "train", "val"]),
        (sets.write_yolo_set, ["train", "train", "train", "val"]),
        (sets.write_paired_set, [None] * 4),
    ],
)
def test_dataset_splits(tmp_path, write, splits):
    write(tmp_path)
    assert [sample.split for sample in find_samples([tmp_path])] == splits


def test_equal_stems_pair_within_split_and_set(tmp_path):
    for part, name in (("train", "1"), ("val", "10")):
        save_file(tmp_path / f"a/{part}/images/x.jpg", create_photo(name))
        save_file(tmp_path / f"a/{part}/masks/x.png", create_mask(name))
        save_file(tmp_path / f"b/{part}/x.jpg", create_photo(name))
        save_file(tmp_path / f"b/annotations/{part}.json", sets.create_coco_document({name: "x.jpg"}))
    save_file(tmp_path / "c/images/x.jpg", create_photo("2"))
    save_file(tmp_path / "d/masks/x.png", create_mask("3"))
    samples = find_samples([tmp_path, tmp_path / "a"])
    assert len(samples) == 4
    for sample in samples:
        np.testing.assert_array_equal(
            sample.load()[1], create_mask({"train": "1", "val": "10"}[sample.split])
        )


def test_directory_per_photo(tmp_path):
    sets.write_paired_set(tmp_path, "{}_json/img.png", "{}_json/label.png")
    for sample, name in zip(find_samples([tmp_path]), NAMES, strict=True):
        np.testing.assert_array_equal(sample.load()[1], create_mask(name))


def test_negative_directories(tmp_path):
    for directory in ("no_tongue", "无舌", "clinic"):
        save_file(tmp_path / directory / "1.jpg", create_photo("1"))
    samples = find_samples([tmp_path / "no_tongue", tmp_path / "无舌"])
    assert [sample.load()[1].sum() for sample in samples] == [0, 0]
    for root in (tmp_path / "clinic", tmp_path):
        with pytest.raises(TumambaError, match=r"no mask or outline for .*clinic"):
            find_samples([root])


def test_diagnosis_named_negative_keeps_masks(tmp_path):
    sets.write_paired_set(tmp_path, "images/negative/{}.jpg", "masks/negative/{}.png")
    (tmp_path / "masks/negative/2.png").unlink()
    assert {name: mask.any() for name, mask in load_masks(tmp_path).items()} == {"1": 1, "3": 1, "10": 1}


def test_summary_lists_problems(tmp_path):
    sets.write_paired_set(tmp_path)
    save_file(tmp_path / "images/unpaired.jpg", create_photo("4"))
    save_file(tmp_path / "masks/orphan.png", create_mask("4"))
    save_file(tmp_path / "masks/2.png", create_mask("2")[:50])
    save_file(tmp_path / "masks/3.png", create_mask("3") * 0)
    save_file(tmp_path / "masks/10.png", create_mask("10")[::2, ::2])
    save_file(tmp_path / "images/copy.jpg", Image.fromarray(create_photo("1")).resize((240, 180)), quality=90)
    save_file(tmp_path / "masks/copy.png", Image.fromarray(create_mask("1")).resize((240, 180), 0))
    save_file(tmp_path / "images/box.jpg", create_photo("5"))
    save_file(tmp_path / "masks/box.png", np.pad(np.ones((30, 60), np.uint8), 30))
    *train, copy = find_samples([tmp_path])
    lines = audit(train, [copy])
    for heading, name in [
        ("Unpaired photos", "unpaired.jpg"),
        ("Unpaired annotations", "orphan.png"),
        ("Size mismatches, skipped", "2.png is 120x50"),
        ("Size mismatch with the same aspect ratio", "10.png"),
        ("Empty masks", "3.png"),
        ("Masks that are rectangles", "box.png"),
        ("On both sides", f"1.jpg = {copy.photo}"),
    ]:
        assert any(line.startswith(heading) and "(1)" in line and name in line for line in lines), heading
    assert train[-2].load()[1].shape == create_mask("10").shape


def test_photo_in_two_lists_is_held_out(tmp_path):
    sets.write_paired_set(tmp_path)
    save_file(tmp_path / "train.txt", "./images/1.jpg masks/1.png\nimages\\2.jpg\n")
    save_file(tmp_path / "val.txt", "2\n")
    assert [sample.split for sample in find_samples([tmp_path])] == ["train", "val", None, None]
    assert "both sides" in get_summary(tmp_path)


@pytest.mark.parametrize("drawn_upright", [False, True])
def test_rotated_photo_masks(tmp_path, drawn_upright):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_file(tmp_path / "images/1.jpg", np.rot90(create_photo("1")), exif=exif)
    save_file(tmp_path / "masks/1.png", create_mask("1") if drawn_upright else np.rot90(create_mask("1")))
    np.testing.assert_array_equal(load_masks(tmp_path)["1"], create_mask("1"))


BOX = [[1, 1], [50, 50]]
AMBIGUOUS = {
    "two masks": (sets.write_paired_set, "gt/2.png", create_mask("3")),
    "two photos": (sets.write_paired_set, "images/2.png", create_photo("3")),
    "damaged photo": (sets.write_paired_set, "images/2.jpg", "not a photo"),
    "YOLO box": (sets.write_yolo_set, "labels/train/2.txt", "1 0.5 0.5 0.2 0.2"),
    "YOLO in pixels": (sets.write_yolo_set, "labels/train/2.txt", "1 10 10 50 10 50 50"),
    "YOLO cut short": (sets.write_yolo_set, "labels/train/2.txt", "1 .1 .1 .5 .1 .5 .5 .2"),
    "LabelMe box": (
        sets.write_labelme_set,
        "2.json",
        sets.create_labelme_document(("舌体", BOX, "rectangle")),
    ),
    "misspelt label": (
        sets.write_labelme_set,
        "2.json",
        sets.create_labelme_document(("tonge", create_outline("2").tolist())),
    ),
    "fractions": (
        sets.write_labelme_set,
        "2.json",
        sets.create_labelme_document(("舌体", (create_outline("2") / 120).tolist())),
    ),
    "damaged JSON": (sets.write_labelme_set, "2.json", '{"shapes": ['),
    "COCO box": (
        sets.write_coco_set,
        "annotations/instances_val2017.json",
        sets.create_coco_document({"10": "10"}, lambda _: []),
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_annotation_error_names_file(tmp_path, case):
    write, name, content = AMBIGUOUS[case]
    write(tmp_path)
    file = save_file(tmp_path / name, content)
    with pytest.raises(TumambaError) as error:
        get_summary(tmp_path)
    assert str(file) in str(error.value)
    assert "\n" not in str(error.value)


def test_yolo_multiple_classes_require_names(tmp_path):
    sets.write_yolo_set(tmp_path)
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(TumambaError, match=r"classes\.txt"):
        find_samples([tmp_path])
    save_file(tmp_path / "labels/classes.txt", "lip\ntongue\n")
    np.testing.assert_array_equal(load_masks(tmp_path)["1"], create_mask("1"))


def test_labelme_shape_types(tmp_path):
    save_file(tmp_path / "1.jpg", create_photo("1"))
    document = sets.create_labelme_document(
        ("tongue", [[90, 60], [100, 60]], "circle"),
        ("tongue", [[10, 20], [39, 59]], "mask"),
        ("_background_", [[12, 22], [15, 22], [15, 25], [12, 25]]),
        ("__ignore__", [[0, 0], [5, 0], [5, 5], [0, 5]]),
        ("tongue", [[0, 0], [99, 80]], "rectangle"),
        ("lip", [[60, 0], [70, 0], [70, 9]]),
    )
    png = io.BytesIO()
    Image.new("L", (30, 40), 1).save(png, "PNG")
    document["shapes"][1]["mask"] = base64.b64encode(png.getvalue()).decode()
    save_file(tmp_path / "1.json", document)
    mask = load_masks(tmp_path)["1"]
    assert (mask[:, :75] == 1).sum() == 30 * 40 - 16
    assert mask[:, 75:].sum() == pytest.approx(np.pi * 10.5**2, rel=0.05)
    assert (mask == 255).sum() == 36


def test_coco_run_lengths_match_pycocotools(tmp_path):
    tools = pytest.importorskip("pycocotools.mask", reason="pycocotools is the oracle")
    masks = {name: create_mask(name) ^ (np.random.default_rng(0).random((90, 120)) < 0.02) for name in NAMES}

    def encode(name):
        return {"counts": tools.encode(np.asfortranarray(masks[name]))["counts"].decode()}

    for name in NAMES:
        save_file(tmp_path / f"{name}.jpg", create_photo(name))
    save_file(
        tmp_path / "_annotations.coco.json", sets.create_coco_document({n: f"{n}.jpg" for n in NAMES}, encode)
    )
    np.testing.assert_equal(load_masks(tmp_path), masks)


def test_paper_split_without_dataset_split(tmp_path):
    for number in range(1, 301):
        save_file(tmp_path / f"no_tongue/{number}.png", create_mask("1")[:2, :2])
    samples = find_samples([tmp_path])
    train, test = split_with_paper_seed(samples[::-1])
    assert (len(train), len(test)) == (240, 60)
    assert [sample.photo.stem for sample in test[:5]] == ["17", "26", "33", "40", "44"]
    assert select_split(samples, "test") == test


def test_biohit_inverted_masks(shared_data):
    (line,) = [line for line in get_summary(shared_data / "biohit").splitlines() if "Inverted" in line]
    assert "(3)" in line
    assert all(f"{number}.png" in line for number in (266, 278, 284))
