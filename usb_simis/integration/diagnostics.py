"""What `usb-simis doctor` shows: the installation, the registered names and the patches."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import semilearn
import torch
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS

from ..data.cache_directory import get_cache_directory
from ..errors import InputError
from ..nets.devices import has_bfloat16, select_device
from ..registry import DATASETS, NETS, USB_NETS
from ..settings.yaml_files import list_presets
from ..training.data import usb_datasets
from .patching import APPLIED_PATCHES

_PACKAGES = ("usb-simis", "semilearn", "torch", "torchvision", "timm")
_HOOK_PROBE = "import sys; sys.exit(not any(hasattr(finder, 'loads_usb_simis') for finder in sys.meta_path))"


def list_problems() -> Iterator[str]:
    """Yield each reason why USB would not find the plugin."""
    if subprocess.run([sys.executable, "-c", _HOOK_PROBE], check=False).returncode:
        yield "a new Python process does not load the plugin, so train.py will not know it; install usb-simis with pip"
    if "simis" not in IMB_ALGORITHMS:
        yield "USB does not know the plugin's methods; unset USB_SIMIS, or install usb-simis with pip"


def _describe_device() -> str:
    try:
        device = select_device()
    except InputError as error:
        return str(error)
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {os.process_cpu_count()} cores"
    return f"{name}, {'with' if has_bfloat16(device) else 'without'} bfloat16"


def describe_installation() -> Iterator[str]:
    """Yield the lines that describe the versions, the device, the names and the patches."""
    yield f"Python {platform.python_version()}, " + ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    yield f"USB: {Path(semilearn.__file__).parent}"
    yield f"Device: {_describe_device()}"
    yield f"Image cache: {get_cache_directory()}"
    names = {
        "algorithm": ALGORITHMS.keys(),
        "imb_algorithm": IMB_ALGORITHMS.keys(),
        "dataset": [*DATASETS, *usb_datasets.NAMES],
        "net": [*NETS, *USB_NETS, "timm/<name>"],
        "Presets": list_presets(),
    }
    for category, known_names in names.items():
        yield f"\n{category}: {', '.join(sorted(known_names))}"
    yield "\nPatches:"
    for name, reason in APPLIED_PATCHES.items():
        yield f"  {name}: {reason}"
