"""Reads and expands the labeled set of any loader: the batched ones, USB's image, text and audio ones, or a user's."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TypeIs

import numpy as np
import torch
from numpy.typing import NDArray
from semilearn.core import AlgorithmBase
from semilearn.datasets import DistributedSampler
from torch.utils.data import RandomSampler, SequentialSampler, Subset
from torchvision.transforms import Compose

from ...data.dataset import ImageDataset
from ...data.lazy_store import LazyStore
from ...data.loaders import SequentialLoader, StepSampler
from ...data.store import StoreSubset
from ...errors import InputError
from ...settings.traits import DEFAULT_DATASET_ALG
from ..types import ArrayDataset, Loader, UsbDataset
from .loaders import build_item_loader

type Indices = NDArray[np.int64]
type Items = Sequence[object] | NDArray[np.generic] | StoreSubset | torch.Tensor

_ORIGINAL_ITEMS_ATTRIBUTE = "usb_simis_original_items"


def get_labels(dataset: UsbDataset) -> Indices:
    """Return the label of each item of `dataset`, from its `targets` if it has them."""
    targets = getattr(dataset, "targets", None)
    if targets is None or len(targets) != len(dataset):
        targets = [int(dataset[index]["y_lb"]) for index in range(len(dataset))]
    return np.asarray(targets, dtype=np.int64)


def count_labels(dataset: UsbDataset, num_classes: int) -> list[int]:
    """Return the size of each of `num_classes` classes in `dataset`."""
    labels = get_labels(dataset)
    if not ((labels >= 0) & (labels < num_classes)).all():
        raise InputError(f"num_classes is {num_classes}, so the labeled set needs labels from 0 to {num_classes - 1}")
    return [int(count) for count in np.bincount(labels, minlength=num_classes)]


def _is_array_dataset(dataset: UsbDataset) -> TypeIs[ArrayDataset]:
    has_attributes = all(hasattr(dataset, name) for name in ("data", "targets", "is_ulb"))
    return has_attributes and len(getattr(dataset, "data", ())) == len(dataset)


def _compute_digest(item: object) -> bytes:
    values = np.asarray(item)
    content = ascii(values.tolist()).encode() if values.dtype.kind in "OU" else values.tobytes()
    return hashlib.sha256(content).digest()


def _compute_digests(items: Iterable[object]) -> list[bytes]:
    """A file that has not been decoded is identified by its path."""
    if isinstance(items, StoreSubset) and isinstance(items.store, LazyStore):
        items = [items.store.paths[index] for index in items.indices]
    return list(map(_compute_digest, items))


def compute_item_digests(dataset: UsbDataset | None) -> Sequence[bytes | int]:
    """Return values that change with the items of `dataset`: their digests or, if it hides them, its length."""
    if dataset is not None and _is_array_dataset(dataset):
        return _compute_digests(dataset.data)
    return [len(dataset or ())]


class _ExpandedDataset:
    """A user's `labeled_set`, followed by the weak views of `added` items of `unlabeled_set`, repeated in `order`."""

    def __init__(
        self,
        labeled_set: UsbDataset | None,
        unlabeled_set: UsbDataset,
        added: Indices,
        order: Indices,
        targets: Indices,
    ) -> None:
        self.labeled_set, self.unlabeled_set = labeled_set, unlabeled_set
        self.added, self.order, self.targets = added, order, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> dict[str, object]:
        item, labeled_count = int(self.order[index]), len(self.labeled_set or ())
        if self.labeled_set is not None and item < labeled_count:
            inputs = self.labeled_set[item]["x_lb"]
        else:
            inputs = self.unlabeled_set[int(self.added[item - labeled_count])]["x_ulb_w"]
        return {"idx_lb": index, "x_lb": inputs, "y_lb": int(self.targets[index])}


class LabeledSet(ABC):
    """The labeled set that `loader` serves, to which items of `unlabeled_set` can be added.

    Attributes:
        labels: The labels of the original items.
        candidates: The indices of the unlabeled items that may be added.
    """

    def __init__(self, loader: Loader, unlabeled_set: UsbDataset) -> None:
        self.loader, self.unlabeled_set = loader, unlabeled_set
        self.labels, self.candidates = get_labels(loader.dataset), np.arange(len(unlabeled_set))

    def get_hidden_labels(self) -> Indices:
        """Return the unlabeled set's true labels, or -1. They are for reports only."""
        targets = getattr(self.unlabeled_set, "targets", None)
        return np.full(len(self.unlabeled_set), -1) if targets is None else np.asarray(targets, dtype=np.int64)

    def set_added_items(self, indices: Indices, labels: Indices, repeat_counts: Indices) -> None:
        """Replace the added items by the unlabeled ones at `indices`, with `labels`.

        `repeat_counts` says how often each original item, and then each added one, occurs in the set.
        """
        items = np.arange(len(repeat_counts))
        order = np.concatenate([items, np.repeat(items, repeat_counts - 1)])
        _set_dataset(self.loader, self._build_dataset(indices, order, np.concatenate([self.labels, labels])[order]))

    @abstractmethod
    def _build_dataset(self, added: Indices, order: Indices, targets: Indices) -> UsbDataset: ...


