"""Reads the header and the text rows of a CSV, TSV or XLSX table that has a column of images."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from zipfile import ZipFile

from ... import limits
from ...errors import InputError, build_unknown_name_error
from ...settings.schema import TableSettings
from ...text import check_file_size, read_text_and_encoding, unescape_cell
from .annotation import Annotation, resolve_image_path

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
IMAGE_COLUMN = re.compile(r"(im(age|g)?|photo|picture)s?(file)?(name|path)?|(file|path)(name|path)?s?")
_HEADER_SEARCH_ROW_COUNT = 20
_DELIMITER_SAMPLE_LENGTH = 2**16
_LONG_CELL_MESSAGE = f"a cell has more than the limit of {limits.MAX_CELL_LENGTH:,} characters. Is a quote left open?"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def normalize_column_name(name: str) -> str:
    """Return the column name `name` in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).lower()


class MissingColumnError(InputError):
    """A table has no column of images."""


class TableReader:
    """A table whose encoding, delimiter and header row are detected.

    Args:
        path: The file.
        image_column: The name of the column of images. None matches `IMAGE_COLUMN`.
        settings: The settings, of which `encoding` and `sheet` are used.

    Attributes:
        header: The column names as the file has them.
        column_names: The normalized column names.
        image_column_index: The index of the column of images.
        notes: Messages for the user about how the file was read.

    Raises:
        MissingColumnError: If there is no column of images.
        InputError: If the file is unreadable, or exceeds a limit.
    """

    def __init__(self, path: Path, image_column: str | None = None, settings: TableSettings | None = None) -> None:
        self.path, self._directory, self.notes = path, os.fspath(path.parent), list[str]()
        settings = settings or TableSettings()
        if path.suffix.lower() != ".xlsx":
            self._text, encoding = read_text_and_encoding(path, limits.MAX_TABLE_BYTES, settings.encoding)
            if not (encoding.startswith("utf") or settings.encoding):
                self.notes.append(
                    f"{path} is not Unicode, and was read as {encoding}. If names are garbled, set encoding, "
                    "such as to cp1250, cp1252, cp1251, shift_jis or gbk"
                )
            self._find_header(image_column)
            return
        errors = {}
        for sheet_name, self._text in _read_worksheets(path, settings.sheet):
            try:
                self._find_header(image_column)
            except MissingColumnError as error:
                errors[sheet_name] = error
            else:
                self.notes += [f"Read the sheet '{sheet_name}' of {path}. Set sheet to read another"] if errors else []
                return
        raise MissingColumnError(f"{next(iter(errors.values()), path)}. The sheets searched are {list(errors)}")

    def _find_header(self, image_column: str | None) -> None:
        path, suffix = self.path, self.path.suffix.lower()
        if max(map(self._text.count, "\r\n")) > limits.MAX_ROWS + _HEADER_SEARCH_ROW_COUNT:
            raise InputError(f"{path} has more than the limit of {limits.MAX_ROWS:,} rows")
        is_tab_separated = suffix == ".xlsx" or (suffix == ".tsv" and "\t" in self._text)
        self._delimiter = "\t" if is_tab_separated else _detect_delimiter(self._text)
        first_records = list(islice(self._parse_records(), _HEADER_SEARCH_ROW_COUNT))
        pattern = re.compile(re.escape(normalize_column_name(image_column))) if image_column else IMAGE_COLUMN
        candidates = [
            (row_number, cells)
            for row_number, cells in first_records
            if any(pattern.fullmatch(normalize_column_name(cell)) for cell in cells)
        ]
        if not candidates:
            first_row = ", ".join(first_records[0][1])[:200] if first_records else "nothing"
            raise MissingColumnError(
                f"{path} has no column named '{image_column or 'image'}'; it starts with: {first_row}. "
                "Add a header such as image,label, or set image_column"
            )
        # A title row may be the word "Images", so the header is the candidate with the most nonempty cells.
        self._header_row_number, self.header = max(candidates, key=lambda record: sum(map(bool, record[1])))
        self.column_names = list(map(normalize_column_name, self.header))
        names = set(filter(pattern.fullmatch, self.column_names))
        self.image_column_index = (
            self.find_any_column({"imgfilename"} if "imgfilename" in names else names, "image_column") or 0
        )

    def find_any_column(self, normalized_names: Collection[str], setting_name: str | None = None) -> int | None:
        """Return the index of the column that has one of `normalized_names`, or None if there is none.

        Raises InputError if several match. Its message names `setting_name`, with which a user can choose one.
        """
        matches = [index for index, name in enumerate(self.column_names) if name in normalized_names]
        if len(matches) > 1:
            names = [f"'{self.header[index]}'" for index in matches]
            remedy = f"Set {setting_name} to one of them" if setting_name and len(set(names)) > 1 else "Rename one"
            raise InputError(f"{self.path}: columns {' and '.join(names)} are ambiguous. {remedy}")
        return matches[0] if matches else None

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, ignoring case, spaces and punctuation, or None if there is none."""
        return self.find_any_column({normalize_column_name(name)})

    def build_annotation(self, location: str, cells: list[str]) -> Annotation:
        """Return an annotation with no label for the image in the row at `location`, which has `cells`."""
        return Annotation(
            self.resolve_row_path(cells), source_location=location, raw_path=cells[self.image_column_index]
        )

    def iter_rows(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the location of each data row, and one cell per column. Empty rows and repeated headers are skipped.

        Raises InputError for a row with more cells than the header.
        """
        column_count = len(self.header)
        for row_number, cells in self._parse_records():
            if row_number > self._header_row_number and cells != self.header:
                location = f"{self.path}, row {row_number}"
                if any(cells[column_count:]):
                    raise InputError(
                        f"{location}: {len(cells)} cells under {column_count} columns. "
                        f"Put quotes around any text that contains {self._delimiter!r}"
                    )
                yield location, cells[:column_count] + [""] * (column_count - len(cells))

    def resolve_row_path(self, cells: list[str]) -> str:
        """Return the resolved image path of the row with `cells`, or an empty string if it names no image."""
        return cells[self.image_column_index] and resolve_image_path(self._directory, cells[self.image_column_index])

    def _parse_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based number and the cells of each nonempty row, including the header and any rows above it."""
        lines = (line.group() for line in _LINE.finditer(self._text))
        row_number = 0
        try:
            for row_number, cells in enumerate(csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True), 1):
                if len(cells) > limits.MAX_COLUMNS:
                    raise csv.Error(f"it has more than the limit of {limits.MAX_COLUMNS:,} columns")
                if max(map(len, cells), default=0) > limits.MAX_CELL_LENGTH:
                    raise csv.Error(_LONG_CELL_MESSAGE)
                cells = [unescape_cell(cell.strip()) for cell in cells]
                if _has_unclosed_quote(cells, self._delimiter):
                    raise csv.Error("a quote is left open")
                if any(cells):
                    yield row_number, cells
        except csv.Error as error:
            cause = _LONG_CELL_MESSAGE if "field limit" in str(error) else error
            raise InputError(f"{self.path}, near row {max(row_number, 1)}: {cause}") from None


def _has_unclosed_quote(cells: list[str], delimiter: str) -> bool:
    """Return whether one of `cells` contains later rows: a line break, then a file name and `delimiter`."""
    return any("\n" in cell and re.search(rf"\n.*\.\w{{3,4}}{re.escape(delimiter)}", cell) for cell in cells)


def _detect_delimiter(text: str) -> str:
    from clevercsv import Detector

    lines = islice(_LINE.finditer(text, 0, _DELIMITER_SAMPLE_LENGTH), 3 * _HEADER_SEARCH_ROW_COUNT)
    dialect = Detector().detect("".join(line.group() for line in lines), delimiters=[",", ";", "\t", "|"])
    return getattr(dialect, "delimiter", "") or ","


def _read_worksheets(path: Path, sheet_name: str | None) -> Iterator[tuple[str, str]]:
    """Yield the name and the tab-separated text of the sheet `sheet_name` or, if that is None, of each sheet."""
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            check_file_size(path, sum(member.file_size for member in archive.infolist()), limits.MAX_TABLE_BYTES)
        workbook = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        if sheet_name is not None and sheet_name not in workbook.sheetnames:
            raise InputError(f"{path}: {build_unknown_name_error('sheet', sheet_name, workbook.sheetnames)}")
        for sheet in workbook.worksheets if sheet_name is None else [workbook[sheet_name]]:
            sheet.reset_dimensions()  # The stored dimensions may be too small, or Excel's maximum.
            text = io.StringIO()
            csv.writer(text, delimiter="\t").writerows(islice(sheet.iter_rows(values_only=True), 2 * limits.MAX_ROWS))
            yield sheet.title, text.getvalue()
    except InputError:
        raise
    except Exception as error:  # The ZIP, XML and cell parsers each raise their own exception types.
        raise InputError(f"cannot read the workbook {path}: {error}") from None
