"""Finds the columns of a table that assign its rows to splits, by their names and their values."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from ...errors import InputError
from .splits import HELD_OUT_SPLITS, parse_split_name
from .table_reader import TableReader

_SPLIT_COLUMNS = {"split", "set", "subset", "partition"}
_TRUE_VALUES = {"true", "1", "1.0", "yes", "y", "t", "x"}
_BOOLEAN_VALUES = _TRUE_VALUES | {"false", "0", "0.0", "no", "n", "f", ""}
_MAX_DISTINCT_VALUES = 12
_DISABLING_VALUES = ("", "false")  # The values of `split_column` that turn detection off.


class SplitColumns(NamedTuple):
    """The `indices` of a table's split columns, and their parser.

    `parse_row` takes a row's location and cells, and returns its split name, or None if the row states none.
    """

    indices: list[int]
    parse_row: Callable[[str, list[str]], str | None]


def find_split_columns(table: TableReader, candidates: Collection[int], split_column: str | None) -> SplitColumns:
    """Return the column of `table` named `split_column` or, if that is None, the split columns among `candidates`.

    A split is either one column of split names, or Boolean flag columns such as `is_test`. Raises InputError if the
    choice is ambiguous.
    """
    if split_column is None:
        named_column = table.find_any_column(_SPLIT_COLUMNS, "split_column")
    elif split_column.lower() in _DISABLING_VALUES:
        return SplitColumns([], lambda *_: None)
    else:
        named_column = table.find_column(split_column)
    if named_column is not None and not _parse_flag_name(table.header[named_column]):
        return _build_name_parser(table, named_column)
    value_counts = _count_values(table, candidates if named_column is None else [named_column])
    flag_columns = {
        index: split_name
        for index, counts in value_counts.items()
        if (split_name := _parse_flag_name(table.header[index])) and set(map(str.lower, counts)) <= _BOOLEAN_VALUES
    }
    if named_column is not None and not flag_columns:
        return _build_name_parser(table, named_column)
    name_columns = [
        index for index, counts in value_counts.items() if index not in flag_columns and _has_split_names(counts)
    ]
    if len(name_columns) + bool(flag_columns) > 1:
        raise _build_ambiguity_error(table, [*name_columns, *flag_columns])
    for index in flag_columns if named_column is None else ():
        true_count = sum(count for value, count in value_counts[index].items() if value.lower() in _TRUE_VALUES)
        # `is_valid` is fastai's name for the validation set, and other tables' name for a quality check.
        if table.column_names[index].endswith("valid") and 2 * true_count > value_counts[index].total():
            raise _build_ambiguity_error(table, [index])
    return _build_name_parser(table, name_columns[0]) if name_columns else _build_flag_parser(flag_columns)


def _parse_flag_name(name: str) -> str | None:
    """Return the split that a column with a `name` such as `is_test` or `forTraining` marks, or None."""
    return parse_split_name(re.sub(r"^(?:[Ii]s|[Ii]n|[Ff]or|IS)(?=[\W_A-Z]|t|v)", "", name))


def _count_values(table: TableReader, columns: Collection[int]) -> dict[int, Counter[str]]:
    """Count the values of those of `columns` that have at most `_MAX_DISTINCT_VALUES` distinct ones."""
    value_counts = {index: Counter[str]() for index in columns}
    for _, cells in table.iter_rows():
        if not value_counts:
            break
        for index, counts in list(value_counts.items()):
            counts[cells[index]] += 1
            if len(counts) > _MAX_DISTINCT_VALUES:
                del value_counts[index]
    return value_counts


def _has_split_names(counts: Counter[str]) -> bool:
    values = [value for value in counts if value]
    split_names = set(map(parse_split_name, values))
    if split_names.isdisjoint(HELD_OUT_SPLITS) or set(map(str.lower, values)) == {"valid"}:
        return False
    return "train" in split_names or None not in split_names


def _build_ambiguity_error(table: TableReader, columns: list[int]) -> InputError:
    names = " or ".join(f"'{table.header[index]}'" for index in columns)
    return InputError(f"{table.path}: column {names} may define the split. Set split_column to its name, or to False")


def _build_name_parser(table: TableReader, index: int) -> SplitColumns:
    def parse_row(location: str, cells: list[str]) -> str | None:
        if (split_name := parse_split_name(cells[index])) is None and cells[index]:
            raise InputError(
                f"{location}: split '{cells[index]}' is not train, val, test or unlabeled. If column "
                f"'{table.header[index]}' does not define the split, set split_column to another column, or to False"
            )
        return split_name

    return SplitColumns([index], parse_row)


def _build_flag_parser(flag_columns: dict[int, str]) -> SplitColumns:
    # A row with no flag set is a test row if one of the flags marks the training rows.
    default = None if not flag_columns else "test" if "train" in flag_columns.values() else "train"

    def parse_row(_: str, cells: list[str]) -> str | None:
        split_names = {split_name for index, split_name in flag_columns.items() if cells[index].lower() in _TRUE_VALUES}
        return next((name for name in ("test", "val", "unlabeled", "train") if name in split_names), default)

    return SplitColumns(list(flag_columns), parse_row)
