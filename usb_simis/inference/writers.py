"""Streams predictions to a CSV file."""

import logging
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..atomic import check_writable
from ..data.readers.file_listing import is_image
from ..errors import InputError
from ..runs.csv_io import PREDICTED_LABEL_COLUMN, PREDICTION_COLUMNS, Prediction, open_csv_output, write_rows
from ..runs.ownership import reject_irreplaceable_output
from ..settings.schema import TableSettings
from .inputs import list_images
from .model import Model
from .prediction import track_progress

logger = logging.getLogger(__name__)

_MAX_LOGGED_ERRORS = 20


@dataclass
class PredictionCounter:
    """The outcomes of a prediction command. Its string is the command's summary.

    Attributes:
        labeled_count: The number of images that were predicted.
        failed_count: The number of images with an error.
        skipped_count: The number of EcoTaxa objects that were not predicted, because they are validated or discarded.
    """

    labeled_count: int = 0
    failed_count: int = 0
    skipped_count: int = 0

    def add(self, prediction: Prediction) -> Prediction:
        """Count `prediction`, log its error if it is one of the first, and return it."""
        self.labeled_count += not prediction.error
        self.failed_count += bool(prediction.error)
        if prediction.error and self.failed_count <= _MAX_LOGGED_ERRORS:
            logger.warning("%s: %s", prediction.image, prediction.error)
        return prediction

    def __str__(self) -> str:
        counts = {
            "labeled": self.labeled_count,
            "failed": self.failed_count,
            "skipped as validated or discarded": self.skipped_count,
        }
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)


def write_csv(
    model: Model, source: Path, output_path: Path | None, with_probabilities: bool, settings: TableSettings
) -> PredictionCounter:
    """Write the predictions of `model` for the images of `source` to `output_path`, or to standard output if None.

    If `with_probabilities`, each class gets a column. Tables are read with `settings`.
    """
    counter = PredictionCounter()
    with open_output(output_path, [source]) as file:
        classes = model.classes if with_probabilities else []
        predictions = model.stream(list_images(source, settings), with_probabilities)
        if not file.isatty():  # In a terminal, a progress bar would be interleaved with the rows.
            predictions = track_progress(predictions)
        rows = (
            (image, label, confidence, error, *((probabilities or {}).get(name) for name in classes), label)
            for image, label, confidence, error, probabilities in map(counter.add, predictions)
        )
        header = (*PREDICTION_COLUMNS, *(f"p_{name}" for name in classes), PREDICTED_LABEL_COLUMN)
        write_rows(file, [header, next(rows)])  # An invalid input raises before the header is written.
        file.flush()
        write_rows(file, rows)
    return counter


def open_output(output_path: Path | None, input_paths: Sequence[Path]) -> AbstractContextManager[TextIO]:
    """Open `output_path` for writing, or standard output if it is None.

    Raises `InputError` if it is one of `input_paths`, is named like an image, or was created or edited by a user.
    """
    if output_path is None:
        return nullcontext(sys.stdout)
    check_writable(output_path)
    if output_path.exists() and not output_path.is_file():  # A pipe or a device cannot be replaced atomically.
        return output_path.open("w", newline="", encoding="utf-8")
    is_input = output_path.exists() and any(path.exists() and output_path.samefile(path) for path in input_paths)
    if is_input or is_image(output_path.name):
        raise InputError(f"--out {output_path} is an input, or is named like an image. Choose another name")
    reject_irreplaceable_output(output_path)
    return open_csv_output(output_path)
