"""The recipe of the bundled tumamba-mobile: train a wider parent, prune it, and train the result.

python benchmarks/recipe.py DATA runs/recipe

DATA holds the data sets of docs/model-card.md. Stages that train resume if interrupted.
"""

import argparse
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from channel_pruning import prune_network
from label_boxes import clean_mask, label_boxes
from model_quality import is_validation_sample
from PIL import Image

from tumamba.models import TongueNet, build
from tumamba.models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint, save_checkpoint
from tumamba.models.presets import PRESETS
from tumamba.models.tumamba import TUMambaConfig
from tumamba.runtimes.datasets import Sample, find_samples
from tumamba.runtimes.images.decoding import find_photos
from tumamba.runtimes.splits import SampleSplit, split_with_paper_seed
from tumamba.train.batches import Batches
from tumamba.train.cache import PhotoCache
from tumamba.train.loop import CACHE_SCALE, train_network
from tumamba.train.recipes import Recipe
from tumamba.train.run_directory import BEST, LAST, RunDirectory

MOBILE = cast(TUMambaConfig, PRESETS["tumamba-mobile"])
PARENT = replace(MOBILE, encoder_widths=(), widths=(16, 32, 64, 128))
WARM_START = replace(PARENT, size=192, embedding=48, inner=32)
PARENT_FILE, REFITTED_FILE = "parent.safetensors", "refitted.safetensors"

WARM_START_RECIPE = Recipe(steps=700, ema=0.98)
MAIN_RECIPE = Recipe(steps=5400, seed=1)
REFINE_RECIPE = Recipe(steps=7200, rate=1.2e-3, stage_weight=0.1, wild_share=0.72, empty_share=0.2, seed=2)
CALIBRATION_RECIPE = Recipe(batch=128, empty_share=0.2, seed=1)
RETRAIN_RECIPE = replace(
    REFINE_RECIPE,
    steps=10_000,
    encoder_rate=0.6,
    small_fraction=0.12,
    empty_share=0.15,
    seed=3,
)
ANNEAL_RECIPE = replace(
    RETRAIN_RECIPE,
    steps=2400,
    rate=4e-4,
    freeze_statistics=True,
    stage_weight=0.05,
    wild_share=0.85,
    small_fraction=0.15,
    empty_share=0.1,
    seed=4,
)
EARLIER_CHECKPOINT_WEIGHT = 0.25


def load_biohit_training_samples(data: Path) -> list[Sample]:
    return split_with_paper_seed(find_samples([data / "biohit"]))[0]


def split_roots(data: Path, roots: list[Path]) -> SampleSplit:
    """Train on BioHit's 240 training photos and on `roots`, less their validation photos."""
    split = SampleSplit(load_biohit_training_samples(data), [], [])
    for sample in find_samples(roots):
        (split.val if is_validation_sample(sample) else split.train).append(sample)
    return split


def split_all_datasets(data: Path, out: Path, biohit_repeats: int = 1) -> SampleSplit:
    split = split_roots(data, [data / "closeup", data / "backgrounds", data / "no_tongue", out / "lowerface"])
    # Scenes are repeated so that they are pasted behind tongues as often as faces are.
    split.train.extend([x for x in split.train if x.photo.parent.name == "backgrounds"])
    # The sets disagree on where a tongue's root ends, and BioHit's convention is the least frequent.
    split.train.extend((biohit_repeats - 1) * load_biohit_training_samples(data))
    return split


def train_or_resume(
    net: TongueNet, split: SampleSplit, recipe: Recipe, directory: Path, mild_repeats: Sequence[Sample] = ()
) -> None:
    run = RunDirectory(directory)
    train_network(
        net, split, recipe, run, "resume" if run.read_settings() else "encoder", mild_repeats=mild_repeats
    )


def freeze_stem(net: TongueNet) -> TongueNet:
    for name in ("conv_stem", "bn1"):  # already tuned, and their gradients cost the most
        net.get_submodule(f"body.encoder.net.{name}").requires_grad_(False)
    return net


def train_warm_start(data: Path, out: Path) -> None:
    # Without lowerface, no_tongue would teach that their shared rig never shows a tongue.
    split = split_roots(data, [data / "closeup", data / "backgrounds"])
    torch.manual_seed(WARM_START_RECIPE.seed)
    train_or_resume(build(WARM_START, pretrained=True), split, WARM_START_RECIPE, out / "warm-start")


