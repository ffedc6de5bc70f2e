"""The color and affine augmentations in Listing 1 of FOC's supplement, with imgaug's parameter scales.

`images` are (N, 3, H, W) uint8, and `random_values` are (N, 9) uniform samples from [0, 1).
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from .device import copy_to_device

_FACTOR_RANGE = (0.6, 1.4)


def _scale_to_ranges(
    random_values: NDArray[np.float64], ranges: list[tuple[float, float]], device: torch.device
) -> Tensor:
    """Map column i of `random_values` to `ranges[i]`. The result has shape (len(ranges), N, 1, 1)."""
    low, high = np.array(ranges).T
    return copy_to_device((low + random_values[:, : len(ranges)] * (high - low)).T.astype(np.float32), device)[
        ..., None, None
    ]


def convert_to_hsv(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the hue, the saturation and the value of `images`, each (N, H, W) in [0, 1]."""
    red, green, blue = (images / 255).unbind(1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    green_or_blue_sector = torch.where(value == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sector = torch.where(value == red, green - blue, green_or_blue_sector) / chroma.clamp(min=1e-6)
    return _wrap_hue(sector / 6), chroma / value.clamp(min=1e-6), value


def convert_from_hsv(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    """Return (N, 3, H, W) RGB images in [0, 1] for (N, H, W) `hue`, taken modulo 1, `saturation` and `value`."""
    hue_distances = [(_wrap_hue(hue + 0.5 - primary / 3) - 0.5).abs_() for primary in range(3)]
    attenuation = torch.stack(hue_distances, dim=1).mul_(6).sub_(1).clamp_(0, 1)
    return attenuation.mul_(-saturation.clamp(0, 1)[:, None]).add_(1).mul_(value[:, None])


def _wrap_hue(hue: Tensor) -> Tensor:
    return hue - hue.floor()


def _apply_gamma(images: Tensor, gamma: Tensor) -> Tensor:
    # Unlike `pow`, these are vectorized, and their result does not depend on an image's index in the batch.
    return images.clamp_(1e-9, 1).log_().mul_(gamma[:, None]).exp_()


def jitter_color(images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
    """Apply `train_augment_mi`: a hue shift, a saturation shift and gamma. In imgaug, a hue of 255 is 360 degrees.

    `random_values` have a row for each of `images`.
    """
    ranges = [(-30 / 255, 30 / 255), (-100 / 255, 100 / 255), _FACTOR_RANGE]
    hue_shift, saturation_shift, gamma = _scale_to_ranges(random_values, ranges, images.device)
    hue, saturation, value = convert_to_hsv(images)
    colors = convert_from_hsv(hue + hue_shift, saturation + saturation_shift, value)
    return _apply_gamma(colors, gamma).mul_(255).round_().byte()


def jitter_affine(images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
    """Apply `train_aug_affine_cutout`: HSV scaling, gamma, a black cutout, rotation and shear.

    `random_values` have a row for each of `images`.
    """
    ranges = [
        (0.875, 1.125),
        _FACTOR_RANGE,
        _FACTOR_RANGE,
        _FACTOR_RANGE,
        (0.2, 0.7),
        (0, 1),
        (0, 1),
        (-20, 20),
        (-10, 10),
    ]
    parameters = _scale_to_ranges(random_values, ranges, images.device)
    hue_factor, saturation_factor, brightness, gamma, cutout_size, cutout_x, cutout_y, angle, shear = parameters
    hue, saturation, value = convert_to_hsv(images)
    colors = _apply_gamma(convert_from_hsv(hue * hue_factor, saturation * saturation_factor, value * brightness), gamma)

    y, x = ((torch.arange(size, device=images.device) + 0.5) / size for size in images.shape[2:])
    is_outside = ((y[:, None] - cutout_y).abs() > cutout_size / 2) | ((x - cutout_x).abs() > cutout_size / 2)
    x_angle, y_angle, zero = angle.deg2rad(), (angle + shear).deg2rad(), torch.zeros_like(angle)
    matrices = torch.cat([x_angle.cos(), -y_angle.sin(), zero, x_angle.sin(), y_angle.cos(), zero], 1).view(-1, 2, 3)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    return grid_sample(colors.mul_(is_outside[:, None]), grid, align_corners=False).mul_(255).round_().byte()
