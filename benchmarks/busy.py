"""Times training steps and embedding on an idle machine and beside one busy process, with and without spin waiting.

python benchmarks/busy.py
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from tables import print_table

TRAINING = """
import tempfile
from usb_simis.training.builder import build_algorithm
from usb_simis.training.launch import configure_run
algorithm = build_algorithm(configure_run("demo", {"num_train_iter": 100, "save_dir": tempfile.mkdtemp()}))
start_time = time.perf_counter()
algorithm.train()
"""
EMBEDDING = """
import torch
from usb_simis.frozen.backbone import Backbone
from usb_simis.nets.acceleration import keep_freed_memory
from usb_simis.threads import adapt_spin_waiting
keep_freed_memory()
adapt_spin_waiting()
backbone = Backbone("timm/vit_small_patch14_dinov2", 112, 2)
pixels = torch.randint(256, (40, 112, 112, 3), dtype=torch.uint8)
start_time = time.perf_counter()
for _ in range(8):
    backbone(pixels)
"""
WORKLOADS = {"100 steps of the demo": TRAINING, "Embedding 320 images": EMBEDDING}
# The environment of each mode. 300,000 spins are libgomp's default.
MODES = {"Always spinning": {"GOMP_SPINCOUNT": "300000"}, "Default": {}}


@contextlib.contextmanager
def run_busy_process() -> Iterator[None]:
    """Keep one core busy within the block."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_workload(workload: str, environment: dict[str, str]) -> float:
    """Return the seconds that `workload` takes in a new process, after its `start_time`."""
    script = f"import time\n{workload}print(time.perf_counter() - start_time)"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, check=True
    )
    return float(result.stdout.splitlines()[-1])


def main() -> None:
    rows = []
    for name, workload in WORKLOADS.items():
        for mode, environment in MODES.items():
            idle_seconds = min(time_workload(workload, environment) for _ in range(2))
            with run_busy_process():
                busy_seconds = time_workload(workload, environment)
            rows.append([name, mode, f"{idle_seconds:.1f}", f"{busy_seconds:.1f}"])
    print_table(["Work", "Waiting", "Seconds when idle", "Beside a busy process"], rows)


if __name__ == "__main__":
    main()
