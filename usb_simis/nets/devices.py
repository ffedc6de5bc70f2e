"""Selects the device for training and prediction, and describes its capabilities."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from ..errors import InputError
from ..scoped_patch import patch_temporarily
from ..settings.schema import DeviceName

_CPU_REMEDY = "set device=cpu to use the CPU"


def select_device(name: DeviceName = "auto", gpu: int | None = None) -> torch.device:
    """Return the device `name`. `auto` is a CUDA GPU if there is one, and otherwise the CPU.

    `gpu` is the index of a CUDA GPU, or None for the current one. Raises InputError if the device is unusable.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device_type = "mps" if name == "mps" else "cuda"
    if not torch.get_device_module(device_type).is_available():
        raise InputError(f"device={name}: torch {torch.__version__} finds no such device; {_CPU_REMEDY}")
    if device_type == "mps":
        return torch.device("mps", 0)
    index = torch.cuda.current_device() if gpu is None else gpu
    if index >= (gpu_count := torch.cuda.device_count()):
        raise InputError(f"gpu={index}: the GPUs of this machine have the indices 0 to {gpu_count - 1}")
    _check_kernels(index)
    return torch.device("cuda", index)


@cache
def _check_kernels(index: int) -> None:
    """A binary runs on later GPUs of its major version, and PTX code on every later GPU. Nothing is allocated."""
    major, minor = torch.cuda.get_device_capability(index)
    targets = [target.rstrip("af").partition("_") for target in torch.cuda.get_arch_list()]
    versions = [(kind, int(number)) for kind, _, number in targets if kind in ("sm", "compute")]  # None under ROCm.
    if versions and not any(
        version <= 10 * major + minor and (kind == "compute" or version // 10 == major) for kind, version in versions
    ):
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, whose compute "
            f"capability is {major}.{minor}. Install a build of torch that supports it, or {_CPU_REMEDY}"
        )


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def select_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that `amp` computes in on `device`."""
    return torch.float16 if device.type == "cuda" and not has_bfloat16(device) else torch.bfloat16


def redirect_cuda_calls(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which `Tensor.cuda`, which USB calls on every tensor, moves to `device`."""
    if device.type == "cuda":
        return nullcontext()
    return patch_temporarily(Tensor, cuda=lambda tensor, *_, **__: tensor.to(device))
