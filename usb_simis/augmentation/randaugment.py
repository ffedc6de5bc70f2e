"""USB's RandAugment(3) and Cutout for a batch, with independent operations and magnitudes for each image.

Random values are sampled on the CPU, so grouping the images by operation never synchronizes with the device.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import operations
from .device import copy_to_device

_OPERATIONS_PER_IMAGE = 3
RANDOM_VALUE_COUNT = 2 * _OPERATIONS_PER_IMAGE + 3  # An operation and a magnitude each time, then Cutout's box.

# By RandAugment's names. The order determines which operation a random value selects.
MAGNITUDE_RANGES = {
    "autocontrast": (0, 1),
    "brightness": (0.05, 0.95),
    "color": (0.05, 0.95),
    "contrast": (0.05, 0.95),
    "equalize": (0, 1),
    "posterize": (4, 8),
    "sharpness": (0.05, 0.95),
    "solarize": (0, 256),
    "identity": (0, 1),
    "rotate": (-30, 30),
    "shear_x": (-0.3, 0.3),
    "shear_y": (-0.3, 0.3),
    "translate_x": (-0.3, 0.3),
    "translate_y": (-0.3, 0.3),
}
_COLOR_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "autocontrast": operations.apply_autocontrast,
    "brightness": operations.adjust_brightness,
    "color": operations.adjust_saturation,
    "contrast": operations.adjust_contrast,
    "equalize": operations.equalize_histogram,
    "posterize": operations.posterize_images,
    "sharpness": operations.adjust_sharpness,
    "solarize": operations.solarize_images,
}
OPERATION_NAMES = list(MAGNITUDE_RANGES)
IDENTITY_INDEX = OPERATION_NAMES.index("identity")  # Color operations precede it, and geometric ones follow it.
_MIN_MAGNITUDES, _MAX_MAGNITUDES = np.array(list(MAGNITUDE_RANGES.values())).T


def apply_randaugment(images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
    """Augment (N, 3, H, W) uint8 `images`, given (N, RANDOM_VALUE_COUNT) uniform `random_values` in [0, 1)."""
    operation_values = random_values[:, : 2 * _OPERATIONS_PER_IMAGE].T.reshape(_OPERATIONS_PER_IMAGE, 2, -1)
    for choices, fractions in operation_values:
        indices = (choices * len(OPERATION_NAMES)).astype(np.int64)
        magnitudes = _MIN_MAGNITUDES[indices] + (_MAX_MAGNITUDES - _MIN_MAGNITUDES)[indices] * fractions
        images = apply_operations(images, indices, magnitudes)
    boxes = compute_cutout_boxes(random_values[:, -3:], *images.shape[2:])
    return operations.apply_cutout(images, copy_to_device(boxes, images.device))


def apply_operations(images: Tensor, operation_indices: NDArray[np.int64], magnitudes: NDArray[np.float64]) -> Tensor:
    """Apply `OPERATION_NAMES[operation_indices[i]]` with `magnitudes[i]` to image i.

    Each color operation runs once, on all of its images. All geometric operations run as one affine transform.
    """
    order = np.argsort(operation_indices, kind="stable")
    group_sizes = np.bincount(np.minimum(operation_indices, IDENTITY_INDEX + 1), minlength=IDENTITY_INDEX + 2).tolist()
    permutation, inverse_permutation = copy_to_device(np.stack([order, np.argsort(order)]), images.device)
    *color_groups, identity_group, geometric_group = images.index_select(0, permutation).split(group_sizes)
    group_magnitudes = copy_to_device(magnitudes[order].astype(np.float32), images.device).split(group_sizes)
    groups = zip(OPERATION_NAMES, color_groups, group_magnitudes, strict=False)
    results = [_COLOR_OPERATIONS[name](group, values) for name, group, values in groups if len(group)]
    results.append(identity_group)
    if len(geometric_group):
        indices = order[-len(geometric_group) :]
        matrices = _build_affine_matrices(operation_indices[indices], magnitudes[indices], *images.shape[2:])
        results.append(operations.apply_affine_transform(geometric_group, copy_to_device(matrices, images.device)))
    return torch.cat(results).index_select(0, inverse_permutation)


def _build_affine_matrices(
    operation_indices: NDArray[np.int64], magnitudes: NDArray[np.float64], height: int, width: int
) -> NDArray[np.float32]:
    degrees, shear_x, shear_y, translate_x, translate_y = (
        magnitudes * (operation_indices == index) for index in range(IDENTITY_INDEX + 1, len(OPERATION_NAMES))
    )
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    center_x, center_y = width / 2, height / 2
    entries = [
        *(cos, shear_x - sin, center_x * (1 - cos) + center_y * sin + translate_x * width),
        *(shear_y + sin, cos, center_y * (1 - cos) - center_x * sin + translate_y * height),
    ]
    return np.stack(entries, axis=1).reshape(-1, 2, 3).astype(np.float32)


def compute_cutout_boxes(random_values: NDArray[np.float64], height: int, width: int) -> NDArray[np.int64]:
    """Map (N, 3) `random_values` to USB's (N, 4) squares in `height` x `width`, with sides up to `width` / 2."""
    side = random_values[:, :1] * width / 2
    extent = np.array([width, height])
    corner = np.maximum(0, extent + (1 - extent) * random_values[:, 1:] - side / 2).astype(np.int64)
    return np.concatenate([corner, (corner + side).astype(np.int64)], axis=1)
