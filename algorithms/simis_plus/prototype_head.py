"""Fits the head of `simis_plus`: the class means of the expanded set, blended with the net's logits and balanced."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usb_simis.extension import Method
from usb_simis.functional import expansion, priors, prototypes
from usb_simis.functional.expansion import EmbeddingSpace
from usb_simis.nets.predictor import PrototypeBlend
from usb_simis.training.data.labeled_set import Indices, LabeledSet, build_unaugmented_loader, get_original_dataset
from usb_simis.training.encoding import EncodedItems, encode_batches, select_evenly_spaced_indices
from usb_simis.training.hooks.evaluation import check_weights
from usb_simis.training.net_setup import select_training_dtype
from usb_simis.training.types import UsbDataset

from .settings import SimiSPlusSettings

_MIN_ITEMS_PER_CLASS = 50
_PRIOR_ITERATIONS = 3


class PrototypeHead(NamedTuple):
    """A fitted head. Checkpoints store it under these field names."""

    blend: dict[str, Tensor]  # The buffers of a PrototypeBlend.
    offset: Tensor
    log_shares: Tensor  # The log class prior of the unlabeled set.
    added: Tensor  # Indices into that set.
    labels: Tensor
    frozen_directions: Tensor | None  # The class means of the frozen model, if the run has one.

    def build_blend(self, device: torch.device) -> PrototypeBlend:
        """Return the head's prototypes as a module on `device`."""
        return PrototypeBlend(**self.blend).to(device)


def fit_head(algorithm: Method[SimiSPlusSettings], labeled_set: LabeledSet, max_items: int) -> PrototypeHead:
    """Fit a head for `algorithm` on about `max_items` unlabeled items of `labeled_set`, and as many labeled ones."""
    check_weights(algorithm)
    num_classes, context = algorithm.num_classes, algorithm.distributed_context
    items_per_class = max(max_items // num_classes, _MIN_ITEMS_PER_CLASS)
    indices_by_class = (np.flatnonzero(labeled_set.labels == label) for label in range(num_classes))
    labeled = np.concatenate([i[select_evenly_spaced_indices(len(i), items_per_class)] for i in indices_by_class])
    candidates = labeled_set.candidates
    unlabeled = candidates[select_evenly_spaced_indices(len(candidates), items_per_class * num_classes)]

    def encode_shard(dataset: UsbDataset, indices: Indices, labels: Indices | None) -> EncodedItems:
        loader = build_unaugmented_loader(algorithm, dataset, indices, labels)
        return EncodedItems.concatenate(
            encode_batches(algorithm, loader, select_training_dtype(algorithm.run_settings))
        ).cpu()

    context.broadcast_buffers(algorithm.model, algorithm.ema_model)
    original_set = get_original_dataset(labeled_set.loader.dataset)
    shards = context.map_shards(
        labeled, lambda indices: encode_shard(original_set, indices, labeled_set.labels[indices])
    )
    shards += context.map_shards(unlabeled, lambda indices: encode_shard(labeled_set.unlabeled_set, indices, None))
    store_indices = None
    if algorithm.run_settings.frozen_net:
        subsets = vars(original_set)["data"][labeled], vars(labeled_set.unlabeled_set)["data"][unlabeled]
        store_indices = np.concatenate([subset.indices for subset in subsets])
    head = context.broadcast_result(
        lambda: _fit_on_items(algorithm, EncodedItems.concatenate(shards), len(labeled), store_indices)
    )
    return head._replace(added=torch.from_numpy(unlabeled)[head.added])


def _fit_on_items(
    algorithm: Method[SimiSPlusSettings], items: EncodedItems, labeled_count: int, store_indices: Indices | None
) -> PrototypeHead:
    """The first `labeled_count` of `items` are labeled. `store_indices` locate the items for any `frozen_net`."""
    settings, num_classes, frozen = algorithm.settings, algorithm.num_classes, algorithm.run_data.frozen
    labels = torch.from_numpy(items.labels[:labeled_count])
    fitted = prototypes.fit_prototypes(items.features[:labeled_count, None], labels, num_classes)
    whitened = fitted.whiten(items.features)
    scale = expansion.compute_matching_scale(whitened @ fitted.directions.T, items.logits)
    net_weight = 1 if store_indices is None else 1 - (algorithm.run_settings.frozen_weight or 0)
    spaces = [EmbeddingSpace(whitened, net_weight * scale)]
    if frozen and store_indices is not None:
        spaces.append(
            EmbeddingSpace(frozen.prototypes.whiten(frozen.embedder(store_indices)), (1 - net_weight) * frozen.scale)
        )
    expanded = expansion.expand_labeled_set(spaces, labels, num_classes, settings.simis_share, settings.simis_repeat)

    net_cosines, *frozen_cosines = (
        space_scale * features @ means.T
        for (features, space_scale), means in zip(spaces, expanded.class_prototypes, strict=True)
    )
    logits = (net_weight * items.logits).lerp(net_cosines, settings.simis_plus_blend) + sum(frozen_cosines)
    offset = expansion.compute_balancing_offset(logits, expanded.memberships) * settings.simis_plus_even
    unlabeled_logits = logits[labeled_count:] + offset + algorithm.get_empty_class_mask()
    blend = fitted._replace(directions=scale * expanded.class_prototypes[0])._asdict()
    return PrototypeHead(
        blend | {"weight": torch.tensor(float(settings.simis_plus_blend))},
        offset / max(net_weight, 0.01),  # It is added to the net's logits, before the ensemble is formed.
        priors.estimate_class_prior(unlabeled_logits, smoothing=1, iteration_count=_PRIOR_ITERATIONS).log(),
        expanded.added_indices,
        expanded.labels,
        expanded.class_prototypes[1] if frozen_cosines else None,
    )
