"""The files that `eval --out` writes: a CSV row for each photo, and a contact sheet of the worst."""

import csv
import io
from pathlib import Path

from ..images.contact_sheet import draw_outlines
from ..tasks.csv_cells import escape_path, escape_text
from ..tasks.predictor import Predictor
from ..utils.files import open_atomic
from .scorers import PhotoScore
from .scoring import Evaluation

TABLE_NAME, SHEET_NAME = "eval-photos.csv", "eval-worst.png"
SHEET_PHOTO_COUNT = 12


def write_evaluation(out: Path, evaluation: Evaluation, predictor: Predictor) -> None:
    """Write the table and the contact sheet.

    Args:
        out: The output directory.
        evaluation: The results.
        predictor: The model, which is run again on the worst photos.
    """
    ranked = evaluation.worst_first()
    rows = [
        {"rank": rank, "photo": escape_path(photo.sample.photo)}
        | {name: escape_text(str(value)) for name, value in photo.details.items()}
        | {name: f"{score:.3f}" for name, score in photo.scores.items()}
        for rank, photo in enumerate(ranked, 1)
    ]
    table = csv.DictWriter(text := io.StringIO(), list(max(rows, key=len)))
    table.writeheader()
    table.writerows(rows)
    with open_atomic(out / TABLE_NAME) as stream:
        # Excel needs the byte-order mark to read Chinese names.
        stream.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))

    worst, key = ranked[:SHEET_PHOTO_COUNT], evaluation.scorer.ranking_keys[0]
    draw_outlines(
        out / SHEET_NAME,
        (evaluation.scorer.load_tile(predictor, photo.sample) for photo in worst),
        [_format_caption(rank, photo, key) for rank, photo in enumerate(worst, 1)],
    )


def _format_caption(rank: int, photo: PhotoScore, key: str) -> str:
    caption = f"#{rank}  {key} {photo.scores[key]:.1f}  {photo.sample.photo.name}"
    if "true_label" in photo.details:
        caption += f"\n{photo.details['true_label']} -> {photo.details['label']}"
    # The built-in font has no Chinese glyphs. The rank identifies the table's row.
    return caption.encode("ascii", "replace").decode()
