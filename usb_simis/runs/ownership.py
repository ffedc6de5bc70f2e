"""Detects whether a user has edited an output file, from a hidden checksum file in the same directory."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ..atomic import replace_atomically
from ..errors import InputError

logger = logging.getLogger(__name__)


def get_checksum_path(path: Path) -> Path:
    """Return the path of the file that stores the checksum of `path`."""
    return path.with_name(f".{path.name}.sha256")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_unedited_output(path: Path) -> bool:
    """Return whether `path` has exactly the content that `write_output` gave it."""
    with suppress(OSError):
        return get_checksum_path(path).read_bytes().strip() == _compute_checksum(path).encode()
    return False


def is_replaceable(path: Path) -> bool:
    """Return whether writing `path` loses nothing: it is absent, empty or an unedited output."""
    return not path.exists() or not path.stat().st_size or is_unedited_output(path)


def reject_irreplaceable_output(path: Path) -> None:
    """Raise `InputError` if writing `path` would overwrite a file that a user has created or edited."""
    if not is_replaceable(path):
        has_checksum = get_checksum_path(path).exists()
        reason = "has been edited since usb-simis wrote it" if has_checksum else "exists, and may contain your own work"
        raise InputError(f"{path} {reason}. Choose another --out, or move or delete that file")


@contextmanager
def write_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `path`. If `path` was edited, it is first renamed to a backup."""
    with replace_atomically(path) as temporary_path:
        yield temporary_path
        checksum = _compute_checksum(temporary_path)
        if not is_replaceable(path) and _compute_checksum(path) != checksum:
            backups = (path.with_stem(f"{path.stem}_edited_{suffix}") for suffix in count(1))
            backup = path.rename(next(backup for backup in backups if not backup.exists()))
            logger.warning("%s may contain your edits, so it is kept as %s", path, backup)
    get_checksum_path(path).write_text(f"{checksum}\n")
