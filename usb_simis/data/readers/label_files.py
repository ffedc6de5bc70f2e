"""Detects a label file that no reader uses, so that the directories next to it are not mistaken for the classes."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ...settings.schema import TableSettings
from .file_listing import PathParts
from .label_table import LABEL_COLUMNS
from .predictions import is_predictions_table
from .table_reader import TABLE_SUFFIXES, TableReader

_MAX_DEPTH = 2
_MAX_FILE_COUNT = 50
_SAMPLE_BYTES = 2**20
_RUN_OUTPUT_JSON = re.compile(r'\{\s*"format": \d')  # The start of a JSON file that this package wrote.
_LABEL_FIELD = re.compile(r"""["<](annotations?|categor\w+|labels?|class(es|_name)?|choices?|file_name)[">\s]""")
_FILE_NAME = re.compile(r"""[^\s"'/\\<>,;]+\.\w{3,4}\b""")
_PATH_AND_LABEL = re.compile(r"^(\S+\.\w{3,4})[ \t,;]+(\S+)\s*$", re.MULTILINE)


def reject_unread_label_files(
    root: Path, files: list[PathParts], classes_by_file_name: dict[str, str], settings: TableSettings
) -> None:
    """Raise InputError if one of `files` below `root` labels the images, and its labels are not the directory names.

    `classes_by_file_name` has the class that each image's directory would give it. Tables are read with `settings`.
    """
    suffixes = (*TABLE_SUFFIXES, ".json", ".jsonl", ".xml")
    candidates = [file for file in files if len(file) <= _MAX_DEPTH and file[-1].lower().endswith(suffixes)]
    for file in sorted(candidates, key=len)[:_MAX_FILE_COUNT]:
        with suppress(OSError):
            if _contradicts_directories(path := root.joinpath(*file), classes_by_file_name, settings):
                raise InputError(
                    f"{path} appears to label the images, so the directories in {root} may not be classes. "
                    "Pass it with --labels if it is a table, or convert it to one. "
                    "If the directories are the classes, set class_depth=1"
                )


def _contradicts_directories(path: Path, classes_by_file_name: dict[str, str], settings: TableSettings) -> bool:
    with path.open("rb") as file:
        text = file.read(_SAMPLE_BYTES).decode(errors="replace")
    class_names = set(classes_by_file_name.values())
    if path.suffix.lower() not in TABLE_SUFFIXES:
        stated_labels = re.findall(r'"(?:name|label|class|category)":\s*"([^"]+)"', text)
        image_count = len(classes_by_file_name.keys() & _FILE_NAME.findall(text))
        is_label_file = image_count > 1 and _LABEL_FIELD.search(text) and not _RUN_OUTPUT_JSON.match(text)
        return bool(is_label_file) and class_names.isdisjoint(stated_labels)
    labels_by_class = defaultdict(set)
    for raw_path, label in _read_label_pairs(path, text, settings):
        if label and (class_name := classes_by_file_name.get(re.split(r"[/\\]", raw_path)[-1])):
            labels_by_class[class_name].add(label)
    labels = set().union(*labels_by_class.values())
    return class_names.isdisjoint(labels) and any(len(names) > 1 for names in labels_by_class.values())


def _read_label_pairs(path: Path, text: str, settings: TableSettings) -> list[tuple[str, str]]:
    """Return the (image path, label) pairs of the table at `path` or, if it is not a table, of the lines of `text`."""
    try:
        table = TableReader(path, None, settings)
        column = None if is_predictions_table(table) else table.find_any_column(LABEL_COLUMNS)
        return (
            []
            if column is None
            else [(cells[table.image_column_index], cells[column]) for _, cells in table.iter_rows()]
        )
    except InputError:
        return _PATH_AND_LABEL.findall(text)
