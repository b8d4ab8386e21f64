"""`tumamba eval`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..runtimes.errors import TumambaError
from .options import ModelOption, open_model
from .terminal import print_line, track_progress

if TYPE_CHECKING:
    from ..runtimes.evaluation import Evaluation

_TITLES = {
    "miou": "mIoU, %",
    "precision": "Precision, %",
    "recall": "Recall, %",
    "f1": "F1, %",
    "mpa": "MPA, %",
    "dice": "Dice, %",
    "iou": "Tongue IoU, %",
    "accuracy": "Pixel accuracy, %",
    "boundary_iou": "Boundary IoU, %",
    "hd95": "HD95, px",
    "top1": "Top-1, %",
    "top5": "Top-5, %",
    "psnr": "PSNR, dB",
    "ssim": "SSIM",
    "class_iou": "IoU by class, %",
    "class_top1": "Top-1 by class, %",
}
_MAX_PRINTED_CLASSES = 30


def evaluate(
    data: Annotated[
        list[Path],
        typer.Argument(metavar="DATA...", help="Data sets: masks, class directories or image pairs."),
    ],
    model: ModelOption = None,
    split: Annotated[
        str, typer.Option(help="all, train, val or test. A set with no split of its own gets train's.")
    ] = "all",
    images: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The directory of photos in DATA, if its name is not recognized."),
    ] = None,
    targets: Annotated[
        Path | None,
        typer.Option("--targets", "--masks", metavar="DIR", help="The same for masks or reference images."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a CSV row for each photo, and a sheet of the worst, here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a model against ground truth, at each photo's own size."""
    from ..runtimes.datasets.tree import Layout
    from ..runtimes.evaluation import evaluate, find_task_samples
    from ..runtimes.evaluation.held_out import select_samples
    from ..runtimes.evaluation.output_files import SHEET_NAME, TABLE_NAME, write_evaluation
    from ..runtimes.tasks.predictor import Predictor
    from ..runtimes.utils.locking import lock_directory
    from ..runtimes.utils.workers import configure_worker_process

    if split not in ("all", "train", "val", "test"):
        raise TumambaError(f"--split cannot be {split!r}. Choose all, train, val or test.")
    configure_worker_process()
    predictor = Predictor(open_model(model, threads=1))
    info = predictor.runner.info
    with lock_directory(out) if out else nullcontext():
        samples = find_task_samples(info, data, Layout(images, targets))
        selection = select_samples(samples, split, info.training_digests)
        count = len(selection.samples)
        result = evaluate(
            predictor, selection.samples, None, lambda items: track_progress(items, count, "Scoring")
        )
        notes = result.summarize_data() + selection.notes
        for note in notes:
            print_line(note, stderr=True)
        if as_json:
            context = {
                "model": info.name,
                "split": split,
                "held_out": selection.is_held_out,
                "training_photos": selection.training_photo_count,
                "notes": [*notes, selection.describe_status()],
            }
            print(json.dumps(result.scores | result.class_scores | result.counts | context))
        else:
            print_line(f"{info.name} on {count} photos")
            _print_scores(result)
            print_line(selection.describe_status())
        if out:
            write_evaluation(out, result, predictor)
            legend = " (truth in green, the model in blue)" if "miou" in result.scores else ""
            print_line(f"Wrote {out / TABLE_NAME} and {out / SHEET_NAME}{legend}", stderr=True)


def _print_scores(result: "Evaluation") -> None:
    for key, score in result.scores.items():
        print_line(f"  {_TITLES[key]:<18}{score:7.{4 if key == 'ssim' else 2}f}")
    for key, by_label in result.class_scores.items():
        shown = list(by_label.items())
        if len(shown) > _MAX_PRINTED_CLASSES:
            shown = sorted(shown, key=lambda item: item[1])[:_MAX_PRINTED_CLASSES]
        print_line(
            f"  {_TITLES[key]}" + f" (the lowest {len(shown)}; --json has all)" * (len(shown) < len(by_label))
        )
        for label, score in shown:
            print_line(f"    {label:<16}{score:7.2f}")
    counts = result.counts
    if "photos_with_tongue" in counts:
        print_line(f"  Tongues missed: {counts['missed_tongues']} of {counts['photos_with_tongue']}")
        if negative_count := counts["photos"] - counts["photos_with_tongue"]:
            print_line(f"  Tongues found where there is none: {counts['false_tongues']} of {negative_count}")
