import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from drawn_photos import draw_photo
from tiny_presets import get_tiny_preset

from tumamba.train import augment, geometric, loading, synthetic
from tumamba.train.batches import Batches
from tumamba.train.cache import PhotoCache
from tumamba.train.losses import compute_segmentation_loss
from tumamba.train.recipes import Recipe


def create_sample(width=320, height=240, left=0.1, label=1):
    photo, mask = draw_photo(width, height, left)
    return SimpleNamespace(photo=Path(), load=lambda: (np.asarray(photo), mask.astype(np.uint8) * label))


def compute_color_iou(rgb, edge_distance, tongue):
    is_red = (rgb[..., 0] > 155) & (edge_distance > 0)
    return (is_red & tongue).sum() / (is_red | tongue).sum()


@pytest.fixture
def photos(tmp_path):
    samples = [create_sample(left=index / 20) for index in range(8)] + [create_sample(label=0)] * 20
    with closing(PhotoCache(samples, 128, tmp_path, 2)) as cache:
        yield cache


def test_cache_downscales_and_leaves_no_file(photos, tmp_path):
    assert photos[3].rgb.shape == (96, 128, 3)
    assert (len(photos.positive_indices), len(photos.negative_indices)) == (8, 20)
    assert not list(tmp_path.iterdir())


def test_labels_stay_aligned_at_all_scales(photos):
    areas = []
    for seed in range(100):
        rgb, labels, edge_distance = geometric.randomize_framing(photos[2], np.random.default_rng(seed), 96)
        tongue = labels[..., 0] > 127
        assert compute_color_iou(rgb, edge_distance, tongue) > 0.95
        areas.append(tongue.mean())
    assert min(areas) < 0.04 and max(areas) > 0.7


def test_small_tongues_cover_under_one_percent(photos):
    areas = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        rgb, labels, edge_distance = geometric.randomize_framing(photos[2], rng, 224, small=True)
        assert compute_color_iou(rgb, edge_distance, labels[..., 0] > 127) > 0.85
        areas.append(labels[..., 0].mean() / 255)
    assert min(areas) < 0.005 and max(areas) < 0.06


def test_synthetic_negatives_contain_no_tongue(photos, monkeypatch):
    monkeypatch.setattr(synthetic, "generate_scene", lambda _rng, size: np.zeros((size, size, 3), np.uint8))
    for seed in range(20):
        rgb, labels = synthetic.synthesize_negative(photos[2], np.random.default_rng(seed), 64)
        assert labels.shape == (*rgb.shape[:2], 2) and not labels.any()
        assert not (rgb[..., 0] > 155).any()


def test_background_does_not_cover_tongue(photos):
    for seed in range(50):
        rng = np.random.default_rng(seed)
        warped = geometric.randomize_framing(photos[2], rng, 96)
        tongue = warped.labels[..., 0] > 0
        np.testing.assert_array_equal(
            augment._composite_background(warped, rng, photos)[tongue], warped.rgb[tongue]
        )


@pytest.mark.parametrize("augmentation", ["wild", "flip-colour", "none"])
def test_degenerate_photo_sizes(augmentation, tmp_path):
    samples = [
        create_sample(3, 400),
        create_sample(400, 2),
        create_sample(4, 4),
        create_sample(1, 1, label=0),
        create_sample(label=255),
    ]
    recipe = Recipe(augmentation=augmentation, empty_share=1.0, small_fraction=0.3, synthetic_fraction=0.3)
    with closing(PhotoCache(samples, 128, tmp_path, 1)) as cache:
        batches = Batches(cache, get_tiny_preset("unet"), recipe)
        for step in range(6):
            assert [tuple(x.shape) for x in batches[step]] == [(16, 3, 64, 64), (16, 2, 64, 64), (16,)]


def test_shards_concatenate_to_full_batch(photos):
    full_batch = Batches(photos, get_tiny_preset("unet"), Recipe(batch=4))[5]
    shards = [Batches(photos, get_tiny_preset("unet"), Recipe(batch=4), rank, 2)[5] for rank in (0, 1)]
    assert torch.equal(full_batch.images, torch.cat([shard.images for shard in shards]))


def test_epoch_has_all_positives_and_bounded_negatives(photos):
    batches = Batches(photos, get_tiny_preset("unet"), Recipe(batch=10, augmentation="none", empty_share=0.2))
    labels = batches[0].labels
    assert batches.steps_per_epoch == 1
    assert len(labels.unique(dim=0)) == 8 + 1


def test_mild_only_photos_are_never_heavily_augmented(photos):
    recipe = Recipe(batch=len(photos), wild_share=1.0, empty_share=1.0)
    batch = Batches(photos, get_tiny_preset("unet"), recipe, mild_only_count=3)[0]
    assert int(batch.is_heavy.sum()) == len(photos) - 3


def test_void_pixels_have_no_gradient():
    labels = torch.zeros(1, 2, 16, 16, dtype=torch.uint8)
    labels[:, 0, :4], labels[:, 1, 8:] = 255, 255
    maps = [torch.zeros(1, 1, 16, 16, requires_grad=True) for _ in range(2)]
    compute_segmentation_loss(maps, labels, Recipe()).sum().backward()
    for logits in maps:
        assert logits.grad[0, 0, :, 0].sign().tolist() == [-1] * 4 + [1] * 4 + [0] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="batches are made in processes only on Linux")
def test_worker_processes_preserve_batch_order(photos):
    batches, steps = Batches(photos, get_tiny_preset("unet"), Recipe(batch=4)), range(3, 12)
    for step, loaded in zip(steps, loading.prefetch_in_processes(batches, steps, 2), strict=True):
        assert all(map(torch.equal, loaded, batches[step]))
