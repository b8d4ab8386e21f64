"""The model card's scores, at each photo's own size.

python benchmarks/model_quality.py DATA [MODEL...]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tumamba.cli.options import open_model
from tumamba.runtimes import Segmenter
from tumamba.runtimes.datasets import Sample, find_samples
from tumamba.runtimes.evaluation import evaluate
from tumamba.runtimes.splits import split_with_paper_seed

LOW_IOU = 85
FALSE_TONGUE_AREA = 0.005


def is_validation_sample(sample: Sample) -> bool:
    """The bundled model's validation rule, for every data set but BioHit."""
    return sample.photo.name[0] in "01"


def find_validation_samples(*roots: Path) -> list[Sample]:
    return list(filter(is_validation_sample, find_samples(roots)))


def count_false_tongues(segmenter: Segmenter, data: Path) -> str:
    negatives = find_validation_samples(data / "no_tongue", data / "backgrounds")
    return f"{sum(segmenter(x.photo).mask.mean() > FALSE_TONGUE_AREA for x in negatives)} of {len(negatives)}"


def format_score(segmenter: Segmenter, samples: Sequence[Sample]) -> str:
    result = evaluate(segmenter, samples)
    low_count = sum(photo.scores["iou"] < LOW_IOU for photo in result.photos)
    return f"{result.scores['miou']:.2f} ({low_count} of {len(samples)} under IoU 0.85)"


def print_score_table(data: Path, models: Sequence[Path | None]) -> None:
    biohit_test = split_with_paper_seed(find_samples([data / "biohit"]))[1]
    datasets = biohit_test, find_validation_samples(data / "closeup"), find_samples([data / "phone"])
    print("| Model | BioHit test | `closeup` validation | `phone` | False tongues |\n|---|---|---|---|---|")
    for model in models:
        segmenter = Segmenter(open_model(model))
        cells = [*(format_score(segmenter, x) for x in datasets), count_false_tongues(segmenter, data)]
        print(f"| {model or 'bundled'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="*", help="default: the bundled ONNX file")
    arguments = parser.parse_args()
    print_score_table(arguments.data, arguments.models or [None])
