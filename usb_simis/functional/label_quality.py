"""Finds probable label errors, and ranks images for labeling. Logits are (N, K), and assume a uniform prior."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .priors import compute_log_prior

_MAX_LABEL_PROBABILITY, _MIN_PREDICTION_CONFIDENCE = 0.05, 0.6


def find_label_issues(logits: Tensor, labels: Tensor, labeled_counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the indices of the probably wrong `labels`, the least probable first, and the predicted class of each.

    A label is reported if (N, K) `logits` make it improbable and another class probable, both under a uniform
    prior and under that of `labeled_counts`, so that a class's frequency alone causes no report.
    """
    probabilities = torch.stack([logits, logits + compute_log_prior(labeled_counts)]).softmax(2)
    label_probabilities = probabilities[:, torch.arange(len(labels)), labels].amax(0)
    confidence, predictions = probabilities.amin(0).max(1)
    is_issue = (label_probabilities < _MAX_LABEL_PROBABILITY) & (confidence > _MIN_PREDICTION_CONFIDENCE)
    indices = is_issue.nonzero()[:, 0]
    indices = indices[label_probabilities[indices].argsort(stable=True)]
    return indices, predictions[indices]


def rank_for_labeling(logits: Tensor, labeled_counts: Sequence[int], generator: torch.Generator) -> Tensor:
    """Return a permutation from `generator`, weighted by the uncertainty of `logits` and by rarity in `labeled_counts`.

    It is sampled and not sorted, because the most uncertain images are mostly similar to each other, or outliers.
    """
    probabilities = logits.double().softmax(1)
    rarity = probabilities @ (1 / torch.tensor(labeled_counts, dtype=torch.double).clamp(min=1))
    weights = rarity**2 * (1 - probabilities.amax(1))
    return (weights / torch.empty_like(weights).exponential_(generator=generator)).argsort(descending=True, stable=True)
