"""Asynchronous copies to the training device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def copy_to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without synchronizing. On the CPU, the two share memory."""
    tensor = torch.from_numpy(array)
    # A copy to a GPU is asynchronous only from pinned memory.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
