"""A data set's own splits: names, list files and roots."""

import json
from pathlib import Path

import drawn_sets as sets
import numpy as np
import pytest
from drawn_sets import save_file

from tumamba.runtimes.datasets import find_samples, find_unlabeled_samples, photo_index
from tumamba.runtimes.datasets.names import parse_name
from tumamba.runtimes.errors import TumambaError

NAMES = {
    "train": "train_data TrainDataset Train_Folder tongue_train 训练数据 trainval imagesTr DUTS-TR trainA "
    "Trainingsdaten entraînement treino 学習データ 학습 обучающая xunlianji trainingImages train2017",
    "val": "valid Validation_Set val_list 验证集 validación dev 検証用 valdata ValImages",
    "test": "test_data TestDataset tongue_test 测试数据 測試集 testdata testing-images imagesTs DUTS-TE "
    "test1 test-dev Testdaten prueba teste テスト 테스트 тестовая holdout held_out TongueTest ceshi eval",
    None: "latest contest interval values terrain restraint testament train_test_split images device tr",
}
EXPECTED = {"1": "train", "2": "train", "3": "test", "10": "test"}
LISTS = {
    "paddle": {
        "train_list.txt": "images/1.jpg masks/1.png\n2.jpg",
        "test_list.txt": "images/3.jpg x.png\n10",
    },
    "chinese": {"训练集.txt": "1\n2", "测试列表.txt": "3\n10"},
    "year": {"lists/train2017.txt": "1\n2", "lists/test2017.txt": '"D:\\my data\\images\\3.jpg"\n10'},
    "lst": {"train.lst": "1.jpg\t1.png\n2.jpg\t2.png", "test.lst": "3.jpg\t3.png\n10.jpg\t10.png"},
    "csv": {"train.csv": ",image_id\n3,1\n10,2", "test.csv": "image;mask\n3.jpg;3.png\n10.jpg;10.png"},
    "column": {"meta.csv": "Age,File name,Split\n3,1,Train\n3,2,training\n1,3,TEST\n1,10,测试"},
    "json": {"splits.json": {"train": [1, 2], "test": [{"image": "images/3.jpg"}, "10.jpg"]}},
    "by photo": {"split.json": {"1": "train", "2": "train", "3.jpg": "test", "10": "test"}},
    "no header": {"split.txt": "1.jpg train\n2 train\n3.jpg test\n10 test"},
    "yaml": {"data.yaml": "train: a.txt\ntest: b.txt", "a.txt": "1\n2", "b.txt": "3\n10"},
    "log": {"train.txt": "1\n2", "test.txt": "3\n10", "test_log.txt": "1 epoch\n2 epochs"},
}


def get_splits(*roots):
    return {sample.photo.stem: sample.split for sample in find_samples(roots)}


def write_parts(root, train_pattern, test_pattern):
    for name, split in EXPECTED.items():
        pattern = train_pattern if split == "train" else test_pattern
        save_file(root / pattern.format(role="images", name=name), sets.create_photo(name))
        save_file(root / pattern.format(role="labels", name=name), sets.create_mask(name))


@pytest.mark.parametrize("split", NAMES)
def test_split_names(split):
    names = NAMES[split].split()
    assert {name: parse_name(name).split for name in names} == dict.fromkeys(names, split)


@pytest.mark.parametrize(
    "directories",
    [
        ("TrainDataset/{role}", "TestDataset/CVC-300/{role}"),
        ("{role}/训练数据", "{role}/测试数据"),
        ("train{role}", "test{role}"),
        ("{role}Tr", "{role}Ts"),
    ],
)
def test_split_directories(tmp_path, directories):
    write_parts(tmp_path, *(f"{directory}/{{name}}.png" for directory in directories))
    assert get_splits(tmp_path) == EXPECTED
    assert {sample.photo.stem: sample.split for sample in find_unlabeled_samples([tmp_path])} == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("case", LISTS)
def test_split_lists(tmp_path, case, encoding):
    sets.write_paired_set(tmp_path)
    for name, content in LISTS[case].items():
        file = save_file(tmp_path / name, content)
        file.write_text(file.read_text("utf-8"), encoding)
    assert get_splits(tmp_path) == EXPECTED


def test_splits_in_file_names(tmp_path):
    write_parts(tmp_path, "{role}/train{name}.png", "{role}/test_{name}.png")
    assert get_splits(tmp_path) == {"train1": "train", "train2": "train", "test_3": "test", "test_10": "test"}


