import os
import subprocess
import sys

import pytest

from usb_simis import threads

# Prints the CPU time that the second OpenMP thread uses around small operations, on idle and on busy cores in turn.
SPIN_PROBE = """
import time, torch
from usb_simis import threads
torch.set_num_threads(2)
threads._MONITOR_INTERVAL_SECONDS, load = 0.05, 0
threads._read_foreign_cpu_seconds = lambda cores: load * len(cores) * (time.monotonic() - start)
start, values = time.monotonic(), torch.ones(2**17)
threads.adapt_spin_waiting()
for load in (0, 1, 0):
    time.sleep(0.5)
    start_seconds = time.process_time() - time.thread_time()
    for _ in range(30):
        values.add_(1)
        time.sleep(0.01)
    print(time.process_time() - time.thread_time() - start_seconds)
"""


def measure_spin_seconds(**variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OMP_")} | variables
    result = subprocess.run([sys.executable, "-c", SPIN_PROBE], env=environment, capture_output=True, check=True)
    return map(float, result.stdout.split())


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="requires libgomp and two cores")
def test_threads_spin_only_on_idle_cores_unless_the_user_sets_a_policy():
    idle, busy, idle_again = measure_spin_seconds()
    _, busy_with_policy, _ = measure_spin_seconds(OMP_WAIT_POLICY="active")
    assert 2 * busy < min(idle, idle_again, busy_with_policy)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/stat")
def test_foreign_cpu_time_counts_the_given_cores_and_excludes_this_process(monkeypatch):
    stat = "cpu 9 9 9 9\ncpu0 100 20 30 999 7\ncpu1 5000 0 0 0\ncpu2 200 0 50 999\nintr 1 2 3"
    monkeypatch.setattr(threads.Path, "read_text", lambda _: stat)
    monkeypatch.setattr(threads.time, "process_time", lambda: 1.5)
    assert threads._read_foreign_cpu_seconds({0, 2}) == 400 / os.sysconf("SC_CLK_TCK") - 1.5


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("0", 7), ("4,2", 7), ("", 7)])
def test_thread_count_without_torch_follows_the_environment(monkeypatch, value, expected):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 7)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.get_thread_count() == expected
