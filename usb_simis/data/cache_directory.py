"""The directory of decoded images and features, and the limit on its size."""

import os
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from ..atomic import check_writable
from ..errors import InputError

MAX_CACHE_BYTES = 20 * 10**9
_DAY_SECONDS = 24 * 3600
_MAX_IDLE_SECONDS, _MIN_IDLE_SECONDS = 60 * _DAY_SECONDS, _DAY_SECONDS


def get_cache_directory() -> Path:
    """Return the path of the per-user cache directory, which may not exist."""
    return user_cache_path("usb-simis")


def create_cache_directory() -> Path:
    """Create and return the cache directory, or raise InputError if it cannot be written."""
    directory = get_cache_directory()
    try:
        check_writable(directory, is_directory=True)
        directory.mkdir(parents=True, exist_ok=True)
    except (InputError, OSError) as error:
        raise InputError(f"the cache is not writable ({error}). Set XDG_CACHE_HOME to a writable directory") from None
    return directory


def mark_as_used(*paths: Path) -> None:
    """Set the modification time of `paths`, by which `prune_cache` orders the files."""
    for path in paths:
        with suppress(OSError):
            os.utime(path)


def prune_cache() -> None:
    """Delete the files unused for 60 days, and the least recently used ones beyond `MAX_CACHE_BYTES`.

    A file that was used within a day is kept, because a running process may need it.
    """
    with suppress(OSError):  # Another process may be pruning too.
        files = [(path.stat(), path) for path in get_cache_directory().iterdir() if path.is_file()]
        total_bytes = 0
        for file_stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total_bytes += file_stat.st_size
            max_idle_seconds = _MIN_IDLE_SECONDS if total_bytes > MAX_CACHE_BYTES else _MAX_IDLE_SECONDS
            if time.time() - file_stat.st_mtime > max_idle_seconds and path.suffix != ".lock":
                path.unlink()
