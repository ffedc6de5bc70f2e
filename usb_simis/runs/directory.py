"""The names of a run's files, and their locking, backup, reading and writing."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from ..atomic import remove_stale_temporary_files, replace_atomically
from ..errors import InputError
from ..settings.schema import Settings
from ..text import read_text
from .ownership import get_checksum_path, write_output
from .schemas import RunResults, RunReview, SplitRecord

FORMAT = 2  # The format version of checkpoints, model files, split.json, results.json and review.json.
READABLE_FORMATS = (1, 2)

CONFIG = "config.yaml"
REQUEST = "request.json"
SPLIT = "split.json"
METRICS = "metrics.jsonl"
LOG = "log.txt"
CHECKPOINT = "latest_model.pth"
PREVIOUS_CHECKPOINT = "previous_model.pth"  # Removed when the run finishes.
BEST_CHECKPOINT = "model_best.pth"
MODEL = "model.safetensors"
RESULTS = "results.json"
REVIEW = "review.json"
REPORT = "report.html"
PREDICTIONS = "predictions.csv"
LABEL_NEXT = "label_next.csv"  # Users edit it, so no run removes it.
GALLERY = "clusters"  # Users edit its tables, so no run removes it.
COMPARISON = "comparison.json"  # In the parent directory of the runs that it compares.
TENSORBOARD = "tensorboard"
LOCK = ".lock"
BACKUP_PREFIX = "replaced_"

_CHECKPOINTS = (PREVIOUS_CHECKPOINT, BEST_CHECKPOINT, CHECKPOINT)
_TRAINING_OUTPUTS = (*_CHECKPOINTS, MODEL, RESULTS)
_RUN_FILES = (REPORT, REVIEW, PREDICTIONS, *_TRAINING_OUTPUTS, METRICS, CONFIG, REQUEST, SPLIT)
_JSON_HEADER = re.compile(rb'\{\s*"format": (\d+)')
_LOG_HEADER = re.compile(rb"\[\d{4}-\d\d-\d\d |$")  # A timestamp, or an empty file.
_LOCK_TIMEOUT_SECONDS = 1  # Another process may have the lock only briefly, in `reject_if_locked`.


@dataclass(frozen=True)
class RunDirectory:
    """The directory at `path`, which need not exist yet. `directory / name` is the path of a file in it."""

    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def contains(self, file: Path) -> bool:
        """Return whether `file` is directly in this directory."""
        return file.resolve().parent == self.path.resolve()

    def would_overwrite(self, file: Path) -> bool:
        """Return whether a run in this directory would overwrite `file`."""
        return file.name in _RUN_FILES and self.contains(file)

    def contains_run(self) -> bool:
        """Return whether a run has started here, which its split.json or a checkpoint shows."""
        return self.read_format(SPLIT) is not None or any((self / name).exists() for name in _CHECKPOINTS)

    def _read_header(self, name: str) -> bytes:
        with suppress(OSError), (self / name).open("rb") as file:
            return file.read(32)
        return b""

    def read_format(self, name: str) -> int | None:
        """Return the format version of the JSON file `name`, or None if it is missing or not a usb-simis file."""
        match = _JSON_HEADER.match(self._read_header(name))
        return int(match[1]) if match else None

    def list_foreign_files(self) -> list[str]:
        """Return the names of the existing files that a run would overwrite, and that belong to no run."""
        if self.contains_run():
            return []
        names = [name for name in _RUN_FILES if (self / name).exists()]
        return names if _LOG_HEADER.match(self._read_header(LOG)) else [*names, LOG]

    def has_stopped_before_saving(self) -> bool:
        """Return whether a run started here and saved no checkpoint, model or results, so a restart loses nothing."""
        return self.contains_run() and not any((self / name).exists() for name in _TRAINING_OUTPUTS)

    @contextmanager
    def _hold_lock(self) -> Iterator[None]:
        """Hold the lock file. The operating system releases it when the process exits, even if it is killed."""
        try:
            lock = FileLock(self / LOCK).acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            message = f"another process is using {self.path}. Wait for it to finish, or choose another directory"
            raise InputError(message) from None
        with lock:
            yield

    def reject_if_locked(self) -> None:
        """Raise `InputError` if another process has this directory's lock."""
        if (self / LOCK).exists():
            with self._hold_lock():
                pass

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create and lock the directory, and remove stale temporary files. Raises `InputError` if it is locked."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._hold_lock():
            remove_stale_temporary_files(self.path, "*")
            yield

    def move_run_to_backup(self) -> RunDirectory | None:
        """Move the run into a new subdirectory and return that, or None if there is no run.

        The log and the files that users edit are copied, not moved.
        """
        if not self.contains_run():
            return None
        paths = (self / f"{BACKUP_PREFIX}{suffix}" for suffix in count(1))
        backup = RunDirectory(next(path for path in paths if not path.exists()))
        backup.path.mkdir()
        for path in (*self.path.glob(LOG), *self.path.glob(f"{Path(LABEL_NEXT).stem}*")):
            shutil.copy2(path, backup.path)
        for path in self.path.glob(f"{GALLERY}*/{GALLERY}.json"):
            shutil.copytree(path.parent, backup / path.parent.name)
        self._move_run_files(backup)
        (self / LOG).write_text("")  # Truncated in place, because train.py already has it open.
        return backup

    def restore_backup(self, backup: RunDirectory) -> None:
        """Undo the `move_run_to_backup` that returned `backup`, after a new run has failed before its first step."""
        for path in self._list_run_files():
            path.unlink()
        backup._move_run_files(self)
        (self / LOG).write_bytes((backup / LOG).read_bytes() if (backup / LOG).exists() else b"")
        shutil.rmtree(backup.path)

    def _list_run_files(self) -> list[Path]:
        paths = [path for name in _RUN_FILES for path in (self / name, get_checksum_path(self / name))]
        return [*filter(Path.exists, paths), *(self / TENSORBOARD).glob("events.out.tfevents.*")]

    def _move_run_files(self, destination: RunDirectory) -> None:
        for path in self._list_run_files():
            target = destination.path / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)

    def write_text(self, name: str, text: str, is_editable: bool = False) -> None:
        """Write `text` to the file `name` atomically. If it `is_editable`, a version that a user edited is kept."""
        with (write_output if is_editable else replace_atomically)(self / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")

    def write_json(self, name: str, content: Mapping[str, object]) -> None:
        """Write `content` to the file `name` atomically, with its format version as the first key."""
        file_format = FORMAT if name in (SPLIT, RESULTS, REVIEW) else 1
        self.write_text(name, json.dumps({"format": file_format, **content}, indent=1, default=str) + "\n")

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object in the file `name`. Raises `InputError` if it is missing, corrupt or of another format."""
        try:
            content = json.loads(read_text(self / name))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{self / name} is corrupt: {error}") from None
        if not isinstance(content, dict) or content.get("format") not in READABLE_FORMATS:
            raise InputError(f"{self / name} is not in format 1 to {FORMAT}, which this version reads")
        return content

    # The format version, which `read_json` checks, determines the schema.
    def read_results(self) -> RunResults:
        """Return the content of results.json."""
        return cast(RunResults, self.read_json(RESULTS))

    def read_split(self) -> SplitRecord:
        """Return the content of split.json."""
        return cast(SplitRecord, self.read_json(SPLIT))

    def read_review(self) -> RunReview:
        """Return the content of review.json."""
        return cast(RunReview, self.read_json(REVIEW))

    def read_metrics(self) -> list[dict[str, float]]:
        """Return the complete rows of metrics.jsonl, which a running process may be appending to."""
        lines = (self / METRICS).read_text().split("\n")[:-1] if (self / METRICS).exists() else []
        return [json.loads(line) for line in lines]

    def append_metrics(self, row: Mapping[str, float]) -> int:
        """Append `row` to metrics.jsonl, and return the file's new size in bytes."""
        with (self / METRICS).open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
            return file.tell()

    def rewind_metrics(self, size: int) -> int:
        """Truncate metrics.jsonl to `size` bytes, its size at a checkpoint, and return its new size.

        The resumed run writes the later rows again.
        """
        if not (self / METRICS).exists():
            return 0
        with (self / METRICS).open("ab") as file:
            return file.truncate(min(size, file.tell()))


def find_run_directory(model_path: Path) -> RunDirectory | None:
    """Return the directory of the run or model file at `model_path`, or None if the file is not named as a run's."""
    if model_path.is_dir():
        return RunDirectory(model_path)
    return RunDirectory(model_path.parent) if model_path.name == MODEL else None


def get_run_directory(settings: Settings) -> RunDirectory:
    """Return the directory that the resolved `settings` name."""
    return RunDirectory(Path(settings.save_dir, settings.save_name or ""))
