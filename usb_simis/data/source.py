"""The description of a dataset before it is decoded and split."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from .. import limits
from ..errors import InputError

type ImageLike = str | os.PathLike[str] | Image.Image | NDArray[np.generic]


class Provenance(StrEnum):
    """The origin of an image's label. Only `DATASET` labels are an unbiased sample, on which metrics are valid.

    The values are stored in the `provenance` column of CSV files.
    """

    DATASET = "dataset"
    SUGGESTED = "suggested"  # A person labeled an image that a model selected.
    PREDICTION = "prediction"  # A person changed or confirmed a prediction.
    CLUSTER = "cluster"  # The label is the name of the image's cluster.


class DataIssue(NamedTuple):
    """A file that is not used as provided. The field names are stored as JSON keys.

    `problem` is the reason for the file at `path`. `skipped` is False if it is still used, such as with no label.
    """

    path: str
    problem: str
    skipped: bool = True


@dataclass(frozen=True)
class Part:
    """The images of one split of a `Source`. Each other field is None or has one entry per image.

    Attributes:
        images: Paths, PIL images or uint8 arrays.
        labels: Indices into `Source.classes`.
        votes: (N, K) vote counts or fractions, used only for evaluation.
        kinds: The names of finer classes, used only for evaluation.
        groups: Group names. Images of one group are in the same cross-validation fold.
        provenance: The `Provenance` of each label.
    """

    images: Sequence[ImageLike] | NDArray[np.generic] = ()
    labels: Sequence[int] | NDArray[np.integer] | None = None
    votes: ArrayLike | None = None
    kinds: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    provenance: Sequence[str] | None = None


@dataclass(frozen=True)
class Source:
    """A dataset, as a function decorated with `@register_dataset` returns it.

    Attributes:
        classes: The class names.
        train: The labeled training images.
        unlabeled: The unlabeled images. Any labels are hidden from training, and only measure pseudo-label precision.
        val: The validation images.
        test: The test images.
        problems: The files that are not used as provided.
        notes: Messages for the user about how the data was read.
        root: The directory to which image names in output files are relative.
        renamed: Maps the name of each merged class to the class that contains it.
    """

    classes: Sequence[str]
    train: Part
    unlabeled: Part = Part()
    val: Part = Part()
    test: Part = Part()
    problems: Sequence[DataIssue] = field(default_factory=list)
    notes: Sequence[str] = field(default_factory=list)
    root: str = ""
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, Part]:
        """The four parts by split name, in the order in which their images are stored."""
        return {"train": self.train, "unlabeled": self.unlabeled, "val": self.val, "test": self.test}


def check_class_count(classes: Collection[str], data_name: str) -> None:
    """Raise InputError, with `data_name` in its message, if there are more than `MAX_CLASSES` `classes`."""
    if len(classes) > limits.MAX_CLASSES:
        raise InputError(
            f"{data_name} has {len(classes):,} classes, such as '{min(classes)}', and the limit is "
            f"{limits.MAX_CLASSES:,}. If those are not its labels, set label_column. If they are, set keep_classes"
        )


def describe_issues(issues: Sequence[DataIssue], max_count: int = 20) -> list[str]:
    """Return a line for each of the first `max_count` `issues`, and one line that counts the rest."""
    lines = [f"{'Skipped ' if skipped else ''}{path}: {reason}" for path, reason, skipped in issues[:max_count]]
    if len(issues) > max_count:
        lines.append(f"{len(issues) - max_count} more files have problems, which usb-simis check lists")
    return lines
