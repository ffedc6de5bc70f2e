"""SimiS's quotas and selection, for N labeled images, M unlabeled ones and K classes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, cast

import torch
from torch import Tensor

Beta = Literal["N/K", "N", "M", "N1", "N/K^2"]
Sort = Literal["confidence", "entropy", "random"]


def compute_beta(beta: Beta | float, labeled_counts: Sequence[int], unlabeled_count: int) -> Fraction:
    """Evaluate `beta` exactly: a number or a formula in the original `labeled_counts` and `unlabeled_count`."""
    if not isinstance(beta, str):
        return Fraction(str(beta))
    labeled_count, num_classes = sum(labeled_counts), len(labeled_counts)
    return {
        "N/K": Fraction(labeled_count, num_classes),
        "N": Fraction(labeled_count),
        "M": Fraction(unlabeled_count),
        "N1": Fraction(max(labeled_counts)),
        "N/K^2": Fraction(labeled_count, num_classes**2),
    }[beta]


def compute_quotas(class_weights: Sequence[float], beta: Fraction) -> list[int]:
    """Return S_k = floor(beta (max_j P_j - P_k)), where P is `class_weights` normalized to sum to 1."""
    # Exact fractions: in floating point a quota of exactly 96 can floor to 95.
    weights = [Fraction(str(weight)) for weight in class_weights]
    max_weight, total_weight = max(weights), sum(weights)
    return [math.floor(beta * (max_weight - weight) / total_weight) for weight in weights]


def compute_fractional_quotas(predicted_counts: Sequence[int], fraction: float) -> list[int]:
    """Return S_k = floor(min(`fraction` * `predicted_counts`[k], max(1, M / K))).

    Unlike the paper's quotas, these are not 0 if the classes are balanced.
    """
    max_quota = max(1, sum(predicted_counts) // len(predicted_counts))
    return [min(math.floor(Fraction(str(fraction)) * count), max_quota) for count in predicted_counts]


def compute_repeat_counts(labels: Tensor, original_count: int, repeat_count: int, balance: float) -> Tensor:
    """Return how many times each item of the expanded labeled set is sampled in one pass.

    Args:
        labels: The labels of the original items, followed by the pseudo-labels.
        original_count: The number of original items.
        repeat_count: The weight of an original item. A pseudo-labeled one has weight 1.
        balance: Weights are multiplied by (largest class total / the item's class total)^`balance`, so 1 balances
            the classes.
    """
    weights = torch.ones(len(labels), dtype=torch.double)
    weights[:original_count] = repeat_count
    class_totals = torch.bincount(labels, weights)
    return (weights * (class_totals.max() / class_totals[labels]) ** balance).round().long()


def compute_priorities(logits: Tensor, sort: Sort, generator: torch.Generator) -> Tensor:
    """Return the (M,) priorities of (M, K) `logits` by `sort`, highest first. A random order uses `generator`."""
    logits = logits.double()
    if sort == "random":
        return torch.rand(len(logits), generator=generator, dtype=torch.double)
    if sort == "entropy":
        return cast(Tensor, -torch.special.entr(logits.softmax(1)).sum(1))
    # The log odds are monotonic in the confidence, and do not saturate at 1.
    sorted_logits = logits.sort(1, descending=True).values
    return sorted_logits[:, 0] - sorted_logits[:, 1:].logsumexp(1)


def select_by_quota(predictions: Tensor, priorities: Tensor, quotas: Sequence[int]) -> Tensor:
    """Return the ascending indices of the `quotas[k]` images of highest priority whose `predictions` are class k.

    Of equal `priorities`, the lower index is selected first.
    """
    order = priorities.argsort(descending=True, stable=True)
    sorted_predictions = predictions[order]
    return torch.cat([order[sorted_predictions == label][:quota] for label, quota in enumerate(quotas)]).sort().values
