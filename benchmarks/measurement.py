"""Measures the time and memory of a Python subprocess, for the other scripts in this directory."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

USB_SIMIS = ("-m", "usb_simis")  # The interpreter arguments that run the usb-simis command.


class Measurement(NamedTuple):
    """The resource usage of one process."""

    wall_seconds: float
    cpu_seconds: float  # User and system time.
    peak_gigabytes: float  # The maximum resident set size.
    line_seconds: list[float]  # The time of each line of stdout, from the start. Empty unless stdout was a pipe.


def measure_command(
    arguments: Sequence[object], *, environment: Mapping[str, str] | None = None, stdout: int | None = None
) -> Measurement:
    """Run Python with `arguments` and return its resource usage. Raises `SystemExit` if the process fails.

    Args:
        arguments: The interpreter's arguments, which are converted to strings.
        environment: Variables to add to those of this process.
        stdout: `subprocess.DEVNULL` to discard the output, or `subprocess.PIPE` to record the time of each line.
            By default it goes to stderr, so that stdout contains only the benchmark's results.
    """
    argv, variables = [sys.executable, *map(str, arguments)], {**os.environ, **(environment or {})}
    start_time = time.perf_counter()
    with subprocess.Popen(argv, stdout=sys.stderr if stdout is None else stdout, env=variables) as process:
        line_seconds = [time.perf_counter() - start_time for _ in process.stdout or ()]
        _, wait_status, usage = os.wait4(process.pid, 0)  # Unlike `Popen.wait`, this returns the resource usage.
        wall_seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise SystemExit(f"{shlex.join(argv)} exited with status {process.returncode}")
    return Measurement(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, line_seconds)
