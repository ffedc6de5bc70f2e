"""Path expansion, text decoding, and the escaping of spreadsheet formulas."""

import math
import os
import re
from pathlib import Path

from charset_normalizer import from_bytes

from . import limits
from .errors import InputError

# Code pages of one script are indistinguishable, so Windows-1252 represents all the Latin ones.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030")
# A spreadsheet evaluates a cell that starts with one of these characters, unless it is a number. Leading apostrophes
# match too, so that escaping is reversible.
_FORMULA_PATTERN = re.compile(r"'*(?!-?\d+(\.\d+)?$)[=+\-@\t\r]")


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ~ in `path`. Unlike `Path.expanduser`, leave a name such as ~old if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_file_size(path: Path, size: int, max_bytes: int) -> None:
    """Raise InputError if `size`, the byte count of `path`, exceeds `max_bytes`."""
    if size > max_bytes:
        raise InputError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}")


def read_text(path: Path, max_bytes: int = limits.MAX_TABLE_BYTES) -> str:
    """Return the text of `path`, which may have `max_bytes`, decoded as by `read_text_and_encoding`."""
    return read_text_and_encoding(path, max_bytes)[0]


def read_text_and_encoding(path: Path, max_bytes: int, code_page: str | None = None) -> tuple[str, str]:
    """Return the text of `path` and its encoding: Unicode, or else `code_page` or the most plausible common one.

    Raises:
        InputError: The file is unreadable, is larger than `max_bytes`, or is not text in any of those encodings.
    """
    try:
        check_file_size(path, path.stat().st_size, max_bytes)
        encodings = ["utf_8", "utf_16", *([code_page] if code_page else _CODE_PAGES)]
        matches = from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=math.inf)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    match = next((match for match in matches if "utf_8" in match.could_be_from_charset), matches.best())
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8 or, for a table, set encoding")
    return str(match), match.encoding


def escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text


def unescape_cell(cell: str) -> str:
    """Return the text that `escape_cell` converted to `cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell
