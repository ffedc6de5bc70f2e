"""Lets USB, which is written for CUDA alone, train on a machine with no GPU."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from semilearn.core import AlgorithmBase
from semilearn.core.utils import misc
from torch import nn

from ..patching import patch_attribute, wrap_function


class CPUEvent:
    """Replaces torch.cuda.Event, as far as USB's timer uses it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.seconds = 0.0

    def record(self) -> None:
        """Record the current time."""
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: CPUEvent) -> float:
        """Return the milliseconds until `end`."""
        return 1000 * (end.seconds - self.seconds)


def _count_devices() -> int:
    """Return 1 to USB and its train.py, which start one process per GPU, and 0 to any other caller.

    train.py calls torch directly, so only the caller's frame identifies it.
    """
    caller = sys._getframe(1).f_globals
    return int(caller.get("__name__", "").startswith("semilearn.") or {"get_algorithm", "main_worker"} <= caller.keys())


def _send_model(args: Namespace, model: nn.Module, clip_batch: bool = True) -> nn.Module:
    if args.distributed and args.world_size > 1:
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
    return nn.DataParallel(model)  # It only forwards calls, and USB's methods read its `module`.


def apply_patches() -> None:
    """Replace USB's calls to CUDA."""
    # is_available() stays false: torch's optimizers would look for a driver.
    patch_attribute(torch.cuda, "device_count", _count_devices, "with no GPU, train.py starts no process and exits 0")
    patch_attribute(torch.Tensor, "cuda", lambda self, *_, **__: self, "USB sends every tensor to a GPU")
    patch_attribute(torch.cuda, "Event", CPUEvent, "USB times its steps on a GPU")
    patch_attribute(torch.cuda, "synchronize", lambda *_, **__: None, "USB waits for a GPU at each step")
    patch_attribute(torch.cuda, "set_device", lambda *_, **__: None, "USB's Trainer selects a GPU")
    patch_attribute(misc, "send_model_cuda", _send_model, "it refuses to run with no GPU")

    @wrap_function(torch.distributed, "init_process_group", "nccl needs a GPU, so gloo replaces it")
    def _(original: Callable[..., None], backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        original("gloo" if backend == "nccl" else backend, *args, **kwargs)

    @wrap_function(AlgorithmBase, "__init__", "TRAS and DebiasPL move tensors to a numbered GPU")
    def _(original: Callable[..., None], algorithm: AlgorithmBase, *args: Any, **kwargs: Any) -> None:
        original(algorithm, *args, **kwargs)
        algorithm.gpu = None
