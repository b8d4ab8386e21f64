"""The geometry of the report's charts. Positions are percentages, so that text keeps its size on a phone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...bundle.manifest import Artifact, Manifest
from ..results import Row

TICK_COUNT = 4
MIN_PLOTTED_ERROR = 1e-8
NO_SCORE = (None, 0.0)


@dataclass(frozen=True)
class Point:
    number: int
    row: Row
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    """Ticks are (position, label). Up is better, and y counts from the bottom."""

    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[Point]


def compute_axis_limit(largest: float) -> float:
    """Return the smallest round number of at least `largest` that divides into round ticks."""
    step = max(largest, 1e-3) / TICK_COUNT
    unit = 10 ** math.floor(math.log10(step))
    return TICK_COUNT * next(
        unit * factor for factor in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10) if unit * factor >= step
    )


def _get_score(artifact: Artifact) -> tuple[str | None, float]:
    if artifact.miou is not None:
        return "mIoU", artifact.miou
    return (artifact.score.metric, artifact.score.value) if artifact.score else NO_SCORE


def create_accuracy_chart(rows: Sequence[Row], manifest: Manifest) -> Chart | None:
    """Plot the task's metric if every file has the same one, and otherwise the error on the check input."""
    timed = {number: row for number, row in enumerate(rows, 1) if row.typical_ms is not None}
    scores = {artifact.file: _get_score(artifact) for artifact in manifest.artifacts}
    # A file's score does not apply to a backend that gives a wrong output.
    correct = {number: row for number, row in timed.items() if row.status != "wrong" and row.is_artifact}
    metrics = {scores.get(row.file, NO_SCORE)[0] for row in correct.values()}
    metric = metrics.pop() if len(metrics) == 1 else None
    if metric:
        y_values = {number: scores[row.file][1] for number, row in correct.items()}
    else:
        y_values = {
            number: -math.log10(max(row.error, MIN_PLOTTED_ERROR))
            for number, row in timed.items()
            if row.error is not None
        }
    if not y_values:
        return None

    low = math.floor(min(y_values.values()) - 0.1)
    step = math.ceil((max(y_values.values()) + 0.1 - low) / TICK_COUNT)
    levels = range(low, math.ceil(max(y_values.values()) + 0.1) + step, step)
    limit_ms = compute_axis_limit(1.05 * max(timed[number].typical_ms or 0 for number in y_values))

    def compute_y(value: float) -> float:
        return round(100 * (value - low) / (levels[-1] - low), 2)

    return Chart(
        metric or "Relative error against PyTorch",
        [(100 * tick / TICK_COUNT, f"{limit_ms * tick / TICK_COUNT:g}") for tick in range(TICK_COUNT + 1)],
        [(compute_y(level), str(level) if metric else f"1e{-level}") for level in levels],
        [
            Point(
                number,
                timed[number],
                round(100 * (timed[number].typical_ms or 0) / limit_ms, 2),
                compute_y(y),
            )
            for number, y in y_values.items()
        ],
    )
