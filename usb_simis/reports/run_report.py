"""Writes report.html from the files of a run directory alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader

from ..errors import InputError
from ..runs.directory import REPORT, RESULTS, RunDirectory
from ..runs.schemas import SplitRecord
from . import charts
from .charts import Chart, Point, build_chart

_MAX_LISTED_ERRORS = 15
_MAX_CURVE_POINTS = 400


@dataclass(frozen=True)
class ClassRow:
    """A row of the report's class table, for the class `name` with index `label`.

    `labeled_count` and `scored_count` are its numbers of training labels and of held-out images. `recall` is None if it
    has no held-out image, and `precision` if it was never predicted.
    """

    label: int
    name: str
    labeled_count: int
    scored_count: int
    recall: float | None
    precision: float | None


@cache
def get_template_environment() -> Environment:
    """Return the Jinja environment of all pages, which escapes every value."""
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["percent"] = lambda fraction, digits=1: "" if fraction is None else f"{fraction:.{digits}%}"
    environment.filters["format_count"] = lambda count: f"{count:,}"
    environment.globals["chart_geometry"] = charts
    return environment


def write_report(directory: RunDirectory) -> Path:
    """Write the report of the run in `directory` and return its path. Raises `InputError` if it has not finished."""
    if not (directory / RESULTS).is_file():
        raise InputError(f"{directory.path} contains no finished run: it has no {RESULTS}")
    results, split, review = directory.read_results(), directory.read_split(), directory.read_review()
    history, scored = directory.read_metrics(), review.get("scored")
    metrics, confusion = (results[scored["role"]], scored["confusion"]) if scored else (None, [])
    class_rows = _build_class_rows(split, confusion, metrics["recall"] if metrics else {})
    errors = sorted((cell for cell in confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    labeled_items = set(split.get("labeled", ()))
    template = get_template_environment().get_template("report.html")
    page = template.render(
        name=directory.path.resolve().name,
        results=results,
        split=split,
        review=review,
        scored=scored,
        metrics=metrics,
        class_rows=class_rows,
        unlabeled_count=sum(item not in labeled_items for item in split.get("unlabeled", ())),
        frequent_errors=errors[:_MAX_LISTED_ERRORS],
        recall_chart=_build_recall_chart(class_rows),
        loss_chart=_build_curve(history, "train/sup_loss", "loss on the labeled set"),
        accuracy_chart=_build_curve(history, "eval/balanced_acc", "balanced accuracy", is_fraction=True),
        usage_chart=_build_curve(history, "clusters/in_use", "clusters in use"),
        added_chart=_build_curve(history, "simis/added", "number of pseudo-labels"),
        ratio_chart=_build_curve(history, "simis/imbalance_ratio", "imbalance ratio"),
        precision_chart=_build_curve(history, "simis/precision", "correct pseudo-labels", is_fraction=True),
    )
    directory.write_text(REPORT, page)
    return directory / REPORT


def _build_class_rows(
    split: SplitRecord, confusion: list[list[int]], recalls: Mapping[str, float | None]
) -> list[ClassRow]:
    scored_counts, predicted_counts = Counter[int](), Counter[int]()
    for true_label, predicted_label, count in confusion:
        scored_counts[true_label] += count
        predicted_counts[predicted_label] += count
    true_positives = {label: count for label, predicted_label, count in confusion if label == predicted_label}
    precisions = {label: true_positives.get(label, 0) / count for label, count in predicted_counts.items()}
    return [
        ClassRow(label, name, labeled_count, scored_counts[label], recalls.get(name), precisions.get(label))
        for label, (name, labeled_count) in enumerate(zip(split["classes"], split["labeled_counts"], strict=True))
    ]


def _build_recall_chart(class_rows: list[ClassRow]) -> Chart | None:
    points = [
        Point(max(1, row.labeled_count), row.recall, f"{row.name}: {row.labeled_count} labels, recall {row.recall:.0%}")
        for row in class_rows
        if row.recall is not None
    ]
    return build_chart(points, "labels in the class", "recall", is_fraction=True, has_log_x=True) if points else None


def _build_curve(
    history: Sequence[Mapping[str, float]], key: str, y_label: str, is_fraction: bool = False
) -> Chart | None:
    """Return a chart of the metric `key` against the step, or None if `history` has no finite value of it."""
    rows = [row for row in history if math.isfinite(row.get(key, math.nan))]
    stride = 1 + len(rows) // _MAX_CURVE_POINTS
    rows = rows[::-stride][::-1]  # Subsample from the end, so that the last step is shown.
    points = [Point(row["step"], row[key], f"step {row['step']}: {row[key]:.4g}") for row in rows]
    return build_chart(points, "step", y_label, is_fraction) if points else None
