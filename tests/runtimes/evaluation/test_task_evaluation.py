"""`eval` for each task, against scikit-learn and scikit-image, and its held-out status."""

import cv2
import drawn_sets as sets
import numpy as np
import pytest
from drawn_photos import INFO, RednessRunner
from drawn_sets import save_file
from drawn_tasks import FunctionModel, run_command, run_eval
from msgspec import structs
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn.metrics import accuracy_score, balanced_accuracy_score, jaccard_score, top_k_accuracy_score

from tumamba.runtimes.datasets import find_samples
from tumamba.runtimes.errors import NoMasksError, TumambaError
from tumamba.runtimes.evaluation import find_task_samples
from tumamba.runtimes.splits import compute_photo_digest, split_samples

PIXELS = np.zeros((4, 4, 3), np.uint8)


def create_classifier(class_count, labels=()):
    return FunctionModel("classification", lambda x: x[:, 0, 0, :class_count] * 9, (12, 12), labels=labels)


def test_top_k_matches_scikit_learn(tmp_path):
    random, names = np.random.default_rng(0), list("hgfedcba")
    truth, scores = random.integers(0, 8, 60), np.stack([random.permutation(12) * 20 for _ in range(60)])
    for index, row in enumerate(scores):
        save_file(tmp_path / f"set/{names[truth[index]]}/{index}.png", np.tile(np.uint8(row), (12, 1)))
    result = run_eval(create_classifier(8, names), tmp_path / "set", "--out", tmp_path / "out")
    for k in (1, 5):
        assert result[f"top{k}"] == pytest.approx(100 * top_k_accuracy_score(truth, scores[:, :8], k=k))
    assert result["class_top1"]["h"] == pytest.approx(100 * (scores[truth == 0, :8].argmax(1) == 0).mean())
    assert "true_label,label,top1" in (tmp_path / "out/eval-photos.csv").read_text("utf-8-sig")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("", {"b/1": (1, None), "a/x/1": (0, None)}),
        ("", {"images/val/a/1": (0, "val"), "images/train/b/1": (1, "train")}),
        ("", {"a/test/1": (0, "test"), "b/train/1": (1, "train")}),
        ("", {"1/1": (1, None)}),
        (["train", "test tube"], {"train/1": (0, None), "Test_Tube/1": (1, None)}),
        (["car", "train"], {"test/train/1": (1, "test"), "train/car/1": (0, "train")}),
        (["no mask", "mask"], {"mask/1": (1, None), "no_mask/images/1": (0, None), "no_mask/masks/1": None}),
        (["n01440764 tench, Tinca", "n01443537 goldfish"], {"n01443537/1": (1, None), "tench/1": (0, None)}),
    ],
)
def test_class_directory_layouts(tmp_path, labels, expected):
    for path in expected:
        save_file(tmp_path / f"{path}.png", PIXELS)
    samples = find_task_samples(create_classifier(2, labels).info, [tmp_path])
    assert {sample.photo: (sample.class_index, sample.split) for sample in samples} == {
        tmp_path / f"{path}.png": value for path, value in expected.items() if value
    }


def test_class_directories_as_roots(tmp_path):
    roots = [save_file(tmp_path / name / "images/1.png", PIXELS).parents[1] for name in "ba"]
    assert [sample.class_index for sample in find_task_samples(create_classifier(2, "ab").info, roots)] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("class_count", "labels", "directories", "error", "message"),
    [
        (2, "ab", "ac", TumambaError, "c matches none"),
        (2, "ab", ["."], NoMasksError, "0 class directories"),
        (3, "", "ab", NoMasksError, "2 class directories"),
        (11, "", range(11), TumambaError, "ambiguous"),
    ],
)
def test_class_directory_errors(tmp_path, class_count, labels, directories, error, message):
    for name in directories:
        save_file(tmp_path / f"{name}/1.png", PIXELS)
    with pytest.raises(error, match=message):
        find_task_samples(create_classifier(class_count, labels).info, [tmp_path])


