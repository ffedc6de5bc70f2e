"""A bilinear resize whose result is bit-identical in any batch, on any device and in ONNX."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Sums of uint8 values times multiples of 1/4096 are exact in float32, in whatever order they are added.
_WEIGHT_DENOMINATOR = 4096


@cache
def _compute_filter_weights(size: int, new_size: int) -> NDArray[np.float32]:
    """Return the (`new_size`, `size`) weights of a triangle filter, which is widened for downsampling."""
    scale = size / new_size
    distances = (np.arange(new_size)[:, None] + 0.5) * scale - (np.arange(size) + 0.5)
    weights = np.maximum(0, 1 - np.abs(distances) / max(scale, 1))
    numerators = np.round(weights / weights.sum(1, keepdims=True) * _WEIGHT_DENOMINATOR)
    return (numerators / _WEIGHT_DENOMINATOR).astype(np.float32)


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize (N, 3, S, S) `images` in [0, 255] to (N, 3, `size`, `size`). The result is integer-valued float32."""
    images = images.float()
    if images.shape[-1] == size:
        return images
    weights = torch.from_numpy(_compute_filter_weights(int(images.shape[-1]), size)).to(images.device)
    return (weights @ (images @ weights.T).round()).round().clamp(max=255)


def resize_pixels(pixels: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Resize (N, S, S, 3) `pixels` to (N, `size`, `size`, 3), as `resize_images` does."""
    resized = resize_images(torch.from_numpy(pixels).permute(0, 3, 1, 2), size)
    return resized.byte().permute(0, 2, 3, 1).numpy()
