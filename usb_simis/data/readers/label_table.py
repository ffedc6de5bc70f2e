"""Reads tables of labels or votes.

Votes have one of three layouts: `long` has a row per vote, `wide` a column per annotator, and `counts` a column per
class.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from ...errors import InputError
from ...settings.schema import TableSettings
from ..source import Provenance
from .annotation import AnnotationSet, Votes, build_single_vote, normalize_class_name
from .split_column import find_split_columns
from .table_reader import TableReader, normalize_column_name

_PRIMARY_LABEL_COLUMNS = {"label", "labels", "labelname", "class", "classes", "classname", "classlabel"}
_PRIMARY_LABEL_COLUMNS |= {"category", "vote"}
_SECONDARY_LABEL_COLUMNS = {"species", "taxon", "annotation", "target"}
LABEL_COLUMNS = _PRIMARY_LABEL_COLUMNS | _SECONDARY_LABEL_COLUMNS
# The column that identifies the annotator in the long layout, and a column of one annotator's votes in the wide one.
_ANNOTATOR_ID_COLUMN = re.compile(r"(annotator|rater|voter|labell?er|worker|expert|user|observer|reviewer)(id|name)?")
_ANNOTATOR_VOTE_COLUMN = re.compile(rf"{_ANNOTATOR_ID_COLUMN.pattern}.+|(label|vote|annotation)\d+")
_IGNORED_COLUMN = re.compile(r"unnamed\d+|id|imageid|index|total|sum|notes?|comments?|remarks?|suggestion")
_SAMPLE_ROW_COUNT = 1000

type VoteParser = Callable[[str, list[str]], Votes]  # Takes a row's location and cells.


def read_table(table: TableReader, settings: TableSettings) -> AnnotationSet:
    """Return an annotation for each row of `table`. The columns that `settings` do not name are detected.

    Raises InputError if the columns are ambiguous, or a cell is invalid.
    """
    group_column = table.find_column(settings.group_column) if settings.group_column else None
    columns = [
        index
        for index, name in enumerate(table.column_names)
        if table.header[index]
        and index not in (table.image_column_index, group_column)
        and not _IGNORED_COLUMN.fullmatch(name)
    ]
    label_names = {normalize_column_name(settings.label_column)} if settings.label_column else LABEL_COLUMNS
    split_candidates = [index for index in columns if table.column_names[index] not in label_names]
    split_columns = find_split_columns(table, split_candidates, settings.split_column)
    columns = [index for index in columns if index not in split_columns.indices]
    label_column, has_counts = _find_label_column(table, columns, settings), False
    if label_column is not None:
        is_vote_table, parse_votes = _is_long_layout(table, settings), _build_label_parser([label_column])
        description = f"{'votes' if is_vote_table else 'labels'} from column '{table.header[label_column]}'"
    elif not columns:
        is_vote_table, parse_votes, description = False, _build_label_parser([]), "images with no labels"
    else:
        annotator_columns = [index for index in columns if _ANNOTATOR_VOTE_COLUMN.fullmatch(table.column_names[index])]
        has_annotator_columns = len(annotator_columns) > 1
        has_counts = settings.votes == "counts" or (
            settings.votes is None and not has_annotator_columns and _contains_counts(table, columns)
        )
        if has_annotator_columns and not has_counts:
            columns = annotator_columns
        is_vote_table = True
        parse_votes = _build_count_parser(table, columns) if has_counts else _build_label_parser(columns)
        description = f"votes, with a column for each of {len(columns)} {'classes' if has_counts else 'annotators'}"
        used_columns = {table.image_column_index, group_column, *split_columns.indices, *columns}
        if unused_names := [name for index, name in enumerate(table.header) if name and index not in used_columns]:
            description += f", and no votes in {', '.join(unused_names)}"
    if split_columns.indices:
        description += f", with the split in {', '.join(repr(table.header[index]) for index in split_columns.indices)}"
    is_suggested = is_suggestions_table(table)
    provenance, entries = Provenance.SUGGESTED if is_suggested else Provenance.DATASET, []
    for location, cells in table.iter_rows():
        split_name = split_columns.parse_row(location, cells)
        entries.append(
            table.build_annotation(location, cells)._replace(
                votes=() if split_name == "unlabeled" else parse_votes(location, cells),
                split_name="train" if split_name in (None, "unlabeled") else split_name,
                has_explicit_split=split_name is not None,
                group="" if group_column is None else cells[group_column],
                provenance=provenance,
            )
        )
    notes = [*table.notes, f"Read {table.path} as {description}"]
    annotations = AnnotationSet(entries, notes=notes, is_vote_table=is_vote_table, is_model_output=is_suggested)
    return annotations if has_counts else replace(annotations, user_entered_names=annotations.collect_class_names())


def is_suggestions_table(table: TableReader) -> bool:
    """Return whether `table` is a run's label_next.csv, whose images a model selected."""
    return "suggestion" in table.column_names


