"""The output of `usb-simis check`: the split that training would use, and all issues with the data."""

from pathlib import Path
from typing import TypedDict

from ..functional.class_counts import compute_imbalance_ratio
from ..settings.schema import Settings
from .annotations import read_folder_source
from .decoding import ResizeSpec
from .splitting import CHECK_SIZE, decode_source, split_dataset


class DataSummary(TypedDict):
    """The JSON object that `check --json` prints.

    `classes` has the labeled count of each class, and `imbalance_ratio` their ratio. `labeled`, `unlabeled`, `val` and
    `test` are image counts. `problems` has the fields of each `DataIssue`, and `notes` the messages for the user.
    """

    classes: dict[str, int]
    imbalance_ratio: float
    labeled: int
    unlabeled: int
    val: int
    test: int
    problems: list[dict[str, str | bool]]
    notes: list[str]


def summarize_data(data: Path, settings: Settings) -> DataSummary:
    """Read and split the directory or table `data` with `settings`. Raises InputError where training would."""
    source = read_folder_source(settings.model_copy(update={"data_dir": str(data)}))
    split = split_dataset(decode_source(source, ResizeSpec.from_settings(CHECK_SIZE, settings)), settings)
    return DataSummary(
        classes=dict(zip(split.classes, split.labeled_counts, strict=True)),
        imbalance_ratio=compute_imbalance_ratio(split.labeled_counts),
        labeled=len(split.labeled),
        unlabeled=len(split.unlabeled_only),
        val=len(split.val),
        test=len(split.test),
        problems=[issue._asdict() for issue in split.problems],
        notes=list(split.notes),
    )
