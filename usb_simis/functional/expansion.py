"""The prototype head and the soft targets of `simis_plus`, for N labeled images, M unlabeled ones and K classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from . import selection
from .priors import compute_empty_class_mask, estimate_class_prior

_EXPANSION_ITERATIONS = 3
_BALANCING_ITERATIONS = 10


class EmbeddingSpace(NamedTuple):
    """One net's embeddings of the images."""

    features: Tensor  # (N + M, D) unit vectors, the labeled ones first.
    scale: float  # The factor from cosines to logits.


class Expansion(NamedTuple):
    """The unlabeled images that are added to the labeled set, and the class prototypes that result."""

    added_indices: Tensor  # Indices into the M unlabeled images.
    labels: Tensor  # Their pseudo-labels.
    class_prototypes: list[Tensor]  # For each space, the (K, D) normalized class means of the expanded set.
    memberships: Tensor  # (N + M, K): each image's one-hot label, or its predicted probabilities.


def expand_labeled_set(
    spaces: Sequence[EmbeddingSpace], labels: Tensor, num_classes: int, fraction: float, repeat_count: int
) -> Expansion:
    """Alternate between pseudo-labeling with the class means, and recomputing those from the expanded set.

    Args:
        spaces: The embeddings. Their logits are summed.
        labels: (N,) labels.
        num_classes: K.
        fraction: The fraction of each class's predictions to add, the most confident first.
        repeat_count: The weight of a labeled image in a class mean. A pseudo-labeled one has weight 1.
    """
    labeled_count = len(labels)
    empty_class_mask = compute_empty_class_mask(labels.bincount(minlength=num_classes))
    labeled_sums = [
        repeat_count
        * features.new_zeros(num_classes, features.shape[1]).index_add_(0, labels, features[:labeled_count])
        for features, _ in spaces
    ]
    class_prototypes = [normalize(sums) for sums in labeled_sums]
    for _ in range(_EXPANSION_ITERATIONS):
        logits = empty_class_mask + sum(
            space.scale * space.features[labeled_count:] @ means.T
            for space, means in zip(spaces, class_prototypes, strict=True)
        )
        logits = logits + estimate_class_prior(logits, smoothing=1, iteration_count=1).log()
        log_confidences, predictions = logits.log_softmax(1).max(1)
        quotas = selection.compute_fractional_quotas(predictions.bincount(minlength=num_classes).tolist(), fraction)
        added_indices = selection.select_by_quota(predictions, log_confidences, quotas)
        class_prototypes = [
            normalize(sums.index_add(0, predictions[added_indices], space.features[labeled_count + added_indices]))
            for space, sums in zip(spaces, labeled_sums, strict=True)
        ]
    memberships = torch.cat([one_hot(labels, num_classes), logits.softmax(1)])
    return Expansion(added_indices, predictions[added_indices], class_prototypes, memberships)


def compute_matching_scale(cosines: Tensor, logits: Tensor) -> float:
    """Return the factor that gives `cosines` the same mean standard deviation over classes as `logits`."""
    return float(logits.std(1).mean() / cosines.std(1).mean().clamp(min=1e-6))


def compute_balancing_offset(logits: Tensor, memberships: Tensor) -> Tensor:
    """Return the (K,) offset of `logits` that makes the mean prediction uniform on a class-balanced set.

    The images are weighted so that each class of `memberships` has the same total. An empty class gets offset 0.
    """
    class_sizes = memberships.sum(0)
    is_present = class_sizes > 0
    weights = memberships[:, is_present] @ (1 / class_sizes[is_present])
    logits, offset = logits[:, is_present], torch.zeros(int(is_present.sum()))
    for _ in range(_BALANCING_ITERATIONS):
        offset -= (weights @ (logits + offset).softmax(1)).clamp(min=1e-3).log()
    return torch.zeros_like(class_sizes).masked_scatter(is_present, offset - offset.mean())


def compute_soft_targets(
    logits: Tensor, log_prior: Tensor, temperature: float, balance: float
) -> tuple[Tensor, Tensor]:
    """Return the softmax of (B, K) `logits` at `temperature`, and (B,) loss weights with mean 1.

    A weight is proportional to the expectation of exp(-`balance` * `log_prior`) under its target, which favors
    rare classes.
    """
    targets = (logits / temperature).softmax(1)
    weights = targets @ (-balance * log_prior).exp()
    return targets, weights / weights.mean()
