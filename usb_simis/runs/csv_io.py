"""The prediction record, and the writing of CSV files."""

import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from ..text import escape_cell
from .ownership import write_output

PREDICTION_COLUMNS = ("image", "label", "confidence", "error")
PREDICTED_LABEL_COLUMN = "predicted_label"  # A copy of `label`, from which a reader detects the labels a user changed.


class Prediction(NamedTuple):
    """A model's prediction for one image. An image that could not be read has only `image` and `error`.

    Attributes:
        image: The image's name.
        label: The name of the most probable class.
        confidence: The calibrated probability of that class.
        error: Why the image could not be read.
        probabilities: The probability of each class by name, if they were requested.
    """

    image: str
    label: str | None = None
    confidence: float | None = None
    error: str | None = None
    probabilities: dict[str, float] | None = None


@contextmanager
def open_csv_output(path: Path) -> Iterator[TextIO]:
    """Yield a UTF-8 file that atomically replaces `path` on success. An edited version of `path` is kept."""
    # Rows contain file names, which need not be valid Unicode.
    with (
        write_output(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        yield file


def write_rows(file: TextIO, rows: Iterable[Sequence[str | float | None]]) -> None:
    """Write `rows` to `file`. Floats get six significant digits, and text is escaped for spreadsheets.

    None and the integer 0 give an empty cell, so pass an integer that can be 0 as a string.
    """
    formatted_rows = (
        [f"{cell:.6g}" if isinstance(cell, float) else escape_cell(str(cell or "")) for cell in row] for row in rows
    )
    csv.writer(file, lineterminator="\n").writerows(formatted_rows)


def format_relative_path(path: str, root: str) -> str:
    """Return `path` relative to the directory `root` and with forward slashes, or unchanged if it is outside `root`."""
    is_inside = root and path.startswith(root.rstrip(os.sep) + os.sep)
    return path[len(root) :].lstrip(os.sep).replace(os.sep, "/") if is_inside else path
