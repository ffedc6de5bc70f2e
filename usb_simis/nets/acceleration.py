"""Runs any net in channels-last memory and mixed precision, and compiled, without changing its state dict."""

import ctypes
import platform
import shutil
import sysconfig
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from .weak_view import forward_with_detached_weak_view, list_batch_norms, list_foldable_layers
from .winograd import enable_winograd

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KNOWN_PACKAGES = ("torch.", "torchvision.", "timm.", "semilearn.", "usb_simis.")
_MIN_STEPS_TO_COMPILE = 20_000
_WEAK_SLICE_ATTRIBUTE = "usb_simis_weak_slice"


def _can_compile() -> bool:
    """torch.compile builds C++ against Python's headers, and Triton needs a recent GPU."""
    has_toolchain = shutil.which("g++") is not None and Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_toolchain and torch.cuda.get_device_capability() >= (7, 0)


def should_compile(steps: int, device: torch.device) -> bool:
    """Return whether compiling saves time over `steps` steps on `device`. On a CPU, convolutions dominate."""
    return steps >= _MIN_STEPS_TO_COMPILE and device.type == "cuda" and _can_compile()


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, after which every step faults in the same pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def accelerate_net(net: nn.Module, dtype: torch.dtype | None, compile_mode: str | None = None) -> nn.Module:
    """Accelerate `net`, which is already on its device, in place, and return it.

    Training uses `dtype`, if it is set, only within the net: losses, thresholds and evaluation stay in float32.
    `compile_mode` is a mode of `torch.compile`, or None.
    """
    is_channels_last = _supports_channels_last(net)
    device_type = next(net.parameters()).device.type
    net.__class__ = _build_accelerated_class(type(net), device_type, dtype, compile_mode, is_channels_last)
    for layer in net.modules():
        if is_channels_last and isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
            if device_type == "cpu" and not compile_mode:
                enable_winograd(layer)
    return net


def set_weak_view_slice(net: nn.Module, weak_slice: slice) -> None:
    """Make the accelerated `net` compute no gradients for `weak_slice` of a (labeled, weak, strong) batch."""
    vars(net)[_WEAK_SLICE_ATTRIBUTE] = weak_slice


def get_weak_view_slice(net: nn.Module, inputs: object) -> slice | None:
    """Return the slice of `inputs` for which `net` computes no gradients, or None if there is none."""
    weak_slice: slice | None = vars(net).get(_WEAK_SLICE_ATTRIBUTE)
    is_concatenated = (
        weak_slice and isinstance(inputs, Tensor) and len(inputs) == 2 * weak_slice.stop - weak_slice.start
    )
    return weak_slice if is_concatenated else None


def _supports_channels_last(net: nn.Module) -> bool:
    """`features.view(N, -1)`, which CRMatch's net and many users' nets call, fails in that memory format."""
    modules = {type(layer).__module__ for layer in net.modules()}
    return all(module.startswith(_KNOWN_PACKAGES) and "crmatch" not in module for module in modules)


def _build_accelerated_class(
    base: type[nn.Module], device_type: str, dtype: torch.dtype | None, compile_mode: str | None, is_channels_last: bool
) -> type[nn.Module]:
    """Return a subclass, since a wrapper would rename the weights and hide the attributes that USB's methods read."""

    def run_autocast(self: nn.Module, x: object, *args: object, **kwargs: object) -> object:
        with torch.autocast(device_type, dtype, enabled=dtype is not None):
            return base.forward(self, x, *args, **kwargs)

    run_training = torch.compile(run_autocast, mode=compile_mode, dynamic=False) if compile_mode else run_autocast

    def forward(self: nn.Module, x: Tensor, *args: object, **kwargs: object) -> object:
        if is_channels_last and isinstance(x, Tensor) and x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        if not self.training:
            return base.forward(self, x, *args, **kwargs)
        if weak_slice := get_weak_view_slice(self, x):
            return forward_with_detached_weak_view(
                lambda inputs: cast(dict[str, Tensor], _convert_to_float32(run_training(self, inputs))),
                list_batch_norms(self),
                x,
                weak_slice,
                list_foldable_layers(self) if device_type == "cpu" and not compile_mode else [],
            )
        return _convert_to_float32(run_training(self, x, *args, **kwargs))

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def _convert_to_float32(output: object) -> object:
    if isinstance(output, dict):
        return {key: _convert_to_float32(value) for key, value in output.items()}
    # A copy, because a CUDA graph overwrites its outputs at its next replay.
    return output.to(torch.float32, copy=True) if isinstance(output, Tensor) and output.is_floating_point() else output
