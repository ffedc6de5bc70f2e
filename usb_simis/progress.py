"""Progress of long tasks: a bar in a terminal or a notebook, and periodic log lines elsewhere."""

import logging
import sys
import threading
import time
from datetime import timedelta
from typing import Self

from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

_BAR_DELAY_SECONDS, _FIRST_LINE_SECONDS, _LINE_INTERVAL_SECONDS = 1, 5, 30


class _Bar(tqdm):  # type: ignore[misc]
    """A bar with no monitor thread and no interprocess lock, both of which are unsafe in a process that forks."""

    monitor_interval = 0
    _lock = threading.RLock()


def write_line(line: str) -> None:
    """Write `line` to standard error, above any progress bar."""
    _Bar.write(line, sys.stderr)
    sys.stderr.flush()


def estimate_remaining_time(elapsed_seconds: float, completed: float, total: float) -> timedelta:
    """Return the time until `total` units are done, given that `completed` units took `elapsed_seconds`."""
    return timedelta(seconds=round(elapsed_seconds * (total / completed - 1)))


class Progress:
    """A context manager that reports a task's progress. A short task reports nothing.

    Args:
        description: The name of the task.
        total: The number of units in the task, or None if that is unknown.
        unit: The name of one unit.
        initial: The number of units that are already done.
        logs_lines: Whether to log periodic lines where a bar cannot be drawn.
    """

    def __init__(
        self, description: str, total: int | None = None, unit: str = "image", initial: int = 0, logs_lines: bool = True
    ) -> None:
        self.description, self.total, self.completed = description, total, initial
        is_interactive = (sys.stderr.isatty() or "ipykernel" in sys.modules) and logger.isEnabledFor(logging.INFO)
        options = {"unit": unit, "initial": initial, "delay": _BAR_DELAY_SECONDS, "leave": False, "dynamic_ncols": True}
        self._bar = _Bar(desc=description, total=total, disable=not is_interactive, **options)
        self._start_time, self._logs_lines = time.perf_counter(), logs_lines and not is_interactive
        self._next_line_seconds: float = _FIRST_LINE_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int) -> None:
        """Record that `count` more units are done."""
        self.completed += count
        self._bar.update(count)
        seconds = time.perf_counter() - self._start_time
        if self._logs_lines and seconds >= self._next_line_seconds and self.completed:
            self._next_line_seconds = seconds + _LINE_INTERVAL_SECONDS
            rest = self.total and f"/{self.total}  {estimate_remaining_time(seconds, self.completed, self.total)} left"
            logger.info("%s: %d%s", self.description, self.completed, rest or "")
