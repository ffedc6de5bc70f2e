"""Stateless loaders: the indices and views of a batch are a pure function of the seed, the step and the rank."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from ..augmentation.device import copy_to_device
from ..augmentation.transforms import RANDOM_VALUE_COUNT
from .dataset import Batch, ImageDataset

# The images of several steps are augmented at once, which amortizes the launch cost of each operation. Results do not
# depend on these sizes: a CPU is fastest within its cache, and a GPU with few, large kernels.
_PIXELS_PER_CHUNK = {"cpu": 2**19, "cuda": 2**23, "mps": 2**21}
_PERMUTATION_SEED_TAG, _AUGMENTATION_SEED_TAG = range(2)


@lru_cache(maxsize=8)
def _generate_permutation(size: int, seed: int, stream: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, stream, epoch, _PERMUTATION_SEED_TAG]).permutation(size)


@dataclass(frozen=True)
class StepSampler[DatasetT: Sized]:
    """A batch sampler that concatenates one permutation per epoch, and divides the result among steps and ranks.

    Attributes:
        dataset: The dataset, of which only the current length is used.
        batch_size: The number of indices per step and rank.
        steps: Returns the steps that the next iteration covers.
        seed: The run's seed.
        stream: An identifier that makes the labeled and unlabeled samplers independent.
        rank: The rank of this process.
        world_size: The number of processes.
    """

    dataset: DatasetT
    batch_size: int
    steps: Callable[[], range]
    seed: int
    stream: int
    rank: int = 0
    world_size: int = 1

    def sample_indices(self, step: int) -> NDArray[np.int64]:
        """Return the (batch_size,) dataset indices of this rank at `step`."""
        size, start = len(self.dataset), (step * self.world_size + self.rank) * self.batch_size
        stop, chunks = start + self.batch_size, []
        for epoch in range(start // size, (stop - 1) // size + 1):
            permutation = _generate_permutation(size, self.seed, self.stream, epoch)
            chunks.append(permutation[max(0, start - epoch * size) : stop - epoch * size])
        return np.concatenate(chunks)

    def sample_random_values(self, step: int, value_count: int) -> NDArray[np.float64]:
        """Return (batch_size, `value_count`) uniform values in [0, 1) for the augmentation of this rank at `step`."""
        rng = np.random.default_rng([self.seed, self.stream, step, _AUGMENTATION_SEED_TAG, self.rank])
        return rng.random((self.batch_size, value_count))

    def __iter__(self) -> Iterator[list[int]]:
        return (self.sample_indices(step).tolist() for step in self.steps())

    def __len__(self) -> int:
        return len(self.steps())


class StepLoader:
    """Yields a training batch for each step of `sampler`, augmented on the device that `get_device` returns."""

    def __init__(self, sampler: StepSampler[ImageDataset], get_device: Callable[[], torch.device]) -> None:
        self.sampler, self.dataset, self.get_device = sampler, sampler.dataset, get_device

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Batch]:
        steps, device = self.sampler.steps(), self.get_device()
        height, width = self.dataset.data.store.item_shape[:2]
        steps_per_chunk = max(1, _PIXELS_PER_CHUNK[device.type] // (self.sampler.batch_size * height * width))
        for start in range(0, len(steps), steps_per_chunk):
            yield from self._generate_batches(steps[start : start + steps_per_chunk], device)

    def _generate_batches(self, steps: range, device: torch.device) -> Iterator[Batch]:
        dataset, views, batch_size = self.dataset, self.dataset.get_views(), self.sampler.batch_size
        indices = np.concatenate([self.sampler.sample_indices(step) for step in steps])
        value_count = len(views) * RANDOM_VALUE_COUNT + 1  # The last value selects the rotation.
        random_values = np.concatenate([self.sampler.sample_random_values(step, value_count) for step in steps])
        pixels = dataset.data.store.take(dataset.data.indices[indices], device)
        augmented = {}
        for view_index, (key, view) in enumerate(views.items()):
            view_values = random_values[:, view_index * RANDOM_VALUE_COUNT : (view_index + 1) * RANDOM_VALUE_COUNT]
            augmented[key] = torch.split(view.augment(pixels, view_values), batch_size)
        # Indices, labels and rotations are stacked, so that one transfer copies them to the device.
        metadata = np.stack([indices, np.asarray(dataset.targets)[indices], 4 * random_values[:, -1]]).astype(np.int64)
        batch_metadata = torch.split(copy_to_device(metadata, device), batch_size, dim=1)
        for step_index, (batch_indices, labels, rotations) in enumerate(batch_metadata):
            images = {key: view.normalize(augmented[key][step_index]) for key, view in views.items()}
            yield dataset.build_batch(batch_indices, labels, rotations, images)


class SequentialLoader:
    """Yields `dataset` in order and unaugmented, in batches of `batch_size` on the device that `get_device` returns.

    A batch has the keys `x_lb`, `y_lb` and `row`, which is the index of each image in the store.
    """

    def __init__(self, dataset: ImageDataset, batch_size: int, get_device: Callable[[], torch.device]) -> None:
        self.dataset, self.batch_size, self.get_device = dataset, batch_size, get_device

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        subset, targets = self.dataset.data, torch.as_tensor(self.dataset.targets)
        for start in range(0, len(subset), self.batch_size):
            batch_slice = slice(start, start + self.batch_size)
            store_indices = subset.indices[batch_slice]
            images = self.dataset.transform.normalize_only(subset.store.take(store_indices, self.get_device()))
            yield {"x_lb": images, "y_lb": targets[batch_slice], "row": torch.from_numpy(store_indices)}
