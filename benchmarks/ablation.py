"""Both papers' ablations and the six architectures, trained on BioHit and scored on its test split.

python benchmarks/ablation.py DATA/biohit runs/ablation --scale small

Run it again to resume after an interruption: finished variants are read back, and the interrupted one
resumes. The table goes to stdout and training's log to stderr.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tumamba.models import ModelConfig, build
from tumamba.models.checkpoint import load_checkpoint
from tumamba.models.cost import count_cost
from tumamba.models.presets import PRESETS
from tumamba.models.torch_runner import TorchRunner
from tumamba.runtimes import Segmenter
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.evaluation import evaluate
from tumamba.runtimes.utils.files import open_atomic
from tumamba.train.loop import train_network
from tumamba.train.recipes import RECIPES, Recipe
from tumamba.train.run_directory import BEST, RunDirectory
from tumamba.train.split import split_datasets

FORMAT_VERSION = 1
COLUMNS = ("miou", "precision", "recall", "f1", "mpa", "boundary_iou", "hd95")


@dataclass(frozen=True)
class Variant:
    config: ModelConfig
    paper_recipe: str
    published_miou: float | None = None


TUMAMBA, SEGFORMER = PRESETS["tumamba"], PRESETS["segformer"]
VARIANTS = {
    "unet": Variant(PRESETS["unet"], "tumamba", 95.97),
    "unet+mamba": Variant(replace(TUMAMBA, fusion=False), "tumamba", 96.90),
    "unet+fusion": Variant(replace(TUMAMBA, mamba=False), "tumamba", 96.43),
    "tumamba": Variant(TUMAMBA, "tumamba", 97.14),
    "tumamba-channel-spatial": Variant(replace(TUMAMBA, order="channel-spatial"), "tumamba", 97.05),
    "tumamba-parallel": Variant(replace(TUMAMBA, order="parallel"), "tumamba", 96.99),
    "segformer": Variant(SEGFORMER, "papu-tonseg"),
    "segformer+parallel": Variant(replace(SEGFORMER, parallel=True), "papu-tonseg"),
    "segformer+eca": Variant(replace(SEGFORMER, eca=True), "papu-tonseg"),
    "segformer+progressive": Variant(replace(SEGFORMER, progressive=True), "papu-tonseg"),
    "papu-tonseg": Variant(PRESETS["papu-tonseg"], "papu-tonseg"),
    "lraspp": Variant(PRESETS["lraspp"], "default"),
    "tumamba-mobile": Variant(PRESETS["tumamba-mobile"], "default"),
}
SMALL_SIZE = 128
SHORT_RECIPE = Recipe(steps=600, batch=4, rate=1e-3, ema=0.97, wild_share=0.0)
# A third of the time. Patches shrink with the input, or the scans would be 16 steps long.
NARROW_CHANGES = {"widths": (16, 32, 64, 128, 256), "patches": (16, 8, 4, 2), "embedding": 112, "inner": 128}


def resolve_settings(variant: Variant, arguments: argparse.Namespace) -> tuple[ModelConfig, Recipe]:
    config, full = variant.config, arguments.scale == "full"
    recipe = RECIPES[variant.paper_recipe] if full else SHORT_RECIPE
    if arguments.steps:
        recipe = replace(recipe, epochs=None, steps=arguments.steps)
    if arguments.scale == "small" and variant.paper_recipe == "tumamba":
        config = replace(config, **NARROW_CHANGES)
    size = arguments.size or (config.size if full else SMALL_SIZE)
    return replace(config, size=size, fit=recipe.fit or config.fit), recipe


def train_and_score(config: ModelConfig, recipe: Recipe, data: Path, run: RunDirectory) -> dict[str, float]:
    saved, result = run.read_settings(), run / "test-scores.json"
    if saved not in (None, (config, recipe)):
        raise TumambaError(
            f"{run.path} was trained with other resolve_settings. Pass another output directory."
        )
    if saved and result.exists():
        return json.loads(result.read_text())
    split = split_datasets([data])
    torch.manual_seed(recipe.seed)
    net = build(config, pretrained=not saved)
    with redirect_stdout(sys.stderr):
        print(f"Training {run.path}")
        initialization = "encoder" if config.has_pretrained_encoder else "random"
        train_network(net, split, recipe, run, "resume" if saved else initialization)
    best = load_checkpoint(run / BEST)
    cost = count_cost(best)
    segmenter = Segmenter(TorchRunner(best, backend=TorchRunner.detect_backends()[-1].name))
    scores = evaluate(segmenter, split.test).scores
    scores |= {"parameters": cost.parameters, "multiply_adds": cost.multiply_adds}
    with open_atomic(result) as stream:
        stream.write(json.dumps({"format_version": FORMAT_VERSION, **scores}).encode())
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="BioHit's directory")
    parser.add_argument("out", type=Path, help="receives a run directory for each variant")
    scales = "full is for a GPU; short is 128 px and 600 steps; small also halves the U-Nets' widths"
    parser.add_argument("--scale", choices=["full", "short", "small"], required=True, help=scales)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS, metavar="VARIANT")
    parser.add_argument("--size", type=int, help="input side, overriding the scale's")
    parser.add_argument("--steps", type=int, help="length of each run, overriding the scale's")
    arguments = parser.parse_args()

    titles = ["Variant", "Size", "Length", "Start", "M parameters", "GFLOPs", "mIoU", "Precision", "Recall"]
    titles += ["F1, Dice", "MPA", "Boundary IoU", "HD95, px", "Published mIoU"]
    rows = [titles, ["---"] * len(titles)]
    for name in arguments.only:
        config, recipe = resolve_settings(VARIANTS[name], arguments)
        scores = train_and_score(config, recipe, arguments.data, RunDirectory(arguments.out / name))
        length = f"{recipe.epochs} epochs" if recipe.epochs else f"{recipe.steps} steps of {recipe.batch}"
        start = "ImageNet" if config.has_pretrained_encoder else "random"
        figures = [scores["parameters"] / 1e6, scores["multiply_adds"] / 1e9]
        figures += [*(scores[column] for column in COLUMNS), VARIANTS[name].published_miou]
        cells = ["" if figure is None else f"{figure:.2f}" for figure in figures]
        rows.append([name, str(config.size), length, start, *cells])
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except TumambaError as error:
        sys.exit(f"error: {error}")
