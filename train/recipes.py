"""Training hyperparameters: the default, fine-tuning, and each paper's."""

from dataclasses import dataclass, replace
from typing import Literal

from ..runtimes.errors import TumambaError
from ..runtimes.splits import PAPER_SEED, TEST_FRACTION


@dataclass(frozen=True)
class Recipe:
    """A run's state stores these fields by name. A new field's default keeps the behavior of stored runs."""

    name: str = "default"
    epochs: int | None = None
    steps: int = 3000
    """The run's length when `epochs` is None."""
    batch: int = 16
    """The batch size over all processes."""
    rate: float = 2e-3
    """The peak learning rate."""
    encoder_rate: float = 0.3
    """A pretrained encoder's learning rate, as a fraction of `rate`."""
    weight_decay: float = 0.02
    """AdamW's, so 0 gives Adam."""
    schedule: Literal["linear", "constant"] = "linear"
    ema: float = 0.998
    """The decay of the weights' moving average."""
    freeze_statistics: bool = False
    """Whether batch norms keep their running statistics."""
    stage_weight: float = 0.25
    """The weight of each stage's cross-entropy, relative to the output's."""
    iou_weight: float = 0.5
    distillation_weight: float = 0.0
    """The fraction of a heavily augmented image's loss that follows the teacher's logits, not the labels."""
    feature_weight: float = 0.0
    """The weight of the cosine distance to the teacher's encoder features, on the same images."""
    augmentation: Literal["wild", "flip-colour", "none"] = "wild"
    """`wild` mixes heavy and mild augmentation."""
    wild_share: float = 0.8
    """The fraction of images with heavy augmentation."""
    small_fraction: float = 0.0
    """The fraction of heavily augmented images in which the tongue covers 0.25% to 4% of the frame."""
    synthetic_fraction: float = 0.0
    """The fraction of heavily augmented tongue photos that are replaced by a synthetic negative."""
    empty_share: float = 0.12
    """The maximum fraction of an epoch's photos with no tongue."""
    fit: Literal["letterbox", "stretch"] | None = None
    """None keeps the model's."""
    test_share: float = TEST_FRACTION
    """The fraction reserved for testing, of a data set that has no split of its own."""
    seed: int = 0


_FINETUNE = Recipe(
    name="finetune",
    steps=200,
    batch=8,
    rate=7e-5,
    encoder_rate=1.0,
    weight_decay=0.0,
    ema=0.95,
    freeze_statistics=True,
    distillation_weight=1.0,
    feature_weight=4.0,
    wild_share=0.5,
    small_fraction=0.1,
    synthetic_fraction=0.3,
)
_PAPER = Recipe(
    epochs=100,
    encoder_rate=1.0,
    schedule="constant",
    ema=0.0,
    stage_weight=1.0,
    iou_weight=0.0,
    empty_share=1.0,
)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(small_fraction=0.1),
        _FINETUNE,
        replace(
            _PAPER, name="tumamba", batch=5, rate=1e-4, weight_decay=0.0, augmentation="none", fit="letterbox"
        ),
        replace(
            _PAPER,
            name="papu-tonseg",
            rate=6e-5,
            weight_decay=1e-4,
            augmentation="flip-colour",
            fit="stretch",
            seed=PAPER_SEED,
        ),
    )
}


def get_recipe(name: str) -> Recipe:
    """Look up `name` in `RECIPES`."""
    if name not in RECIPES:
        raise TumambaError(f"Unknown recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPES[name]
