"""USB's views for datasets of photographs, which crop a stored image that is larger than the net's input."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from .device import copy_to_device
from .transforms import View

_MIN_AREA_FRACTION, _MAX_ASPECT_RATIO = 0.08, 4 / 3
_DIGIT_BASE = 2**20  # Divides one random value into two: a float64 has 53 random bits.


@dataclass(frozen=True)
class CropView(View):
    """Crops `size` pixels: the center if "unaugmented", a random resized crop if "strong", and else a random one."""

    size: int = 224

    def augment(self, images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
        """Map (N, S, S, 3) uint8 `images` to (N, 3, `size`, `size`), as `View.augment` does with `random_values`."""
        return super().augment(self._crop_center(images) if self.strength == "unaugmented" else images, random_values)

    def normalize_only(self, images: Tensor) -> Tensor:
        """Convert the center of (N, S, S, 3) uint8 `images` to a net's input."""
        return super().normalize_only(self._crop_center(images))

    def _crop_center(self, images: Tensor) -> Tensor:
        crop = slice(start := (images.shape[1] - self.size) // 2, start + self.size)
        return images[:, crop, crop]

    def _apply_weak_augmentation(self, images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
        is_mirrored = (random_values[:, 2] < 0.5) & (self.strength != "crop")
        if self.strength == "strong":
            return _resize_boxes(images, sample_crop_boxes(random_values[:, :2]), is_mirrored, self.size)
        corners = (random_values[:, :2] * (images.shape[-1] - self.size + 1)).astype(np.int64)
        top, left = copy_to_device(corners, images.device).unbind(1)
        windows = images.unfold(2, self.size, 1).unfold(3, self.size, 1)
        crops = windows[torch.arange(len(images), device=images.device), :, top, left].contiguous()
        mirrored = copy_to_device(np.flatnonzero(is_mirrored), images.device)
        return crops.index_copy_(0, mirrored, crops.index_select(0, mirrored).flip(3))


def sample_crop_boxes(random_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Map (N, 2) uniform `random_values` to (N, 4) boxes (top, left, height, width) within the unit square.

    They are distributed as in torchvision's RandomResizedCrop, which rejects a box that does not fit.
    """
    ratio_values, area_values = random_values.T
    # The density of a log ratio is proportional to the range of the areas that fit, exp(-|log ratio|) - minimum.
    log_ratios = np.linspace(-math.log(_MAX_ASPECT_RATIO), math.log(_MAX_ASPECT_RATIO), 257)
    cumulative = np.cumsum(np.exp(-np.abs(log_ratios)) - _MIN_AREA_FRACTION)
    ratios = np.exp(np.interp(ratio_values * cumulative[-1], cumulative, log_ratios))
    areas = _MIN_AREA_FRACTION + area_values * (np.minimum(ratios, 1 / ratios) - _MIN_AREA_FRACTION)
    sides = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=1))
    return np.concatenate([(random_values * _DIGIT_BASE % 1) * (1 - sides), sides], axis=1)


def _resize_boxes(images: Tensor, boxes: NDArray[np.float64], is_mirrored: NDArray[np.bool_], size: int) -> Tensor:
    centers = (np.arange(size) + 0.5) / size
    y, x = (2 * (boxes[:, [axis]] + boxes[:, [2 + axis]] * centers) - 1 for axis in (0, 1))
    coordinates = np.stack([np.where(is_mirrored[:, None], x[:, ::-1], x), y]).astype(np.float32)
    grid_x, grid_y = copy_to_device(coordinates, images.device)
    grid = torch.stack(torch.broadcast_tensors(grid_x[:, None, :], grid_y[:, :, None]), dim=1).permute(0, 2, 3, 1)
    return grid_sample(images.float(), grid, padding_mode="border", align_corners=False).round_().byte()
