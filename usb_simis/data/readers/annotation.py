"""The types that every reader returns, and the normalization of class names and image paths."""

import os
import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

from ..source import DataIssue, Provenance

type Votes = tuple[tuple[str, float], ...]  # Pairs of a class name and a count.


class Annotation(NamedTuple):
    """One record about an image. Several annotations may refer to the same file.

    Attributes:
        path: The resolved path of the image.
        votes: The votes for its class. A label is one vote.
        split_name: train, val or test. An unlabeled image is in train, with no votes.
        source_location: The table and row, for messages. It is empty for an image that was found in a directory.
        raw_path: The path as the table has it.
        has_explicit_split: Whether `split_name` is from a column of the table.
        group: The cross-validation group, or an empty string.
        provenance: The `Provenance` of the label.
        overrides_label: Whether the label replaces one that the image already has.
    """

    path: str
    votes: Votes = ()
    split_name: str = "train"
    source_location: str = ""
    raw_path: str = ""
    has_explicit_split: bool = False
    group: str = ""
    provenance: str = Provenance.DATASET
    overrides_label: bool = True


@dataclass
class AnnotationSet:
    """The annotations that were read from one or more inputs.

    Attributes:
        entries: The annotations.
        issues: The files that are not used as provided.
        notes: Messages for the user about how the input was read.
        is_vote_table: True if the annotations of an image may disagree. Otherwise disagreement is an issue.
        cluster_labels: Cluster names by path, for the training images that get no other label.
        user_entered_names: The class names that a person entered, and may therefore have misspelled.
        added_class_names: The class names that only the tables of `extra_labels` use.
        is_model_output: True for a table that this package wrote, and a person then edited.
    """

    entries: list[Annotation]
    issues: list[DataIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_vote_table: bool = False
    cluster_labels: dict[str, str] = field(default_factory=dict)
    user_entered_names: set[str] = field(default_factory=set)
    added_class_names: set[str] = field(default_factory=set)
    is_model_output: bool = False

    def collect_class_names(self) -> set[str]:
        """Return every class name that occurs in the votes of `entries`."""
        return {name for entry in self.entries for name, _ in entry.votes}


def build_single_vote(class_name: str) -> Votes:
    """Return one vote for `class_name`, or no votes if it is empty."""
    return ((normalize_class_name(class_name), 1),) if class_name else ()


def normalize_class_name(name: str) -> str:
    """Return `name` in NFC and with ordinary spaces.

    macOS encodes accents with other code points than Linux and Windows do, and pasted text has no-break spaces.
    """
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def resolve_image_path(directory: str, raw_path: str) -> str:
    """Resolve `raw_path` against `directory`. It may have another system's separators and Unicode normalization."""
    path = os.path.normpath(os.path.join(directory, raw_path.replace("\\", "/")))
    variants = () if path.isascii() else (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, variants), path)
