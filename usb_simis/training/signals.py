"""Ends a run early: on a signal, after it has saved, or on a failure of the environment, with a message."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import TrainingError
from ..runs.directory import CHECKPOINT, PREVIOUS_CHECKPOINT, RunDirectory

_WORKER_GRACE_SECONDS = 30
_LOST_RANK = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


class StopRequested(BaseException):
    """Leaves USB's loop between two steps."""


class DeferredSignals:
    """Defers SIGINT and SIGTERM to the end of a step. `received` is the number of the pending signal, or 0."""

    received = 0

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Within the block, record a signal in place of handling it. A second SIGINT is not deferred."""
        self.received = 0
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {
            n: signal.getsignal(n) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)
        }

        def record_signal(number: int, _: object) -> None:
            self.received = number
            if number == signal.SIGINT:
                signal.signal(number, previous_handlers[signal.SIGINT])

        for number in previous_handlers:
            signal.signal(number, record_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def raise_pending_signal(self) -> None:
        """End the process as the pending signal would have, if there is one."""
        if self.received:
            signal.raise_signal(self.received)
            raise SystemExit(128 + self.received)


def ignore_worker_signals(_: int) -> None:
    """Keep a loader's worker alive for the current step, as a terminal and Slurm signal the workers too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_GRACE_SECONDS))


def describe_last_checkpoint(directory: RunDirectory) -> str:
    """Return a sentence that names the checkpoint from which the run in `directory` can resume."""
    path = next(filter(Path.exists, (directory / CHECKPOINT, directory / PREVIOUS_CHECKPOINT)), None)
    return f"The last good checkpoint is {path}" if path else "No checkpoint had been written"


@contextmanager
def translate_errors(directory: RunDirectory, is_distributed: bool) -> Iterator[None]:
    """Raise TrainingError for an OSError of the run in `directory`, or a lost rank if `is_distributed`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError):
            cause = (str(error) or repr(error)).strip().splitlines()[-1]  # A loader's worker puts its traceback first.
        elif is_distributed and _LOST_RANK.search(str(error)):
            cause = "another process of this run has stopped, or cannot be reached"
        else:
            raise
        advice = "Fix the cause, and continue with --resume"
        raise TrainingError(f"{cause}. {describe_last_checkpoint(directory)}. {advice}") from error
