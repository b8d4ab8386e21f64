"""Training batches. Each depends only on the seed and the step, so a run resumes exactly."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models import ModelConfig
from . import augment
from .cache import LabeledImage, PhotoCache
from .recipes import Recipe
from .synthetic import synthesize_negative

SHUFFLE_STREAM, AUGMENT_STREAM = range(2)


class Batch(NamedTuple):
    images: Tensor
    """(b, 3, size, size), uint8."""
    labels: Tensor
    """(b, 2, size, size), uint8: tongue and void, 0-255."""
    is_heavy: Tensor
    """(b,), bool: whether each image is heavily augmented."""


def stack_images(images: Sequence[np.ndarray]) -> Tensor:
    """Stack (height, width, c) arrays into (b, c, height, width), with channels last in memory."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


class Batches:
    """The `Batch` of each step, indexed by the step.

    Args:
        photos: The training photos.
        config: Gives the input size and fit.
        recipe: Gives the batch size, length, augmentation and seed.
        rank: This process's index. It gets its own shard of each batch.
        process_count: The number of training processes.
        mild_only_count: How many of the last photos never get heavy augmentation.
    """

    def __init__(
        self,
        photos: PhotoCache,
        config: ModelConfig,
        recipe: Recipe,
        rank: int = 0,
        process_count: int = 1,
        mild_only_count: int = 0,
    ) -> None:
        self.photos, self.config, self.recipe = photos, config, recipe
        self._first_mild_only_index = len(photos) - mild_only_count
        shard_size = math.ceil(recipe.batch / process_count)
        self.batch_size = shard_size * process_count
        self.shard = range(rank * shard_size, (rank + 1) * shard_size)
        positive_count = len(photos.positive_indices)
        max_negatives = positive_count * recipe.empty_share / max(1 - recipe.empty_share, 1e-9)
        self.negative_count = min(len(photos.negative_indices), math.ceil(max_negatives))
        self.steps_per_epoch = math.ceil((positive_count + self.negative_count) / self.batch_size)
        self.step_count = recipe.steps if recipe.epochs is None else recipe.epochs * self.steps_per_epoch
        self._get_epoch_order = lru_cache(2)(self._shuffle_indices)

    def __getitem__(self, step: int) -> Batch:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        order, images, is_heavy = self._get_epoch_order(epoch), [], []
        for slot in self.shard:
            rng = np.random.default_rng([self.recipe.seed, AUGMENT_STREAM, step, slot])
            index = order[(batch_index * self.batch_size + slot) % len(order)]
            may_be_heavy = self.recipe.augmentation == "wild" and index < self._first_mild_only_index
            is_heavy.append(may_be_heavy and rng.random() < self.recipe.wild_share)
            images.append(self._augment_image(self.photos[index], rng, is_heavy[-1]))
        rgb, labels = map(stack_images, zip(*images, strict=True))
        return Batch(rgb, labels, torch.tensor(is_heavy))

    def _shuffle_indices(self, epoch: int) -> list[int]:
        rng = np.random.default_rng([self.recipe.seed, SHUFFLE_STREAM, epoch])
        negatives = rng.permutation(self.photos.negative_indices)[: self.negative_count].tolist()
        return rng.permutation(self.photos.positive_indices + negatives).tolist()

    def _augment_image(self, image: LabeledImage, rng: np.random.Generator, is_heavy: bool) -> LabeledImage:
        recipe, size, fit = self.recipe, self.config.size, self.config.fit
        if recipe.augmentation == "none":
            return augment.fit_to_input(image, size, fit)
        if recipe.augmentation == "flip-colour":
            return augment.apply_flip_and_color(image, rng, size, fit)
        if is_heavy:
            # Only here, where the teacher gives the target: an inpainted tongue resembles a blurred one.
            if rng.random() < recipe.synthetic_fraction and image.labels[..., 0].any():
                image = synthesize_negative(image, rng, size)
            small = rng.random() < recipe.small_fraction
            return augment.apply_heavy_augmentation(image, rng, size, fit, self.photos, small)
        return augment.apply_mild_augmentation(image, rng, size, fit)
