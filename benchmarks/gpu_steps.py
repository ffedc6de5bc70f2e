"""Times training steps on a GPU. All variants compile and warm up in parallel, and are then timed one at a time."""

import contextlib
import io
import json
import multiprocessing
import tempfile
import time
import traceback
from multiprocessing.synchronize import Event, Lock
from pathlib import Path
from typing import Any

import speed
import torch
import typer
from semilearn.core.hooks import Hook

WARMUP_STEPS, MAX_TIMED_STEPS, PROFILED_STEPS = 30, 800, 20
SIMIS = speed.METHODS["simis"] | {"fast": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "USB as shipped": speed.METHODS["fixmatch"] | speed.USB_DEFAULT_SETTINGS,
    "USB at its best": speed.METHODS["fixmatch"] | speed.USB_TUNED_SETTINGS[0],
    "eager": SIMIS | {"compile": False, "cuda_graph": False},
    "compiled": SIMIS | {"compile": True, "cuda_graph": False},
    "graphed": SIMIS | {"compile": False, "cuda_graph": True},
    "compiled and graphed": SIMIS | {"compile": True, "cuda_graph": True},
}


class TimingHook(Hook):
    """Sets `warmup_finished` after the warm-up, acquires `lock`, times steps for `seconds`, and then profiles steps."""

    def __init__(self, warmup_finished: Event, lock: Lock, seconds: float) -> None:
        self.warmup_finished, self.lock, self.seconds = warmup_finished, lock, seconds
        self.result: dict[str, Any] = {}
        self.profiler: torch.profiler.profile  # Set when the timing ends, as is `last_step`.
        self.last_step: int

    def install(self, algorithm: Any) -> None:
        """Register this hook with `algorithm`."""
        algorithm.register_hook(self)
        algorithm.own_hooks = list(algorithm._hooks)  # An unknown hook would disable cuda_graph.

    def before_train_step(self, algorithm: Any) -> None:
        step_count = algorithm.it - WARMUP_STEPS
        if step_count == 0:
            torch.cuda.synchronize()
            self.warmup_finished.set()
            self.lock.acquire()
            self.start_time = speed.read_synchronized_time()
        elif self.result:
            if algorithm.it == self.last_step:
                self.profiler.stop()
                self.result["profile"] = self.profiler.key_averages().table("self_device_time_total", row_limit=25)
                raise speed.TimingFinished
        elif step_count == MAX_TIMED_STEPS or (step_count > 0 and time.perf_counter() > self.start_time + self.seconds):
            graphed_step = getattr(getattr(algorithm, "stage_inputs", None), "__self__", None)
            self.result = {
                "ms": 1000 * (speed.read_synchronized_time() - self.start_time) / step_count,
                "gb": torch.cuda.max_memory_reserved() / 2**30,
                "is_graphed": bool(graphed_step and not graphed_step.has_failed),
            }
            if not (algorithm.args.net == "wrn_28_2" and self.result["is_graphed"] and algorithm.args.compile):
                raise speed.TimingFinished
            self.profiler, self.last_step = torch.profiler.profile(), algorithm.it + PROFILED_STEPS
            self.profiler.start()


def time_variant(net: str, variant: str, hook: TimingHook, output_path: Path) -> None:
    """Train `variant` of `net` under `hook`, and append the hook's result to `output_path`."""
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(speed.TimingFinished):
                algorithm = speed.build_algorithm(net, VARIANTS[variant])
                hook.install(algorithm)
                algorithm.train()
            with output_path.open("a") as file:
                print(json.dumps({"net": net, "variant": variant, **hook.result}), file=file)
    except Exception:
        traceback.print_exc()
    finally:
        hook.warmup_finished.set()


def read_timed_variants(output_path: Path) -> set[tuple[str, str]]:
    """Return the net and the variant of each line of `output_path`."""
    return {(row["net"], row["variant"]) for row in map(json.loads, output_path.read_text().splitlines())}


def main(output_path: Path, nets: str = ",".join(speed.NETS), seconds: float = 2, warmup_timeout: float = 200) -> None:
    """Append one JSON line for each net and variant to OUTPUT_PATH. Variants that it already lists are skipped."""
    output_path.touch()
    timed_variants = read_timed_variants(output_path)
    context, jobs = multiprocessing.get_context("fork"), []
    for net in nets.split(","):
        for variant in [variant for variant in VARIANTS if (net, variant) not in timed_variants]:
            hook = TimingHook(context.Event(), context.Lock(), seconds)
            hook.lock.acquire()
            jobs.append((hook, context.Process(target=time_variant, args=(net, variant, hook, output_path.absolute()))))
            jobs[-1][1].start()
    deadline = time.monotonic() + warmup_timeout
    for hook, process in jobs:
        if not hook.warmup_finished.wait(max(0, deadline - time.monotonic())):
            process.kill()
    for hook, process in jobs:
        hook.lock.release()
        process.join()
    for row in map(json.loads, output_path.read_text().splitlines()):
        print(f"{row['net']}, {row['variant']}: {row['ms']:.2f} ms, {row['gb']:.1f} GB, graphed: {row['is_graphed']}")
    if missing := {(net, variant) for net in nets.split(",") for variant in VARIANTS} - read_timed_variants(
        output_path
    ):
        raise SystemExit(f"These variants failed or exceeded the warm-up timeout: {sorted(missing)}")


if __name__ == "__main__":
    typer.run(main)