class _InPlaceLabeledSet(LabeledSet):
    """Changes the dataset's own arrays, which USB's methods also read."""

    def __init__(self, loader: Loader, unlabeled_set: ArrayDataset) -> None:
        super().__init__(loader, unlabeled_set)
        self.items, self.unlabeled_items = loader.dataset.data, unlabeled_set.data
        setattr(loader.dataset, _ORIGINAL_ITEMS_ATTRIBUTE, (self.items, loader.dataset.targets))
        labeled_digests = set(_compute_digests(self.items))
        self.candidates = np.flatnonzero(
            [digest not in labeled_digests for digest in _compute_digests(unlabeled_set.data)]
        )

    def _build_dataset(self, added: Indices, order: Indices, targets: Indices) -> UsbDataset:
        dataset: ArrayDataset = self.loader.dataset
        chunks = self.items, _take_items(self.unlabeled_items, added)
        are_arrays = all(isinstance(chunk, np.ndarray | StoreSubset) for chunk in chunks)
        items: Items = np.concatenate(chunks) if are_arrays else [*chunks[0], *chunks[1]]  # type: ignore[arg-type, type-var]
        dataset.data, dataset.targets = _take_items(items, order), targets
        return dataset


class _WrappingLabeledSet(LabeledSet):
    def _build_dataset(self, added: Indices, order: Indices, targets: Indices) -> UsbDataset:
        return _ExpandedDataset(get_original_dataset(self.loader.dataset), self.unlabeled_set, added, order, targets)


def open_labeled_set(loader: Loader, unlabeled_set: UsbDataset) -> LabeledSet:
    """Return the labeled set of `loader` in its original state, ready to take items of `unlabeled_set`."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler or loader, "sampler", batch_sampler)
    if type(sampler) not in (StepSampler, DistributedSampler, RandomSampler, SequentialSampler):
        raise InputError(
            f"SimiS expands the labeled set, and its loader's {type(sampler).__name__} would never draw the new items. "
            "Make the loader with get_data_loader, or with shuffle=True"
        )
    remove_added_items(loader)
    if _is_array_dataset(loader.dataset) and _is_array_dataset(unlabeled_set):
        return _InPlaceLabeledSet(loader, unlabeled_set)
    return _WrappingLabeledSet(loader, unlabeled_set)


def remove_added_items(loader: Loader) -> None:
    """Remove what an earlier run added to the dataset of `loader`, so that no pseudo-label is taken for a label."""
    dataset = loader.dataset
    if isinstance(dataset, _ExpandedDataset):
        _set_dataset(loader, get_original_dataset(dataset))
    elif hasattr(dataset, _ORIGINAL_ITEMS_ATTRIBUTE):
        dataset.data, dataset.targets = vars(dataset).pop(_ORIGINAL_ITEMS_ATTRIBUTE)
        _set_dataset(loader, dataset)


def get_original_dataset(dataset: UsbDataset) -> UsbDataset:
    """Return the labeled set `dataset` without the added items, and leave `dataset` unchanged."""
    if isinstance(dataset, _ExpandedDataset) and dataset.labeled_set is not None:
        return dataset.labeled_set
    if hasattr(dataset, _ORIGINAL_ITEMS_ATTRIBUTE) and _is_array_dataset(dataset):
        dataset = copy.copy(dataset)
        dataset.data, dataset.targets = getattr(dataset, _ORIGINAL_ITEMS_ATTRIBUTE)
    return dataset


def _set_dataset(loader: Loader, dataset: UsbDataset) -> None:
    if dataset is not loader.dataset:
        vars(loader)["dataset"] = dataset  # A DataLoader rejects plain assignment.
        sampler = vars(loader)["sampler"]
        vars(sampler).update(dict.fromkeys(vars(sampler).keys() & {"dataset", "data_source"}, dataset))
    if getattr(loader, "persistent_workers", False):
        vars(loader)["_iterator"] = None  # Its workers have the previous dataset.


def _take_items(items: Items, indices: Indices) -> Items:
    return items[indices] if isinstance(items, np.ndarray | StoreSubset | torch.Tensor) else [items[i] for i in indices]


def build_unaugmented_loader(
    algorithm: AlgorithmBase, dataset: UsbDataset, indices: Indices, labels: Indices | None
) -> Loader:
    """Return a loader of the items at `indices` of a training `dataset` of `algorithm`, unaugmented if possible.

    `labels` are those items' labels, or None for the unlabeled set.
    """
    targets = np.full(len(indices), -1) if labels is None else labels
    if _is_array_dataset(dataset):
        dataset = _copy_without_augmentation(dataset, getattr(algorithm.loader_dict.get("eval"), "dataset", None))
        dataset.data, dataset.targets = _take_items(dataset.data, indices), targets
    elif labels is None:
        dataset = _ExpandedDataset(None, dataset, indices, np.arange(len(indices)), targets)
    else:
        dataset = Subset(dataset, indices.tolist())  # type: ignore[arg-type]
    return build_sequential_loader(algorithm, dataset)


def _copy_without_augmentation(dataset: ArrayDataset, evaluation_set: object) -> ArrayDataset:
    dataset = copy.copy(dataset)
    vars(dataset).update(is_ulb=False, alg=DEFAULT_DATASET_ALG, is_train=False)
    if (transform := getattr(evaluation_set, "transform", None)) is not None:
        dataset.transform = transform
    elif isinstance(dataset.transform, Compose):
        steps = dataset.transform.transforms
        dataset.transform = Compose([step for step in steps if not type(step).__name__.startswith("Rand")])
    return dataset


def build_sequential_loader(algorithm: AlgorithmBase, dataset: UsbDataset) -> Loader:
    """Return a loader of each item of `dataset` in order, collated as the labeled loader of `algorithm` does it."""
    batch_size = algorithm.args.eval_batch_size
    if isinstance(dataset, ImageDataset):
        return SequentialLoader(dataset, batch_size, lambda: next(algorithm.model.parameters()).device)
    return build_item_loader(dataset, algorithm.loader_dict["train_lb"], batch_size=batch_size)