def test_splits_in_root_names(tmp_path):
    write_parts(tmp_path, "clinic/{role}/{name}.png", "test_data/{role}/{name}.png")
    assert get_splits(tmp_path / "clinic", tmp_path / "test_data") == EXPECTED | {"1": None, "2": None}
    assert get_splits(tmp_path / "test_data") == {"3": None, "10": None}


def test_title_containing_split_word_is_ignored(tmp_path):
    sets.write_paired_set(tmp_path / "tongue_test")
    assert set(get_splits(tmp_path).values()) == {None}


def test_yaml_that_splits_nothing_is_ignored(tmp_path):
    sets.write_paired_set(tmp_path)
    save_file(tmp_path / "data.yaml", "train: images\nval: images")
    save_file(tmp_path / "camera.yaml", "%YAML:1.0\nfocus: [")
    assert set(get_splits(tmp_path).values()) == {None}


def test_unknown_split_value_raises(tmp_path):
    sets.write_paired_set(tmp_path)
    save_file(tmp_path / "patients.csv", "id,stage\n1,early\n2,late")
    assert set(get_splits(tmp_path).values()) == {None}
    save_file(tmp_path / "meta.csv", "id,split\n1,train\n2,tset")
    with pytest.raises(TumambaError, match=r"meta\.csv has the unknown split 'tset'"):
        get_splits(tmp_path)


def test_cross_validation_lists_are_ignored(tmp_path):
    sets.write_paired_set(tmp_path)
    for fold, (train, val) in enumerate([("1\n2", "3"), ("3", "1\n2")]):
        save_file(tmp_path / f"train_fold{fold}.txt", train)
        save_file(tmp_path / f"val_fold{fold}.txt", val)
    save_file(tmp_path / "test.txt", "10")
    assert get_splits(tmp_path) == {"1": None, "2": None, "3": None, "10": "test"}


def test_list_in_legacy_encoding_raises(tmp_path):
    sets.write_paired_set(tmp_path, "images/舌{}.jpg", "masks/舌{}.png")
    (tmp_path / "patients.csv").write_text("姓名,年龄", "gbk")
    assert len(get_splits(tmp_path)) == 4
    (tmp_path / "test.txt").write_text("舌3.jpg", "gbk")
    with pytest.raises(TumambaError, match=r"test\.txt is not UTF-8"):
        get_splits(tmp_path)


@pytest.mark.parametrize("layout", ["one COCO file", "COCO file per patient", "masks", "list"])
def test_repeated_file_names_compare_constant_candidates(tmp_path, monkeypatch, layout):
    paths = [f"clinic/patient{index}/front.png" for index in range(30)]
    for index, path in enumerate(paths):
        save_file(tmp_path / path, sets.create_photo("1"))
        if layout == "COCO file per patient":
            save_file(tmp_path / f"ann/patient{index}.json", sets.create_coco_document({"1": "front.png"}))
        elif layout != "one COCO file":
            save_file(tmp_path / path.replace("clinic", "masks"), sets.create_mask("1"))
    if layout == "one COCO file":
        save_file(tmp_path / "ann.json", sets.create_coco_document({str(i): x for i, x in enumerate(paths)}))
    if layout == "list":
        save_file(tmp_path / "test.txt", "\n".join(f"/mnt/{path}" for path in paths))
    candidate_counts, select_best = [], photo_index._select_best

    def count_candidates(file, photos, rank):
        candidate_counts.append(len(photos))
        return select_best(file, photos, rank)

    monkeypatch.setattr(photo_index, "_select_best", count_candidates)
    samples = find_samples([tmp_path])
    assert [sample.photo.relative_to(tmp_path) for sample in samples] == list(map(Path, paths))
    assert max(candidate_counts) == 1


@pytest.mark.parametrize("number", ["Infinity", "-Infinity", "NaN", "1e999", "1e30", "-5e9", "null"])
@pytest.mark.parametrize("field", ["counts", "polygon", "width", "points"])
def test_out_of_range_numbers_name_the_file(tmp_path, field, number):
    save_file(tmp_path / "1.jpg", sets.create_photo("1"))
    segmentation = {"counts": [10, "X", 10]} if field == "counts" else [[1, 1, 50, 9, 9, "X"]]
    document = sets.create_coco_document({"1": "1.jpg"}, lambda _: segmentation)
    if field == "width":
        document["images"][0]["width"] = "X"
    if field == "points":
        document = sets.create_labelme_document(("tongue", [[1, 1], [9, "X"]], "circle"))
    save_file(tmp_path / "1.json", json.dumps(document).replace('"X"', number))
    with pytest.raises(TumambaError, match=r"1\.json is not valid"), np.errstate(all="raise"):
        find_samples([tmp_path])[0].load()
