"""The EMA net's features and logits, for the methods that fit heads to them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .base import ManagedAlgorithm
from .data.labeled_set import build_unaugmented_loader, get_labels, get_original_dataset
from .net_setup import evaluation_mode
from .types import LabeledBatch

_MAX_LABELED_ITEMS, _MAX_UNLABELED_ITEMS = 10_000, 20_000


class EncodedItems(NamedTuple):
    """The net's (N, D) `features` and (N, K) `logits` for some items, and their `labels`. An unknown label is -1."""

    features: Tensor
    logits: Tensor
    labels: NDArray[np.int64]

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """The softmax of the logits."""
        return self.logits.softmax(1).cpu().numpy()

    @classmethod
    def concatenate(cls, chunks: Iterable[EncodedItems]) -> EncodedItems:
        """Return the items of all `chunks`, in order."""
        features, logits, labels = zip(*chunks, strict=True)
        return cls(torch.cat(features), torch.cat(logits), np.concatenate(labels))

    def cpu(self) -> EncodedItems:
        """Return a copy on the CPU."""
        return EncodedItems(self.features.cpu(), self.logits.cpu(), self.labels)


def encode_batches(
    algorithm: ManagedAlgorithm, loader: Iterable[LabeledBatch], dtype: torch.dtype | None = None
) -> Iterator[EncodedItems]:
    """Yield the outputs of the EMA net of `algorithm` for each batch of `loader`, computed in `dtype` if it is set."""
    net, device = algorithm.get_net(algorithm.ema_model), algorithm.get_device()
    compute_outputs = algorithm.output_cache.bind(net, device)
    dtype = None if algorithm.output_cache.is_enabled else dtype  # The cached outputs are those of the saved model.
    for batch in loader:
        with evaluation_mode(net), torch.autocast(device.type, dtype, enabled=dtype is not None):
            outputs = compute_outputs(batch)
        yield EncodedItems(outputs["feat"].float(), outputs["logits"].float(), np.asarray(batch["y_lb"], np.int64))


def encode_loaders(algorithm: ManagedAlgorithm, *loaders: Iterable[LabeledBatch]) -> EncodedItems:
    """Return the outputs of the EMA net of `algorithm` for every item of `loaders`."""
    return EncodedItems.concatenate(chunk for loader in loaders for chunk in encode_batches(algorithm, loader))


def encode_training_sample(algorithm: ManagedAlgorithm, includes_unlabeled: bool = True) -> EncodedItems:
    """Encode evenly spaced items of the original labeled set of `algorithm` and, if `includes_unlabeled`, the other."""
    labeled_set, loaders = get_original_dataset(algorithm.dataset_dict["train_lb"]), []
    if len(labeled_set):
        indices = select_evenly_spaced_indices(len(labeled_set), _MAX_LABELED_ITEMS)
        loaders.append(build_unaugmented_loader(algorithm, labeled_set, indices, get_labels(labeled_set)[indices]))
    if (includes_unlabeled or not loaders) and (unlabeled_set := algorithm.dataset_dict["train_ulb"]):
        indices = select_evenly_spaced_indices(len(unlabeled_set), _MAX_UNLABELED_ITEMS)
        loaders.append(build_unaugmented_loader(algorithm, unlabeled_set, indices, None))
    return encode_loaders(algorithm, *loaders)


def select_evenly_spaced_indices(item_count: int, max_count: int) -> NDArray[np.int64]:
    """Return at most `max_count` indices that cover `range(item_count)` evenly."""
    return np.linspace(0, item_count - 1, min(item_count, max_count)).round().astype(np.int64)