def test_segmentation_scores_match_scikit_learn(tmp_path):
    random = np.random.default_rng(0)
    predicted = random.integers(0, 3, (3, 32, 32))
    truth = np.where(
        random.random(predicted.shape) < 0.3, random.choice([0, 1, 255], predicted.shape), predicted
    )
    for index in range(3):
        save_file(tmp_path / f"set/A/{index}.png", np.eye(3, dtype=np.uint8)[predicted[index]] * 255)
        save_file(tmp_path / f"set/B/{index}.png", truth[index].astype(np.uint8))
    model = FunctionModel("segmentation", lambda x: np.concatenate([x, -x[:, :1]], 1), labels="abcd")
    arguments = tmp_path / "set", "--images", "A", "--masks", "B"
    result, pair = run_eval(model, *arguments), (truth[truth < 255], predicted[truth < 255])
    assert result["class_iou"] == pytest.approx(
        dict(zip("abc", 100 * jaccard_score(*pair, average=None), strict=True))
    )
    assert result["miou"] == pytest.approx(100 * jaccard_score(*pair, average="macro"))
    assert result["mpa"] == pytest.approx(100 * balanced_accuracy_score(*pair))
    assert result["accuracy"] == pytest.approx(100 * accuracy_score(*pair))
    assert "IoU by class" in run_command(model, "eval", *arguments, "--out", tmp_path / "out").stdout


@pytest.mark.parametrize(
    ("input_path", "target_path", "options"),
    [
        ("input/{}", "target/{}", []),
        ("DIV2K_valid_LR_bicubic/X2/{}x2", "DIV2K_valid_HR/{}", []),
        ("test/noisy/{}", "test/images/{}", []),
        ("{}_LR", "{}_HR", []),
        ("clean/{}", "B/{}", ["--images", "clean", "--targets", "B"]),
    ],
)
def test_restoration_scores_match_scikit_image(tmp_path, input_path, target_path, options):
    random, psnr, ssim = np.random.default_rng(0), [], []
    for index in range(2):
        target = cv2.resize(random.integers(0, 256, (9 + index, 9, 3), np.uint8), (101, 60))
        photo = cv2.resize(target[:, :100], (50, 30), interpolation=cv2.INTER_AREA)
        save_file(tmp_path / f"set/{input_path.format(index)}.png", photo)
        save_file(tmp_path / f"set/{target_path.format(index)}.png", target)
        pair = target[:, :100], photo.repeat(2, 0).repeat(2, 1)
        psnr.append(peak_signal_noise_ratio(*pair))
        ssim.append(
            structural_similarity(*pair, channel_axis=2, gaussian_weights=True, use_sample_covariance=False)
        )
    model = FunctionModel("restoration", lambda x: x.repeat(2, 2).repeat(2, 3))
    result = run_eval(model, tmp_path / "set", *options, "--out", tmp_path / "out")
    assert (result["psnr"], result["ssim"]) == pytest.approx((np.mean(psnr), np.mean(ssim)), rel=1e-5)
    with pytest.raises(TumambaError, match="No target is 1 times"):
        run_eval(FunctionModel("restoration", lambda x: x), tmp_path / "set", *options)


def test_identical_images_have_finite_psnr(tmp_path):
    for name in ("lq", "gt"):
        save_file(tmp_path / name / "1.png", PIXELS)
    result = run_eval(FunctionModel("restoration", lambda x: x), tmp_path)
    assert (result["psnr"], result["ssim"]) == (100, 1)


def test_held_out_status(tmp_path):
    for name in map(str, range(10)):
        save_file(tmp_path / f"images/{name}.png", sets.create_photo(name))
        save_file(tmp_path / f"masks/{name}.png", sets.create_mask(name))
    parts = split_samples(find_samples([tmp_path]))
    model = RednessRunner()

    def get_status(training_samples, split):
        digests = [compute_photo_digest(sample.photo) for sample in training_samples]
        model.info = structs.replace(INFO, training_digests=digests)
        result = run_eval(model, tmp_path, "--split", split)
        return result["photos"], result["training_photos"], result["held_out"]

    seen = parts.train + parts.val
    assert get_status([], "test") == (2, None, None)
    assert get_status(seen, "test") == (2, 0, True)
    assert get_status(seen + parts.test[:1], "test") == (1, 0, True)
    assert get_status(seen + parts.test, "test") == (2, 2, False)
    assert get_status(parts.test, "train") == (8, 0, None)
    assert get_status(seen, "val") == (1, 1, False)
    assert get_status(seen, "all") == (10, 8, False)
    assert "trained or selected on 8 of these 10" in run_command(model, "eval", tmp_path).stdout
