"""Lists the files below a directory. Paths are strings here, because pathlib triples the time of a scan."""

import os
from collections.abc import Callable, Iterator

from ...errors import InputError
from ..source import DataIssue

type PathParts = tuple[str, ...]  # The components of a path that is relative to the data's root.

_IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
_IMAGE_SUFFIXES |= {".tif", ".tiff", ".webp"}
# Pillow needs a plugin for these. They are listed so that each such file gets an error, and is not ignored.
_IMAGE_SUFFIXES |= {".heic", ".heif"}
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "lost+found", "system volume information", "$recycle.bin"}


def is_image(name: str) -> bool:
    """Return whether the file name `name` has the suffix of an image format."""
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def walk_files(
    directory: str, on_error: Callable[[DataIssue], object], prefix: PathParts = (), ancestors: tuple[str, ...] = ()
) -> Iterator[PathParts]:
    """Yield the relative path of each file that is not hidden, in sorted order. Symbolic links are followed.

    Args:
        directory: The directory to list. InputError is raised if it is unreadable.
        on_error: Called for each unreadable subdirectory, which is skipped.
        prefix: In a recursive call, the path of `directory` from the root.
        ancestors: In a recursive call, the real paths of the parent directories, which detect a cycle of links.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    try:
        with os.scandir(directory) as entries:
            is_directory_by_name = {
                entry.name: _is_directory(entry)
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in _IGNORED_NAMES
            }
    except OSError as error:
        if not prefix:
            raise InputError(f"cannot read {directory}: {error.strerror}") from None
        on_error(DataIssue(directory, f"unreadable directory: {error.strerror}"))
        return
    for name in sorted(is_directory_by_name):
        if is_directory_by_name[name]:
            yield from walk_files(os.path.join(directory, name), on_error, (*prefix, name), (*ancestors, real_path))
        else:
            yield (*prefix, name)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link to itself.
        return False
