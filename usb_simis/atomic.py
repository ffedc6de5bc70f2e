"""Atomic file writes, and a check that an output path is writable."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


def _path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raise OSError for a name that is too long or a directory without search permission."""
    try:
        return bool(path.stat())
    except FileNotFoundError, NotADirectoryError:
        return False


def check_writable(path: Path, is_directory: bool = False) -> None:
    """Raise InputError unless `path` can be written as a file or, if `is_directory`, as a directory."""
    candidates = (path.absolute(), *path.absolute().parents)
    try:
        if path.is_dir() and not is_directory:
            raise InputError(f"cannot write {path}: it is a directory")
        ancestor = next(filter(_path_exists, candidates if is_directory else candidates[1:]))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"cannot write {path}: {ancestor} is not a writable directory")


@contextmanager
def replace_atomically(path: Path, backup_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block raises no exception.

    If `backup_path` is set, the previous file at `path` is moved there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("ab") as file:
            os.fsync(file.fileno())  # Otherwise a power failure could leave an empty file at `path`.
        if backup_path and path.exists():
            path.replace(backup_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_stale_temporary_files(directory: Path, pattern: str) -> None:
    """Delete the temporary files that killed processes left in `directory` for names that match the glob `pattern`.

    The caller must hold the lock on those names.
    """
    for stale_path in directory.glob(f".{pattern}.{'[0-9a-f]' * 8}.tmp"):
        stale_path.unlink(missing_ok=True)
