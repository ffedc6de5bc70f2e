"""Augmented views of stored images. A view is a pure function of an image and its random values."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..settings.schema import Symmetry
from . import jitter, randaugment
from .device import copy_to_device
from .dihedral import FLIP, MIRROR, SYMMETRY_GROUPS, TRANSPOSE

Strength = Literal["unaugmented", "crop", "weak", "strong", "color", "affine"]

RANDOM_VALUE_COUNT = 3 + randaugment.RANDOM_VALUE_COUNT  # A shift in y and in x, and a dihedral transform, come first.
_NOISE_VECTOR_COUNT = 4096


@dataclass(frozen=True)
class View:
    """An augmentation pipeline, and the normalization that follows it.

    Attributes:
        strength: "unaugmented" does not augment. "crop" shifts, and "weak" also applies a dihedral transform. To
            "weak", "strong" adds RandAugment and Cutout, and "color" and "affine" each add one of FOC's augmentations.
        mean: The mean of each channel, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        padding: The maximum shift in pixels.
        symmetry: The group from which the dihedral transform is sampled.
    """

    strength: Strength
    mean: tuple[float, ...]
    std: tuple[float, ...]
    padding: int = 0
    symmetry: Symmetry = "none"

    def augment(self, images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
        """Map (N, H, W, 3) uint8 `images` to (N, 3, H, W), given (N, RANDOM_VALUE_COUNT) `random_values` in [0, 1)."""
        images = images.permute(0, 3, 1, 2)
        if self.strength != "unaugmented":
            images = self._apply_weak_augmentation(images, random_values[:, :3])
        if self.strength == "strong":
            images = randaugment.apply_randaugment(images, random_values[:, 3:])
        elif self.strength == "color":
            images = jitter.jitter_color(images, random_values[:, 3:])
        elif self.strength == "affine":
            images = jitter.jitter_affine(images, random_values[:, 3:])
        return images

    def normalize(self, images: Tensor) -> Tensor:
        """Convert (N, 3, H, W) `images` in [0, 255] to a net's float32 input."""
        std = np.array(self.std)
        terms = np.stack([1 / (255 * std), -np.array(self.mean) / std]).astype(np.float32)
        scale, shift = copy_to_device(terms.reshape(2, 3, 1, 1), images.device)
        return images.to(torch.float32, copy=True, memory_format=torch.contiguous_format).mul_(scale).add_(shift)

    def normalize_only(self, images: Tensor) -> Tensor:
        """Convert (N, H, W, 3) uint8 `images` to a net's input without augmentation, whatever the `strength`."""
        return self.normalize(images.permute(0, 3, 1, 2))

    def transform_batch(self, images: NDArray[np.uint8]) -> Tensor:
        """Augment and normalize (N, H, W, 3) `images` with torch's global generator, for third-party loaders."""
        image_count = 0 if self.strength == "unaugmented" else len(images)
        random_values = torch.rand(image_count, RANDOM_VALUE_COUNT, dtype=torch.double).numpy()
        return self.normalize(self.augment(torch.from_numpy(images), random_values))

    def __call__(self, image: Image.Image | NDArray[np.uint8]) -> Tensor:
        """Augment and normalize one PIL image or (H, W, 3) array, as a torchvision transform does."""
        return self.transform_batch(np.array(image)[None])[0]

    def _apply_weak_augmentation(self, images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
        """Apply reflection padding, a random crop and a random dihedral transform as one gather."""
        image_count, channels, height, width = images.shape
        shifts = (random_values[:, :2] * (2 * self.padding + 1)).astype(np.int64) - self.padding
        # A source pixel's flat index is the sum of one offset for the output's y and one for its x.
        y_offsets = _compute_reflected_indices(height, shifts[:, :1]) * width
        x_offsets = _compute_reflected_indices(width, shifts[:, 1:])
        group = np.array(SYMMETRY_GROUPS["none" if self.strength == "crop" else self.symmetry][::-1])
        transform_ids = group[(random_values[:, 2:] * len(group)).astype(np.int64)]
        if (transform_ids & TRANSPOSE).any():
            y_offsets, x_offsets = np.where(transform_ids & TRANSPOSE, [x_offsets, y_offsets], [y_offsets, x_offsets])
        y_offsets = np.where(transform_ids & FLIP, y_offsets[:, ::-1], y_offsets)
        x_offsets = np.where(transform_ids & MIRROR, x_offsets[:, ::-1], x_offsets)
        device = images.device
        source_indices = copy_to_device(y_offsets, device)[:, :, None] + copy_to_device(x_offsets, device)[:, None, :]
        pixels = images.flatten(2).gather(2, source_indices.view(image_count, 1, -1).expand(-1, channels, -1))
        return pixels.view(image_count, channels, height, width)


@dataclass(frozen=True)
class FeatureView(View):
    """A view of (N, V, D) cached features. "weak" samples one of the V transforms, and other strengths add noise."""

    def augment(self, images: Tensor, random_values: NDArray[np.float64]) -> Tensor:
        """Map the (N, V, D) features in `images` to (N, D), as `random_values` select. Unaugmented, it is the first."""
        if self.strength == "unaugmented":
            return images[:, 0]
        image_count, view_count, feature_dim = images.shape
        indices = (random_values[:, :2] * (view_count, _NOISE_VECTOR_COUNT)).astype(np.int64)
        view_indices, noise_indices = copy_to_device(indices, images.device).unbind(1)
        features = images[torch.arange(image_count, device=images.device), view_indices].float()
        if self.strength == "weak":
            return features
        noise = _build_noise_table(feature_dim, images.device)[noise_indices]
        return cast(Tensor, features + noise * features.norm(dim=1, keepdim=True))

    def normalize(self, images: Tensor) -> Tensor:
        """Convert the (N, D) features in `images` to float32."""
        return images.float()

    def normalize_only(self, images: Tensor) -> Tensor:
        """Return the untransformed view of the (N, V, D) features in `images`, in float32."""
        return images[:, 0].float()


@cache
def _build_noise_table(feature_dim: int, device: torch.device) -> Tensor:
    """Return vectors of norm about 0.5. They are constant, so that a view depends only on its random values."""
    noise = torch.randn(_NOISE_VECTOR_COUNT, feature_dim, generator=torch.Generator().manual_seed(0))
    return cast(Tensor, (noise * 0.5 / feature_dim**0.5).to(device))


def _compute_reflected_indices(size: int, shifts: NDArray[np.int64]) -> NDArray[np.int64]:
    return size - 1 - np.abs(size - 1 - np.abs(np.arange(size) + shifts))


def rotate_by_right_angles(images: Tensor, rotation_counts: Tensor) -> Tensor:
    """Rotate square `images[i]` counterclockwise by 90 * `rotation_counts[i]` degrees. Features are unchanged."""
    if images.ndim != 4:
        return images
    rotated = torch.stack([images.rot90(k, (2, 3)) for k in range(4)])
    return rotated[rotation_counts, torch.arange(len(images), device=images.device)]
