"""Mask values that only the whole set can explain, and masks with several classes."""

from pathlib import Path

import drawn_sets as sets
import numpy as np
import pytest
from drawn_sets import create_mask, create_photo, create_voc_mask, save_file

from tumamba.runtimes.datasets import find_samples, read_labels
from tumamba.runtimes.datasets.sample import ClassSet
from tumamba.runtimes.datasets.tree import Layout
from tumamba.runtimes.errors import TumambaError

TONGUE, LIP = create_mask("1"), np.pad(np.ones((8, 30), np.uint8), ((3, 79), (30, 60)))
EMPTY = TONGUE * 0
CLASSES = TONGUE + 2 * LIP
RED, GREEN = np.uint8([250, 50, 83]), np.uint8([61, 245, 61])


def load_set(root, masks, classes=None):
    for index, mask in enumerate(masks):
        save_file(root / f"images/{index}.jpg", create_photo("1"))
        save_file(root / f"masks/{index}.png", mask)
    return [sample.load()[1] for sample in find_samples([root], classes)]


def paint_mask(mask, color):
    return mask[..., None] * np.uint8(color)


def add_transparent_pixel(mask):
    rgba = np.dstack([mask * 255] * 3 + [EMPTY + 255])
    rgba[0, 0, 3] = 0
    return rgba


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask + 1,
        lambda mask: 255 - mask * 255,
        lambda mask: mask * 100 + 50,
        lambda mask: np.where(mask[..., None], (253, 231, 36), (68, 1, 84)).astype(np.uint8),
        lambda mask: paint_mask(mask, (255, 0, 0, 128)),
        add_transparent_pixel,
    ],
    ids=["1 and 2", "inverted", "grays", "viridis", "translucent", "one transparent pixel"],
)
def test_empty_mask_takes_set_background(tmp_path, encode):
    expected = [TONGUE, TONGUE, EMPTY]
    np.testing.assert_array_equal(load_set(tmp_path, map(encode, expected)), expected)


def test_mixed_first_class_encodings(tmp_path):
    masks = [TONGUE, TONGUE * 255, create_voc_mask(TONGUE), TONGUE > 0]
    np.testing.assert_array_equal(load_set(tmp_path, masks), [TONGUE] * 4)


@pytest.mark.parametrize(
    ("tongue", "other"),
    [
        (TONGUE, LIP * 2),
        (TONGUE * 255, LIP * 128),
        (TONGUE * 255, TONGUE * 255 + np.roll(LIP, -9, axis=0) * 128),
        (paint_mask(TONGUE, RED), paint_mask(LIP, GREEN)),
        (create_voc_mask(TONGUE), create_voc_mask(LIP * 2)),
        (paint_mask(TONGUE, (*RED, 255)), paint_mask(TONGUE, (*RED, 255)) + paint_mask(LIP, (*GREEN, 255))),
    ],
    ids=["indices", "grays", "thin class", "colors", "palette", "transparency"],
)
def test_second_class_error_names_file(tmp_path, tongue, other):
    with pytest.raises(TumambaError, match=r"\A\S*masks.2\.png has"):
        load_set(tmp_path, [tongue, tongue, other])


@pytest.mark.parametrize(
    ("name", "content", "tongue", "lip"),
    [
        (
            "labelmap.txt",
            "# label:color\nbackground:0,0,0::\nlip:61,245,61::\ntongue:250,50,83::",
            RED,
            GREEN,
        ),
        ("class_names.txt", "_background_\nlip\ntongue", (2, 2, 2), (1, 1, 1)),
    ],
)
def test_label_map_selects_class(tmp_path, name, content, tongue, lip):
    save_file(tmp_path / name, content)
    masks = [paint_mask(TONGUE, tongue) + paint_mask(LIP, lip), paint_mask(LIP, lip)]
    np.testing.assert_array_equal(load_set(tmp_path, masks), [TONGUE, EMPTY])
    classes = ClassSet(3, ("background", "Tongue", "Lip"))
    np.testing.assert_array_equal(load_set(tmp_path, masks, classes), [CLASSES, LIP * 2])


def test_sets_under_one_root_are_decided_separately(tmp_path):
    load_set(tmp_path / "a", [TONGUE + 1] * 8)
    load_set(tmp_path / "b", [TONGUE] * 8)
    np.testing.assert_array_equal([sample.load()[1] for sample in find_samples([tmp_path])], [TONGUE] * 16)


