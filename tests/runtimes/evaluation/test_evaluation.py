import csv
import json
import math

import drawn_sets as sets
import numpy as np
import pytest
from drawn_photos import save_redness_onnx
from drawn_sets import create_mask, create_photo, save_file
from PIL import Image

from tumamba.runtimes.evaluation.metrics import compute_confusion_matrix, compute_edge_scores, compute_scores


def test_binary_scores():
    true = np.array([[1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 255, 255]], np.uint8)
    predicted = np.array([[1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 1, 0]], bool)
    assert compute_confusion_matrix(predicted, true).tolist() == [[4, 2], [1, 3]]
    expected = {"miou": (3 / 6 + 4 / 7) / 2, "precision": 3 / 5, "recall": 3 / 4, "f1": 2 / 3, "dice": 2 / 3}
    expected |= {"mpa": (3 / 4 + 4 / 6) / 2, "iou": 3 / 6, "accuracy": 7 / 10}
    assert compute_scores(compute_confusion_matrix(predicted, true)) == pytest.approx(
        {k: 100 * v for k, v in expected.items()}
    )


def test_binary_scores_with_zero_denominator():
    assert set(compute_scores(np.array([[9, 0], [0, 0]])).values()) == {100}
    assert compute_scores(np.array([[9, 0], [1, 0]]))["precision"] == 0


def compute_depth(mask, order):
    """Each pixel's distance to the nearest one outside the mask or the frame."""
    inside, outside = np.argwhere(mask), np.argwhere(~np.pad(mask, 1)) - 1
    depth = np.zeros(mask.shape)
    depth[mask] = [np.linalg.norm(outside - point, order, axis=1).min() for point in inside]
    return depth


def test_edge_scores_match_definitions():
    true = create_mask("1")[::2, ::2] > 0
    predicted = np.roll(create_mask("3")[::2, ::2], -12, axis=0) > 0
    band = round(0.02 * math.hypot(*true.shape))
    a, b = (mask & (compute_depth(mask, np.inf) <= band) for mask in (true, predicted))
    edge_a, edge_b = (np.argwhere(compute_depth(mask, 1) == 1) for mask in (true, predicted))
    distances = np.linalg.norm(edge_a[:, None] - edge_b, axis=2)
    assert compute_edge_scores(predicted, true.astype(np.uint8)) == pytest.approx(
        {
            "boundary_iou": 100 * (a & b).sum() / (a | b).sum(),
            "hd95": max(np.percentile(distances.min(axis), 95) for axis in (0, 1)),
        }
    )


def test_edge_scores_for_missed_absent_and_void():
    true = create_mask("1")
    assert compute_edge_scores(true > 1, true) == {"boundary_iou": 0, "hd95": 150}
    assert compute_edge_scores(true > 0, true * 0) == {}
    wider = np.roll(true, 3, axis=1) | true
    assert compute_edge_scores(wider > 0, np.where(wider > true, 255, true)) == {
        "boundary_iou": 100,
        "hd95": 0,
    }


@pytest.fixture
def model(tmp_path):
    save_redness_onnx(tmp_path / "red.onnx")
    return "red.onnx"


def test_eval_json_table_and_sheet(tmp_path, tumamba, model):
    root = sets.write_paired_set(tmp_path / "=舌")
    save_file(root / "masks/3.png", create_mask("10"))
    save_file(root / "no_tongue/red.jpg", create_photo("1"))
    process = tumamba("eval", "=舌", "--model", model, "--json", "--out", "report")
    result = json.loads(process.stdout)
    assert (result["photos"], result["false_tongues"], result["missed_tongues"]) == (5, 1, 0)
    assert 60 < result["miou"] < 90

    with (tmp_path / "report/eval-photos.csv").open(encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["photo"] for row in rows[:2]] == ["./=舌/no_tongue/red.jpg", "./=舌/images/3.jpg"]
    assert rows[0]["hd95"] == ""
    assert all(float(row["iou"]) > 90 for row in rows[2:])
    assert result["hd95"] == pytest.approx(np.mean([float(row["hd95"]) for row in rows[1:]]), abs=1e-3)
    assert Image.open(tmp_path / "report/eval-worst.png").size == (1280, 640)


def test_eval_split(tmp_path, tumamba, model):
    sets.write_yolo_set(tmp_path / "set")
    assert "on 1 photos" in tumamba("eval", "set", "--model", model, "--split", "val").stdout
    process = tumamba("eval", "set", "--model", model, "--split", "test")
    assert (process.returncode, process.stderr) == (1, "error: set has no test split. Choose train or val.\n")
