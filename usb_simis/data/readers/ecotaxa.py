"""Reads EcoTaxa exports. Only a validated row is a label, although predicted and dubious rows have a category too."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...settings.schema import TableSettings
from ..source import DataIssue
from .annotation import Annotation, AnnotationSet, build_single_vote
from .table_reader import MissingColumnError, TableReader, normalize_column_name

# EcoTaxa's import matches objects by these columns, so an upload of predictions repeats them.
IDENTIFIER_COLUMNS = ("object_id", "sample_id", "acq_id", "process_id")
_STATUS_COLUMN, _CATEGORY_COLUMN = "object_annotation_status", "object_annotation_category"
_IMAGE_COLUMN, _DEFAULT_GROUP_COLUMN = "img_file_name", "sample_id"
_VALIDATED_STATUSES = ("validated", "v")
_DISCARDED_STATUSES = ("discarded", "x")
_STATUSES = (*_VALIDATED_STATUSES, *_DISCARDED_STATUSES, "predicted", "p", "dubious", "d", "unclassified", "noid", "")


class Row(NamedTuple):
    """One image of an export.

    Attributes:
        path: The resolved path of the image.
        source_location: The file and row number, for messages.
        identifiers: The values of the `IDENTIFIER_COLUMNS` columns.
        rank: The image's `img_rank` among the images of its object.
        is_validated: Whether the status is validated.
        category: The category name.
        raw_path: The path as the export has it.
        category_id: EcoTaxa's ID of the category, or an empty string.
        group: The value of `group_column`, which defaults to `sample_id`.
        is_discarded: Whether the status is discarded.
        has_status: Whether the export has a status column.
    """

    path: str
    source_location: str
    identifiers: tuple[str, ...]
    rank: int
    is_validated: bool
    category: str
    raw_path: str = ""
    category_id: str = ""
    group: str = ""
    is_discarded: bool = False
    has_status: bool = True

    @property
    def object_key(self) -> str:
        """The key of the row's object: its `object_id`, or else its path."""
        return self.identifiers[0] or self.path


def is_export_name(name: str) -> bool:
    """Return whether the file name `name` matches EcoTaxa's pattern, `ecotaxa*.tsv` or `ecotaxa*.txt`."""
    return bool(re.fullmatch(r"ecotaxa.*\.(tsv|txt)", name, re.IGNORECASE))


def is_export(table: TableReader) -> bool:
    """Return whether `table` has EcoTaxa's image column, and its status, category or object ID column."""
    object_columns = set(map(normalize_column_name, (_STATUS_COLUMN, _CATEGORY_COLUMN, "object_id")))
    has_image_column = table.column_names[table.image_column_index] == normalize_column_name(_IMAGE_COLUMN)
    return has_image_column and not object_columns.isdisjoint(table.column_names)


def _open_export(file: Path, settings: TableSettings) -> TableReader:
    # An export is in UTF-8 or, from older releases of EcoTaxa, in Latin-1.
    export_settings = TableSettings(encoding=settings.encoding or "cp1252", sheet=settings.sheet)
    try:
        return TableReader(file, _IMAGE_COLUMN, export_settings)
    except MissingColumnError:
        raise InputError(f"{file} has no column {_IMAGE_COLUMN}. Export from EcoTaxa with the images") from None


def list_image_paths(file: Path, settings: TableSettings) -> list[str]:
    """Return the image path of each row of the export `file`, read with `settings`, without validating the rows."""
    table = _open_export(file, settings)
    return [table.resolve_row_path(cells) for _, cells in table.iter_rows()]


def read_rows(files: Iterable[Path], settings: TableSettings) -> Iterator[Row]:
    """Yield the rows of the exports `files`, read with `settings`. A missing or invalid status raises InputError."""
    group_column = settings.group_column or _DEFAULT_GROUP_COLUMN
    column_names = (
        _STATUS_COLUMN,
        _CATEGORY_COLUMN,
        f"{_CATEGORY_COLUMN}_id",
        group_column,
        "img_rank",
        *IDENTIFIER_COLUMNS,
    )
    for file in files:
        table = _open_export(file, settings)
        columns = list(map(table.find_column, column_names))
        has_status, has_category = columns[0] is not None, columns[1] is not None
        if has_category and not has_status:
            raise InputError(f"{file} has no column {_STATUS_COLUMN}, which distinguishes labels from predictions")
        for location, cells in table.iter_rows():
            status, category, category_id, group, rank, *identifiers = (
                "" if index is None else cells[index] for index in columns
            )
            if re.fullmatch(r"\[\w\]", cells[table.image_column_index]):  # The row of column types, such as `[t]`.
                continue
            if status.lower() not in _STATUSES:
                raise InputError(f"{location}: {_STATUS_COLUMN} is '{status}', and not validated, predicted or dubious")
            rank_match = re.match(r"\d{1,9}", rank)
            yield Row(
                path=table.resolve_row_path(cells),
                source_location=location,
                identifiers=tuple(identifiers),
                rank=int(rank_match[0]) if rank_match else 0,
                is_validated=status.lower() in _VALIDATED_STATUSES,
                category=category,
                raw_path=cells[table.image_column_index],
                category_id=category_id,
                group=group,
                is_discarded=status.lower() in _DISCARDED_STATUSES,
                has_status=has_status,
            )


def find_first_ranks(rows: Iterable[Row]) -> dict[str, int]:
    """Return the lowest image rank of each object in `rows`.

    An object may have several images, such as a photo and its mask. Only the one with the lowest rank is used.
    """
    ranks: dict[str, int] = {}
    for row in rows:
        ranks[row.object_key] = min(row.rank, ranks.get(row.object_key, row.rank))
    return ranks


def read_exports(files: list[Path], settings: TableSettings) -> AnnotationSet:
    """Return an annotation for the first image of each object in the exports `files`, read with `settings`."""
    rows = list(read_rows(files, settings))
    first_ranks, entries, issues = find_first_ranks(rows), [], []
    for row in rows:
        if row.rank == first_ranks[row.object_key]:
            votes = build_single_vote(row.category if row.is_validated else "")
            entries.append(
                Annotation(row.path, votes, source_location=row.source_location, raw_path=row.raw_path, group=row.group)
            )
        else:
            issues.append(DataIssue(row.path, f"an additional image of object {row.object_key}, whose first is used"))
    validated_count = sum(bool(entry.votes) for entry in entries)
    description = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
    note = f"Read {description} as an EcoTaxa export: {validated_count} of {len(entries)} validated"
    return AnnotationSet(entries, issues, [note])
