"""Times complete training steps of USB and of usb-simis, on generated images. Run it on an idle machine."""

import contextlib
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated, Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Each timing forks, so this process must not initialize CUDA.
warnings.simplefilter("ignore")

import numpy as np
import semilearn
import torch
import torchvision
import typer
from measurement import USB_SIMIS, measure_command
from semilearn.core.hooks import Hook
from semilearn.core.utils import send_model_cuda
from tables import print_table

from usb_simis.nets.small_cnn import small_cnn

HAS_GPU = torch.cuda.is_available()
MAX_TIMED_STEPS, STEPS_PER_EPOCH = 900, 1024
# The SimiS paper's CIFAR10-LT run, which is stopped after it has been timed.
PAPER_SETTINGS: dict[str, Any] = {
    "dataset": "cifar10",
    "num_labels": 1500,
    "lb_imb_ratio": 100,
    "ulb_num_labels": 3000,
    "ulb_imb_ratio": 100,
    "include_lb_to_ulb": False,
    "epoch": 256,
    "num_train_iter": 256 * STEPS_PER_EPOCH,
    "num_eval_iter": STEPS_PER_EPOCH,
    "num_log_iter": 256,
    "eval_batch_size": 256,
    "gpu": 0,
    "distributed": False,
}
NETS: dict[str, dict[str, Any]] = {
    "wrn_28_2": {"batch_size": 64, "uratio": 2},
    "vit_small_patch2_32": {"batch_size": 16, "uratio": 1, "optim": "AdamW", "lr": 5e-4, "layer_decay": 0.5},
    "small_cnn": {"batch_size": 32, "uratio": 2},
}
METHODS: dict[str, dict[str, Any]] = {
    "simis": {"algorithm": "fixmatch", "imb_algorithm": "simis"},
    "fixmatch": {"algorithm": "fixmatch"},
    "remixmatch": {"algorithm": "remixmatch", "uratio": 1},
}
USB_DEFAULT_SETTINGS = {"use_cat": True, "amp": False, "num_workers": 1}
WORKER_COUNTS = [max(1, (os.cpu_count() or 1) // 3)] if HAS_GPU else [0, 1]
USB_TUNED_SETTINGS = [{"use_cat": False, "amp": HAS_GPU, "num_workers": count} for count in WORKER_COUNTS]

type Timing = dict[str, float]


class GeneratedCIFAR:
    """A stub of `torchvision.datasets.CIFAR10` with random pixels."""

    def __init__(self, root: str, train: bool, download: bool) -> None:
        self.targets = np.arange(50_000 if train else 10_000) % 10
        self.data = np.random.default_rng(0).integers(0, 256, (len(self.targets), 32, 32, 3), dtype=np.uint8)


def read_synchronized_time() -> float:
    """Wait for any queued GPU work, and return `time.perf_counter()`."""
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class TimingFinished(Exception):
    """Exits USB's training loop. A managed run would report `TimeoutError`, which is an `OSError`, as a failure."""


class StepTimer(Hook):
    """Times steps, including data loading, for `seconds` after `warmup_steps`, and then raises `TimingFinished`."""

    def __init__(self, seconds: float, warmup_steps: int) -> None:
        self.seconds, self.timed_steps = seconds, -warmup_steps
        self.start_time = self.step_milliseconds = 0.0

    def before_train_step(self, algorithm: object) -> None:
        has_expired = time.perf_counter() - self.start_time > self.seconds or self.timed_steps == MAX_TIMED_STEPS
        if self.timed_steps == 0:
            self.start_time = read_synchronized_time()
        elif self.timed_steps >= 2 and has_expired:
            self.step_milliseconds = 1000 * (read_synchronized_time() - self.start_time) / self.timed_steps
            raise TimingFinished
        self.timed_steps += 1


def build_algorithm(net: str, settings: dict[str, Any]) -> Any:
    """Return USB's algorithm for `net`, with `settings` over `PAPER_SETTINGS` and generated images."""
    torchvision.datasets.CIFAR10 = GeneratedCIFAR
    semilearn.datasets.utils.base_dir = "."
    torch.backends.cudnn.benchmark = True
    # The setting `net: small_cnn` would turn a USB run into a managed run, so only that net's builder is passed.
    args = semilearn.get_config(PAPER_SETTINGS | NETS[net] | settings | ({} if net == "small_cnn" else {"net": net}))
    builder = (lambda num_classes, **_: small_cnn(num_classes)) if net == "small_cnn" else getattr(semilearn.nets, net)
    algorithm = semilearn.get_algorithm(args, builder, None, None)
    algorithm.model, algorithm.ema_model = (
        send_model_cuda(args, model) for model in (algorithm.model, algorithm.ema_model)
    )
    return algorithm


def time_steps(net: str, settings: dict[str, Any], seconds: float) -> Timing:
    """Train for `seconds`, and return the time per step (`ms`) and the peak memory (`gb`).

    A managed run also has `floor`, the result of `time_forward_backward`. A SimiS run also has `expansion`, the time of
    one expansion as a fraction of an epoch.
    """
    algorithm, timer = build_algorithm(net, settings), StepTimer(seconds, warmup_steps=30 if HAS_GPU else 1)
    algorithm.register_hook(timer)
    with contextlib.suppress(TimingFinished):
        algorithm.train()
    # The memory of USB's loader workers is excluded, which favors USB.
    resident_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = torch.cuda.max_memory_allocated() if HAS_GPU else resident_bytes
    timing = {"ms": timer.step_milliseconds, "gb": peak_bytes / 2**30}
    if "fast" in settings:
        timing["floor"] = time_forward_backward(algorithm, seconds / 2)
    if "SimiSHook" in algorithm.hooks_dict and net != "vit_small_patch2_32":
        start_time = read_synchronized_time()
        algorithm.call_hook("after_train_epoch", "SimiSHook")
        timing["expansion"] = 1000 * (read_synchronized_time() - start_time) / (STEPS_PER_EPOCH * timing["ms"])
    return timing


def time_forward_backward(algorithm: Any, seconds: float) -> float:
    """Return the milliseconds of the forward and backward passes alone, on one batch that is already on the device."""
    labeled, unlabeled = (next(iter(algorithm.loader_dict[name])) for name in ("train_lb", "train_ulb"))
    batch, timer = algorithm.process_batch(**labeled, **unlabeled), StepTimer(seconds, warmup_steps=0)
    with contextlib.suppress(TimingFinished):
        while True:
            timer.before_train_step(algorithm)
            algorithm.train_step(**batch)[0]["loss"].backward()
            algorithm.model.zero_grad()
    return timer.step_milliseconds


def time_views(settings: dict[str, Any]) -> Timing:
    """Return one thread's time for the views of a step: 64 weak labeled, and 128 weak and strong unlabeled."""
    torch.set_num_threads(1)
    loaders = build_algorithm("wrn_28_2", settings | {"num_workers": 0}).loader_dict
    batches = zip(loaders["train_lb"], loaders["train_ulb"], strict=True)
    durations = timeit.repeat(lambda: next(batches), timer=read_synchronized_time, number=16, repeat=3)
    return {"ms": 1000 * min(durations) / 16}


def run_in_temporary_directory(function: Callable[..., Timing], *arguments: object) -> Timing:
    """Call `function` with `arguments` in an empty working directory, with stdout redirected to stderr."""
    with tempfile.TemporaryDirectory() as path, contextlib.chdir(path), contextlib.redirect_stdout(sys.stderr):
        return function(*arguments)


def list_modes(method: str, includes_compiled: bool) -> dict[str, dict[str, bool]]:
    """Return the settings of each precision and compilation mode in which `method` is timed, by name."""
    modes = {"mixed precision": {"compile": False}}
    if method == "simis":
        modes["float32"] = {"compile": False, "amp": False}
    if includes_compiled:
        modes |= {f"{mode}, compiled": settings | {"compile": True} for mode, settings in modes.items()}
    return modes


def format_timings(usb_default: Timing, usb_tuned: Timing, managed: Timing) -> list[str]:
    """Return the table cells of the step times, the speed-ups and the peak memory."""
    milliseconds = (usb_default["ms"], usb_tuned["ms"], managed["ms"], managed["floor"])
    return [
        *(f"{value:.1f}" if value < 100 else f"{value:.0f}" for value in milliseconds),
        ", ".join(f"{timing['ms'] / managed['ms']:.1f}x" for timing in (usb_default, usb_tuned)),
        " / ".join(f"{timing['gb']:.1f}" for timing in (usb_default, usb_tuned, managed)),
    ]


def main(
    timings_path: Path,
    nets: str = ",".join(NETS),
    methods: str = ",".join(METHODS),
    seconds: float = 8,
    compiled: Annotated[str, typer.Option(help="The net:method pairs to also time compiled.")] = "wrn_28_2:simis",
) -> None:
    """Print a table of step times. TIMINGS_PATH is a JSON file that caches each timing."""
    timings = json.loads(timings_path.read_text()) if timings_path.exists() else {}

    def get_timing(function: Callable[..., Timing], *arguments: object) -> Timing:
        cache_key = json.dumps([function.__name__, *arguments])
        if cache_key not in timings:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                timings[cache_key] = pool.submit(run_in_temporary_directory, function, *arguments).result()
            timings_path.write_text(json.dumps(timings, indent=1))
        return timings[cache_key]

    rows, messages = [], []
    for net, method in product(nets.split(","), methods.split(",")):
        # USB has no SimiS, whose step is FixMatch's.
        base_settings = {key: value for key, value in METHODS[method].items() if key != "imb_algorithm"}
        usb_default = get_timing(time_steps, net, base_settings | USB_DEFAULT_SETTINGS, seconds)
        candidates = (get_timing(time_steps, net, base_settings | settings, seconds) for settings in USB_TUNED_SETTINGS)
        usb_tuned = min(candidates, key=lambda timing: timing["ms"])
        for mode, settings in list_modes(method, f"{net}:{method}" in compiled.split(",")).items():
            managed = get_timing(time_steps, net, METHODS[method] | settings | {"fast": True}, seconds)
            rows.append([f"`{net}`", f"`{method}`", mode, *format_timings(usb_default, usb_tuned, managed)])
            if fraction := managed.get("expansion"):
                messages.append(f"Expansion, {net} in {mode}: {fraction:.1%} of an epoch of {STEPS_PER_EPOCH:,} steps")
    usb_views, managed_views = get_timing(time_views, {}), get_timing(time_views, {"fast": True})
    messages.append(f"Views of one step: USB {usb_views['ms']:.1f} ms, usb-simis {managed_views['ms']:.1f} ms")
    help_runs = [measure_command([*USB_SIMIS, "--help"], stdout=subprocess.DEVNULL) for _ in range(5)]
    messages.append(f"--help: {min(usage.wall_seconds for usage in help_runs):.2f} s")
    print_table(["Net", "Method", "Ours in", "USB shipped", "USB best", "Ours", "Floor", "Speed-up", "Peak GB"], rows)
    print("", *messages, sep="\n")


if __name__ == "__main__":
    typer.run(main)