def label_lowerface(data: Path, out: Path) -> None:
    photos = find_photos([data / "lowerface" / "images"])
    images, masks = out / "lowerface" / "images", out / "lowerface" / "masks"
    for directory in (images, masks):
        directory.mkdir(parents=True, exist_ok=True)
    for photo, mask in zip(photos, label_boxes(photos, data / "lowerface" / "boxes"), strict=True):
        shutil.copyfile(photo, images / photo.name)
        Image.fromarray(clean_mask(mask)).save(masks / f"{photo.stem}.png")


def train_on_all_datasets(data: Path, out: Path) -> None:
    torch.manual_seed(MAIN_RECIPE.seed)
    net, weights = build(PARENT), load_checkpoint(out / "warm-start" / BEST).state_dict()
    net.load_state_dict({name: x for name, x in weights.items() if ".attention." not in name}, strict=False)
    train_or_resume(freeze_stem(net), split_all_datasets(data, out), MAIN_RECIPE, out / "main")


def refine_model(data: Path, out: Path) -> None:
    net = freeze_stem(load_checkpoint(out / "main" / BEST))
    train_or_resume(net, split_all_datasets(data, out, biohit_repeats=3), REFINE_RECIPE, out / "refine")
    save_checkpoint(load_checkpoint(out / "refine" / LAST), out / PARENT_FILE, half=True)


def get_variant_directory(out: Path, mamba: bool) -> Path:
    return out if mamba else out / "no-mamba"


def prune_model(data: Path, out: Path, mamba: bool = True) -> None:
    samples = split_all_datasets(data, out, biohit_repeats=2).train[::9]
    with closing(PhotoCache(samples, CACHE_SCALE * MOBILE.size, out, 1)) as photos:
        images = Batches(photos, MOBILE, CALIBRATION_RECIPE)[0].images.float()
    net = prune_network(load_checkpoint(out / PARENT_FILE), replace(MOBILE, mamba=mamba), images)
    (directory := get_variant_directory(out, mamba)).mkdir(exist_ok=True)
    save_checkpoint(net, directory / REFITTED_FILE)


def retrain_pruned(data: Path, out: Path, mamba: bool = True) -> None:
    directory, split = get_variant_directory(out, mamba), split_all_datasets(data, out, biohit_repeats=3)
    net = freeze_stem(load_checkpoint(directory / REFITTED_FILE))
    train_or_resume(net, split, RETRAIN_RECIPE, directory / "retrain")


def anneal_pruned(data: Path, out: Path, mamba: bool = True) -> None:
    directory, split = get_variant_directory(out, mamba), split_all_datasets(data, out)
    net = freeze_stem(load_checkpoint(directory / "retrain" / LAST))
    # Repeats sharpen clean outlines. Under heavy augmentation they would spread one set's convention.
    closeups = [x for x in split.train if x.photo.is_relative_to(data / "closeup")]
    repeats = 3 * load_biohit_training_samples(data) + closeups[::2]
    train_or_resume(net, split, ANNEAL_RECIPE, directory / "anneal", repeats)


def average_checkpoints(_data: Path, out: Path, mamba: bool = True) -> None:
    """An average with an earlier checkpoint misses fewer corrupted tongues, but has coarser outlines."""
    directory, weight = get_variant_directory(out, mamba), EARLIER_CHECKPOINT_WEIGHT
    net = load_checkpoint(directory / "anneal" / LAST)
    earlier = load_checkpoint(directory / "retrain" / BEST).state_dict()
    net.load_state_dict(
        {name: (1 - weight) * x + weight * earlier[name] for name, x in net.state_dict().items()}
    )
    save_checkpoint(net, directory / BUNDLED_CHECKPOINT.name, half=True)


PARENT_STAGES = {
    "warm-start": train_warm_start,
    "label": label_lowerface,
    "main": train_on_all_datasets,
    "refine": refine_model,
}
PRUNED_STAGES = {
    "prune": prune_model,
    "retrain": retrain_pruned,
    "anneal": anneal_pruned,
    "average": average_checkpoints,
}

if __name__ == "__main__":
    stages = [*PARENT_STAGES, *PRUNED_STAGES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument(
        "--no-mamba", action="store_true", help="prune the Mamba block too, into OUT/no-mamba"
    )
    arguments = parser.parse_args()
    for stage in arguments.stages:
        if stage in PARENT_STAGES:
            PARENT_STAGES[stage](arguments.data, arguments.out)
        else:
            PRUNED_STAGES[stage](arguments.data, arguments.out, not arguments.no_mamba)
