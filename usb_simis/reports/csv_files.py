"""Writes a run's predictions.csv and label_next.csv."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from ..runs.csv_io import PREDICTED_LABEL_COLUMN, PREDICTION_COLUMNS, format_relative_path, open_csv_output, write_rows
from ..runs.directory import LABEL_NEXT, PREDICTIONS, RunDirectory
from ..runs.ownership import is_replaceable
from .run_outputs import RunOutputs


def write_predictions(directory: RunDirectory, outputs: RunOutputs) -> None:
    """Write predictions.csv into `directory`, with a row for each image of `outputs` and for each skipped file."""
    with open_csv_output(directory / PREDICTIONS) as file:
        write_rows(file, [(*PREDICTION_COLUMNS, "role", "given_label", PREDICTED_LABEL_COLUMN, "provenance")])
        write_rows(file, _generate_prediction_rows(outputs))


def _generate_prediction_rows(outputs: RunOutputs) -> Iterator[Sequence[str | float | None]]:
    split, (confidences, class_names) = outputs.split, outputs.predictions
    for split_name, indices in split.indices_by_split.items():
        is_labeled = split_name != "unlabeled"  # The hidden labels of unlabeled images are never written.
        for index in indices:
            name, prediction = format_relative_path(split.names[index], split.root), class_names[index]
            label = split.classes[split.labels[index]] if is_labeled else None
            provenance = split.provenance[index] if is_labeled else None
            yield name, prediction, confidences[index], None, split_name, label, prediction, provenance
    for issue in split.problems:
        if issue.skipped:
            yield format_relative_path(issue.path, split.root), None, None, issue.problem, None, None, None, None


def write_label_next(directory: RunDirectory, outputs: RunOutputs, input_paths: Sequence[str]) -> str | None:
    """Write the images of `outputs` to label next into `directory`. Return the file's name, or None if there are none.

    The name gets a numeric suffix if label_next.csv has been edited or is one of `input_paths`.
    """
    if not len(indices := outputs.label_next_indices):
        return None
    default_path, resolved_inputs = directory / LABEL_NEXT, [Path(path).resolve() for path in input_paths]
    paths = chain([default_path], (default_path.with_stem(f"{default_path.stem}_{suffix}") for suffix in count(2)))
    path = next(path for path in paths if is_replaceable(path) and path.resolve() not in resolved_inputs)
    # Paths are relative to the table's directory, so a copy of the project refers to its own images.
    root, names, class_names = directory.path.resolve(), outputs.split.names, outputs.predictions.class_names
    rows = ((_get_relative_path(names[index], root), None, class_names[index]) for index in indices)
    with open_csv_output(path) as file:
        write_rows(file, [("image", "label", "suggestion"), *rows])
    return path.name


def _get_relative_path(path: str, directory: Path) -> str:
    is_same_drive = Path(path).drive == directory.drive
    return (os.path.relpath(path, directory) if is_same_drive else path).replace(os.sep, "/")
