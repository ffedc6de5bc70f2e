"""The number of worker threads, and how idle OpenMP threads wait. This module does not import torch."""

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
_MONITOR_INTERVAL_SECONDS, _MAX_FOREIGN_LOAD = 0.25, 0.15  # The load is in cores.
_OMP_PAUSE_SOFT = 1


def get_thread_count() -> int:
    """Return torch's thread count or, before torch is imported, OMP_NUM_THREADS or the number of usable cores."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    return (requested_count.isdecimal() and int(requested_count)) or os.process_cpu_count() or 1


def set_default_wait_policy() -> None:
    """Make idle OpenMP threads sleep where `adapt_spin_waiting` does not apply. Call it before torch loads."""
    if sys.platform != "linux" and os.environ.keys().isdisjoint(_WAIT_VARIABLES):
        os.environ["OMP_WAIT_POLICY"] = "passive"


def adapt_spin_waiting() -> None:
    """From now on, let torch's idle threads spin only while no other process needs their cores.

    Spinning makes small operations faster. But if another process preempts one thread of a team, the others spin
    through their time slices at every operation. A user's own OpenMP wait settings are left in effect.
    """
    if sys.platform == "linux" and get_thread_count() > 1 and os.environ.keys().isdisjoint(_WAIT_VARIABLES):
        _start_load_monitor(os.getpid())


@cache
def _start_load_monitor(_pid: int) -> None:
    """Start one monitor for each process. A forked child has its parent's cache, and none of its threads."""
    with suppress(OSError):  # This build of torch has another OpenMP runtime.
        libgomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        threading.Thread(target=_monitor_load, args=(libgomp,), name="usb-simis-load-monitor", daemon=True).start()


def _monitor_load(libgomp: ctypes.CDLL) -> None:
    """libgomp reads its settings only once, but it stops spinning whenever it has more threads than there are cores.

    This thread therefore owns a sleeping team of that size while the cores are contended.
    """
    cores, is_throttled, is_contended = os.sched_getaffinity(0), False, True
    while True:
        if is_contended and not is_throttled:
            libgomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, len(cores) + 1, 0)
        elif is_throttled and not is_contended:
            libgomp.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # It ends the calling thread's team.
        is_throttled, start_seconds = is_contended, _read_foreign_cpu_seconds(cores)
        time.sleep(_MONITOR_INTERVAL_SECONDS)
        foreign_load = (_read_foreign_cpu_seconds(cores) - start_seconds) / _MONITOR_INTERVAL_SECONDS
        is_contended = foreign_load > max(0, len(cores) - get_thread_count()) + _MAX_FOREIGN_LOAD


def _read_foreign_cpu_seconds(cores: set[int]) -> float:
    """Return the time that `cores` have spent on other processes since the system started."""
    names = {f"cpu{core}" for core in cores}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu"))
    ticks = sum(int(value) for row in rows if row[0] in names for value in row[1:4])  # User, nice and system.
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
