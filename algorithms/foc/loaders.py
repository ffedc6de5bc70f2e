"""FOC's loaders, over the image store or over any other dataset."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from usb_simis.augmentation.transforms import RANDOM_VALUE_COUNT, Strength
from usb_simis.data.dataset import ImageDataset
from usb_simis.training.base import ManagedAlgorithm
from usb_simis.training.data.loaders import SeededBatchSampler, build_item_loader
from usb_simis.training.types import Loader

from .triplets import Indices

# For each key of a step's batch, its segments: a view, and the indices of the items that get it.
type BatchPlan = dict[str, list[tuple[Strength, Indices]]]


def create_step_rng(algorithm: ManagedAlgorithm, step: int, stream: int) -> np.random.Generator:
    """Return the generator of this rank of `algorithm` for `step`. `stream` separates its uses."""
    return np.random.default_rng([algorithm.run_settings.seed, stream, step, algorithm.distributed_context.rank])


@dataclass(frozen=True)
class _PlannedSampler:
    plan_batch: Callable[[int], BatchPlan]
    steps: Callable[[], range]

    def __iter__(self) -> Iterator[list[int]]:
        for step in self.steps():
            segments = next(iter(self.plan_batch(step).values()))
            # An empty batch cannot be collated. The step takes only the items that it planned.
            yield np.concatenate([indices for _, indices in segments]).tolist() or [0]


@dataclass
class _PlannedLoader:
    dataset: ImageDataset
    algorithm: ManagedAlgorithm
    plan_batch: Callable[[int], BatchPlan]
    stream: int

    def __len__(self) -> int:
        return len(self.algorithm.list_remaining_steps())

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for step in self.algorithm.list_remaining_steps():
            rng = create_step_rng(self.algorithm, step, self.stream)
            yield {
                key: torch.cat(
                    [self._augment_images(strength, indices, rng) for strength, indices in segments if len(indices)]
                )
                for key, segments in self.plan_batch(step).items()
                if len(segments[0][1])
            }

    def _augment_images(self, strength: Strength, indices: Indices, rng: np.random.Generator) -> torch.Tensor:
        view, images = replace(self.dataset.transform, strength=strength), self.dataset.data
        pixels = images.store.take(images.indices[indices], self.algorithm.get_device())
        return view.normalize(view.augment(pixels, rng.random((len(indices), RANDOM_VALUE_COUNT))))


def build_planned_loader(
    algorithm: ManagedAlgorithm, template_loader: Loader, plan_batch: Callable[[int], BatchPlan], stream: int
) -> Loader:
    """Return a loader for `algorithm` of the dataset of `template_loader`, with the batches of `plan_batch`.

    `stream` seeds the views. A dataset that makes its own views keeps them.
    """
    if isinstance(dataset := template_loader.dataset, ImageDataset):
        return _PlannedLoader(dataset, algorithm, plan_batch, stream)
    key = algorithm.run_settings.seed, stream, algorithm.distributed_context.rank
    sampler = SeededBatchSampler(_PlannedSampler(plan_batch, algorithm.list_remaining_steps), key)
    return build_item_loader(dataset, template_loader, batch_sampler=sampler)
