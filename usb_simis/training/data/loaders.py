"""A managed run's loaders. Those of datasets that augment one item at a time resume as exactly as the batched ones."""

import multiprocessing
import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from semilearn.datasets import get_collactor
from torch.utils.data import DataLoader

from ...data.dataset import ImageDataset
from ...data.loaders import SequentialLoader, StepLoader, StepSampler
from ...distributed import DistributedContext
from ..signals import ignore_worker_signals
from ..types import Loader, UsbDataset


class _BatchSampler(Protocol):
    @property
    def steps(self) -> Callable[[], range]: ...
    def __iter__(self) -> Iterator[list[int]]: ...


@dataclass(frozen=True)
class _SeededBatch:
    """Iterating it seeds the process that makes the views, whichever worker that is."""

    indices: list[int]
    seed: int

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.default_generator.manual_seed(self.seed)
        return iter(self.indices)


@dataclass(frozen=True)
class SeededBatchSampler:
    """Gives each step's batch of `sampler` its own seed. `key` separates the runs, the loaders and the ranks."""

    sampler: _BatchSampler
    key: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.sampler.steps())

    def __iter__(self) -> Iterator[_SeededBatch]:
        for step, indices in zip(self.sampler.steps(), self.sampler, strict=True):
            yield _SeededBatch(indices, int(np.random.SeedSequence([*self.key, step]).generate_state(1)[0]))


def use_forked_workers[T](loader: DataLoader[T]) -> DataLoader[T]:
    """Make `loader` fork. Under Linux's default, each worker would run the user's script again at every epoch."""
    default_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if default_method == "forkserver" and loader.num_workers and loader.multiprocessing_context is None:
        loader.multiprocessing_context = "fork"
    return loader


def build_item_loader(dataset: UsbDataset, template_loader: Loader | None = None, **options: object) -> Loader:
    """Return a DataLoader of `dataset` with `options`, and with the workers and collation of any `template_loader`."""
    if template_loader is not None:
        options |= {
            name: getattr(template_loader, name) for name in ("num_workers", "multiprocessing_context", "collate_fn")
        }
    # Without its own generator, each pass would advance the one that dropout uses.
    options |= {"generator": torch.Generator(), "worker_init_fn": ignore_worker_signals}
    return use_forked_workers(DataLoader(dataset, **options))  # type: ignore[arg-type]


def build_training_loader(
    dataset: UsbDataset, is_unlabeled: bool, args: Namespace, context: DistributedContext, steps: Callable[[], range]
) -> Loader:
    """Return the loader of a training `dataset` for the rank of `context`. Each pass covers what `steps` returns.

    `is_unlabeled` selects the batch size and the worker count of USB's `args`.
    """
    key, batch_size = (
        (args.seed, int(is_unlabeled), context.rank),
        args.batch_size * (args.uratio if is_unlabeled else 1),
    )
    if isinstance(dataset, ImageDataset):
        return StepLoader(StepSampler(dataset, batch_size, steps, *key, context.world_size), lambda: context.device)
    sampler = StepSampler(dataset, batch_size, steps, *key, context.world_size)
    worker_count = (1 + is_unlabeled) * args.num_workers
    return _build_usb_loader(dataset, args, batch_sampler=SeededBatchSampler(sampler, key), num_workers=worker_count)


def build_evaluation_loader(dataset: UsbDataset, args: Namespace, context: DistributedContext) -> Loader:
    """Return a loader of each item of `dataset` in order, sized by USB's `args`, for the device of `context`."""
    if isinstance(dataset, ImageDataset):
        return SequentialLoader(dataset, args.eval_batch_size, lambda: context.device)
    return _build_usb_loader(dataset, args, batch_size=args.eval_batch_size, num_workers=args.num_workers)


def _build_usb_loader(dataset: UsbDataset, args: Namespace, **options: object) -> Loader:
    collate = get_collactor(args, args.net)
    return build_item_loader(dataset, None, collate_fn=collate, pin_memory=args.gpu is not None, **options)
