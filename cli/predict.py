"""`tumamba predict`."""

import gc
import sys
import warnings
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..runtimes.errors import TumambaError
from .options import ModelOption, open_model
from .terminal import print_line, track_progress

if TYPE_CHECKING:
    from ..runtimes.tasks.prediction import Outcome

_SAVE_HELP = (
    "A segmenter's outputs, comma-separated: masks, overlays and, for tongues, cutouts. Default: all."
)


def predict(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PHOTO_OR_DIR", help="Photos, or directories to search for them.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    model: ModelOption = None,
    save: Annotated[str | None, typer.Option(help=_SAVE_HELP)] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Photos to process at once. Default: one per core, up to 8.")
    ] = None,
) -> None:
    """Run a model on photos, and write masks, classes or restored images."""
    from ..runtimes.images.decoding import find_photos
    from ..runtimes.tasks.output_directory import is_output_subdirectory
    from ..runtimes.tasks.prediction import TABLE_NAME, predict_photos
    from ..runtimes.tasks.predictor import Predictor
    from ..runtimes.utils.workers import configure_worker_process

    photos = find_photos(paths, skip=is_output_subdirectory)
    if not photos:
        raise TumambaError(
            f"There are no photos in {paths[0]}. Pass JPEG, HEIC, PNG, WebP, BMP or TIFF files."
        )
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Its warnings about metadata name no file.
    is_batch = len(photos) > 1
    if is_batch:
        configure_worker_process()
    predictor = Predictor(open_model(model, threads=1 if is_batch else None))
    available = predictor.task.output_kinds
    kinds = available if save is None else list(dict.fromkeys(kind.strip() for kind in save.split(",")))
    if not set(kinds) <= set(available):
        raise TumambaError(f"--save cannot be {save!r}. Choose from {', '.join(available)}, comma-separated.")

    gc.freeze()  # Otherwise a tenth of a short run goes to collecting the imported modules.
    is_tongue = predictor.runner.info.task == "tongue"
    foreground_count = failure_count = 0
    with closing(predict_photos(predictor, photos, out, kinds, workers)) as outcomes:
        for outcome in track_progress(outcomes, len(photos), "Predicting") if is_batch else outcomes:
            foreground_count += outcome.has_foreground
            failure_count += outcome.error is not None
            _print_outcome(outcome, is_tongue, is_batch)
    if success_count := len(photos) - failure_count:
        names = [TABLE_NAME if kind == "predictions" else kind for kind in kinds]
        written = ", ".join(str(out / name) for name in names if foreground_count or name != "cutouts")
        action = f"Found a tongue in {foreground_count} of" if is_tongue else "Processed"
        print_line(f"{action} {success_count} photo{'s' * (success_count > 1)}. Wrote {written or 'nothing'}")
    if failure_count:
        sys.exit(f"{failure_count} of {len(photos)} photos failed; each is named above." if is_batch else 1)


def _print_outcome(outcome: "Outcome", is_tongue: bool, is_batch: bool) -> None:
    if outcome.error:
        print_line(f"error: {outcome.error}", stderr=True)
        return
    if outcome.stem not in (None, outcome.photo.stem):
        print_line(f"{outcome.photo}: saved as {outcome.stem}, since its name is taken")
    for path in outcome.kept:
        print_line(f"{outcome.photo}: kept {path}, which was modified. Delete it to predict it again")
    if is_tongue and not outcome.has_foreground:
        print_line(f"{outcome.photo}: no tongue")
    if outcome.classification and not is_batch:
        print_line(f"{outcome.photo}: {outcome.classification.label} ({outcome.classification.score:.3f})")