def _find_label_column(table: TableReader, candidates: list[int], settings: TableSettings) -> int | None:
    """Return the index of the only column of labels, or None if there is none or the votes span several columns."""
    if settings.label_column:
        column = table.find_column(settings.label_column)
        if column is None:
            raise InputError(f"{table.path} has no column '{settings.label_column}', only {', '.join(table.header)}")
        return column
    if settings.votes in ("wide", "counts"):
        return None
    for names in (_PRIMARY_LABEL_COLUMNS, _SECONDARY_LABEL_COLUMNS):
        if (column := table.find_any_column(names, "label_column")) is not None:
            return column
    if _is_long_layout(table, settings):
        candidates = [index for index in candidates if not _ANNOTATOR_ID_COLUMN.fullmatch(table.column_names[index])]
        if len(candidates) != 1:
            raise _build_label_column_error(table)
    return candidates[0] if len(candidates) == 1 else None


def _is_long_layout(table: TableReader, settings: TableSettings) -> bool:
    return settings.votes == "long" or any(map(_ANNOTATOR_ID_COLUMN.fullmatch, table.column_names))


def _build_label_column_error(table: TableReader) -> InputError:
    return InputError(
        f"{table.path}: cannot determine which of its columns ({', '.join(table.header)}) contains the labels. "
        "Set label_column, or votes=wide if each column is an annotator, or votes=counts if each is a class"
    )


def _contains_counts(table: TableReader, columns: list[int]) -> bool:
    """Return whether `columns` have the counts layout and not the wide one, or raise InputError if it is ambiguous.

    Annotators mostly agree, so one value fills most of a row in the wide layout. In the counts layout, only 0 does.
    """
    rows = [[cells[index] for index in columns] for _, cells in islice(table.iter_rows(), _SAMPLE_ROW_COUNT)]
    nonempty_rows = [[cell for cell in row if cell] for row in rows]
    is_numeric = [_parse_count(cell) is not None for row in nonempty_rows for cell in row]
    if sum(is_numeric) <= len(is_numeric) / 2:
        # Annotators use the same class names, so a column that has no value in common with another is not one.
        values_by_column = [set(cells) - {""} for cells in zip(*rows, strict=True)]
        column_counts = Counter(value for values in values_by_column for value in values)
        if any(values and all(column_counts[value] == 1 for value in values) for values in values_by_column):
            raise _build_label_column_error(table)
        return False
    modes = [(*Counter(row).most_common(1)[0], len(row)) for row in nonempty_rows if any(map(_parse_count, row))]
    agreeing_row_count = sum(bool(_parse_count(value)) and count > max(1, size / 2) for value, count, size in modes)
    if agreeing_row_count > len(modes) / 3:
        raise InputError(
            f"{table.path}: its numbers could be counts of votes, or the names of classes. "
            "Set votes=counts if each column is a class, or votes=wide if each is an annotator"
        )
    return True


def _parse_count(cell: str) -> float | None:
    """Return the non-negative number in `cell`, or None if it is invalid or ambiguous, as 1,200 and 1.200 are.

    An empty cell and R's NA are 0.
    """
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        return None
    try:
        count = float(cell.replace(",", ".").removeprefix("NA") or 0)
    except ValueError:
        return None
    return count if math.isfinite(count) and count >= 0 else None


def _build_label_parser(columns: list[int]) -> VoteParser:
    return lambda _, cells: tuple(vote for index in columns for vote in build_single_vote(cells[index]))


def _build_count_parser(table: TableReader, columns: list[int]) -> VoteParser:
    class_names = {index: normalize_class_name(table.header[index]) for index in columns}

    def parse_votes(location: str, cells: list[str]) -> Votes:
        votes = []
        for index, name in class_names.items():
            if (count := _parse_count(cells[index])) is None:
                raise InputError(f"{location}, column '{name}': '{cells[index]}' is not an unambiguous vote count")
            votes.append((name, count))
        return tuple(votes)

    return parse_votes