@pytest.mark.parametrize(("directory", "count"), [("no_tongue", 1), ("backgrounds", 3), ("other_clinic", 3)])
def test_orphan_mask_does_not_pair_with_unrelated_photo(tmp_path, directory, count):
    load_set(tmp_path, [TONGUE] * 3)
    (tmp_path / "images/2.jpg").unlink()
    for index in range(count):
        save_file(tmp_path / f"{directory}/{2 + index}.jpg", create_photo("1"))
    annotated = [sample.photo for sample in find_samples([tmp_path]) if sample.has_annotation]
    assert annotated == [tmp_path / "images/0.jpg", tmp_path / "images/1.jpg"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask,
        lambda mask: mask + 1,
        lambda mask: (mask * 127.5).astype(np.uint8),
        lambda mask: mask.astype(np.uint16),
        create_voc_mask,
        lambda mask: create_voc_mask(mask).convert("RGB"),
    ],
    ids=["indices", "from 1", "grays", "16-bit", "palette", "VOC colors"],
)
def test_multiclass_encodings(tmp_path, encode):
    expected = [CLASSES, LIP * 2, EMPTY]
    np.testing.assert_array_equal(load_set(tmp_path, map(encode, expected), ClassSet(3)), expected)


def test_multiclass_void_and_large_indices(tmp_path):
    with_void, wide = TONGUE * 2 + LIP * 255, TONGUE * np.uint16(299) + LIP * 255
    np.testing.assert_array_equal(load_set(tmp_path / "a", [with_void], ClassSet(3))[0], with_void)
    np.testing.assert_array_equal(load_set(tmp_path / "b", [wide], ClassSet(300))[0], wide)


@pytest.mark.parametrize("mask", [TONGUE * 7, TONGUE * 255, paint_mask(TONGUE, RED)])
def test_multiclass_unknown_value_error(tmp_path, mask):
    with pytest.raises(TumambaError, match=r"0\.png has the value .* classes are 0 to 2"):
        load_set(tmp_path, [mask], ClassSet(3))


@pytest.mark.parametrize("classes", [None, ClassSet(2)])
def test_palette_with_light_background(tmp_path, classes):
    at_edge = np.roll(TONGUE, -35, axis=0)
    masks = [sets.create_palette_image(mask, {0: (255, 255, 255), 1: RED}) for mask in (at_edge, EMPTY)]
    np.testing.assert_array_equal(load_set(tmp_path, masks, classes), [at_edge, EMPTY])


def test_other_class_may_surround_background(tmp_path):
    np.testing.assert_array_equal(load_set(tmp_path, [255 - TONGUE * 255], ClassSet(2))[0], 1 - TONGUE)


@pytest.mark.parametrize("write", [sets.write_coco_set, lambda root: sets.write_labelme_set(root, "tongue")])
def test_shape_labels_map_to_model_classes(tmp_path, write):
    write(tmp_path)
    sample = find_samples([tmp_path], ClassSet(3, ("background", "lip", "Tongue")))[0]
    np.testing.assert_array_equal(sample.load()[1], TONGUE * 2)
    with pytest.raises(TumambaError, match="unknown label 'tongue'"):
        find_samples([tmp_path], ClassSet(3, ("background", "cat", "dog")))


def test_layout_overrides_directory_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sets.write_paired_set(tmp_path / "set/test", "A/{}.jpg", "B/{}.png")
    save_file(tmp_path / "set/test/masks/1.png", EMPTY)
    for layout in (Layout(Path("A"), Path("B")), Layout(tmp_path / "set/test/A", tmp_path / "set/test/B")):
        samples = find_samples(["set"], layout=layout)
        assert [sample.split for sample in samples] == ["test"] * 4
        np.testing.assert_array_equal(samples[0].load()[1], TONGUE)
    with pytest.raises(TumambaError, match="contains no directory"):
        find_samples(["set"], layout=Layout(tmp_path / "missing"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffno\r\n舌 a\r\n\r\n"),
        ("a.json", '["no", "舌 a"]'),
        ("a.json", {"id2label": {"1": "舌 a", "0": "no"}}),
        ("a.json", {"舌 a": 1, "no": 0}),
        ("a.yaml", "nc: 2\nnames:\n  0: no\n  1: 舌 a"),
    ],
)
def test_read_labels(tmp_path, name, content):
    assert read_labels(save_file(tmp_path / name, content)) == ["no", "舌 a"]
