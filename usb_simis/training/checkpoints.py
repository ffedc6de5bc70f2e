"""A managed run's checkpoints: in USB's layout, written atomically, and validated before they load."""

import pickle
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy._core import multiarray
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ..atomic import check_writable, replace_atomically
from ..errors import InputError
from ..runs.directory import BEST_CHECKPOINT, CHECKPOINT, PREVIOUS_CHECKPOINT, get_run_directory
from ..settings.schema import Settings
from ..text import expand_path
from .types import StateDict

# Besides tensors and plain values, a method's state may contain numeric NumPy arrays and scalars.
_NUMPY_GLOBALS: list[Any] = [multiarray._reconstruct, multiarray.scalar, np.ndarray, np.dtype]
_NUMPY_GLOBALS += [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]]


def check_run_directory(settings: Settings) -> Path | None:
    """Return the checkpoint that `settings` resume, if any. Raise InputError if the run would replace another one."""
    directory = get_run_directory(settings)
    check_writable(directory.path, is_directory=True)
    directory.reject_if_locked()
    for table in map(Path, [settings.data_dir, *settings.extra_labels]):
        if directory.would_overwrite(table):
            raise InputError(
                f"this run would write over its input {table}. Rename that file, or choose another directory"
            )
    if foreign_names := directory.list_foreign_files():
        raise InputError(
            f"{directory.path} contains no run, and a run would write over its {', '.join(foreign_names)}. "
            "Choose another directory, such as a new subdirectory"
        )
    path = expand_path(settings.load_path or directory / CHECKPOINT)
    can_resume = settings.resume and bool(list_candidates(path))
    resumes_in_place = can_resume and directory.contains(path)
    has_nothing_saved = settings.resume and directory.has_stopped_before_saving()
    if directory.contains_run() and not (settings.overwrite or resumes_in_place or has_nothing_saved):
        is_missing = settings.resume and not can_resume
        advice = f"There is no checkpoint {path} to resume, so" if is_missing else "Continue it with --resume,"
        raise InputError(
            f"{directory.path} already contains a run. "
            f"{advice} replace it with --overwrite, or choose another directory"
        )
    return path if can_resume else None


def list_candidates(path: Path) -> list[Path]:
    """Return those that exist of the checkpoint `path` and of the earlier ones that can replace it."""
    earlier_names = (PREVIOUS_CHECKPOINT, BEST_CHECKPOINT) if path.name == CHECKPOINT else ()
    return [file for file in (path, *map(path.with_name, earlier_names)) if file.is_file()]


def save_checkpoint(checkpoint: StateDict, path: Path) -> None:
    """Write `checkpoint` to `path`. The latest checkpoint's predecessor is kept."""
    backup_path = path.with_name(PREVIOUS_CHECKPOINT) if path.name == CHECKPOINT else None
    # Through a Python file, so that a full disk raises an OSError that says so.
    with replace_atomically(path, backup_path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            raise error.__context__ or error from None  # torch hides that error as it closes its archive.


def list_unloadable_types(path: Path) -> list[str]:
    """Return the names of the classes in the checkpoint `path` that `read_checkpoint` rejects."""
    with safe_globals(_NUMPY_GLOBALS):
        return sorted(get_unsafe_globals_in_checkpoint(path))


def read_checkpoint(path: Path) -> StateDict:
    """Return the checkpoint at `path`, without running any code in it. Raise InputError if it is not valid."""
    try:
        with ZipFile(path) as archive:
            if archive.testzip():  # torch does not verify the checksums.
                raise BadZipFile("a checksum is wrong")
        with safe_globals(_NUMPY_GLOBALS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"the checkpoint {path} contains more than tensors and plain values, so it is not opened"
        ) from None
    except (OSError, RuntimeError, EOFError, ValueError, BadZipFile, zlib.error) as error:
        raise InputError(f"the checkpoint {path} is corrupt or cannot be read: {str(error)[:120]}") from None
    if not isinstance(checkpoint, dict) or not checkpoint.keys() >= {"ema_model", "it", "epoch"}:
        raise InputError(f"{path} is not a USB checkpoint")
    return checkpoint


def read_newest_valid_checkpoint(path: Path) -> tuple[StateDict, Path, str]:
    """Return the checkpoint at `path` or else an earlier one, its path, and the reason for any fallback."""
    errors = [] if path.exists() else [f"there is no checkpoint at {path}"]
    for file in list_candidates(path):
        try:
            return read_checkpoint(file), file, "; ".join(errors)
        except InputError as error:
            errors.append(str(error))
    raise InputError("; ".join(errors) or f"{path} is not a file")
