"""An ordered parallel map over a stream, on threads or on processes that terminate with their parent."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor

from ..threads import get_thread_count

_MAX_WORKER_COUNT = 16
_PR_SET_PDEATHSIG = 1


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], use_processes: bool, worker_count: int | None = None
) -> Iterator[Result]:
    """Yield `function` of each of `items`, in order. The read-ahead is one item per worker, which bounds memory.

    `use_processes` selects forked processes over threads where the platform allows it. `worker_count` defaults to
    the thread count. Raises ChildProcessError if a worker process is killed.
    """
    worker_count = worker_count or min(get_thread_count(), _MAX_WORKER_COUNT)
    with _create_executor(worker_count, use_processes) as executor:
        try:
            yield from executor.map(function, items, buffersize=worker_count)
        except BrokenExecutor:
            raise ChildProcessError("a worker process was killed, possibly because memory ran out") from None


def _create_executor(worker_count: int, use_processes: bool) -> Executor:
    # Only `fork` starts a process quickly, and without running the user's script again.
    if use_processes and worker_count > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        context = multiprocessing.get_context("fork")
        return ProcessPoolExecutor(worker_count, context, _set_parent_death_signal, (os.getpid(),))
    return ThreadPoolExecutor(worker_count)


def _set_parent_death_signal(parent_pid: int) -> None:
    """Make this worker exit with its parent. An orphaned worker would keep the run directory locked."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # The parent exited before `prctl`.
        os._exit(1)
