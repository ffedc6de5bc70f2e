"""Class priors, for K classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MASKED_LOGIT = -1000.0


def compute_log_prior(counts: Sequence[int]) -> Tensor:
    """Return the (K,) log of the normalized `counts`. A count of 0 is treated as 1, so that the result is finite."""
    sizes = torch.tensor(counts, dtype=torch.float32).clamp(min=1)
    return (sizes / sizes.sum()).log()


def compute_empty_class_mask(counts: Tensor) -> Tensor:
    """Return (K,) logit offsets that exclude from a softmax the classes whose `counts` are 0, unless all are."""
    return _MASKED_LOGIT * ((counts == 0) & counts.any())


def estimate_class_prior(
    logits: Tensor, initial_counts: Sequence[int] | None = None, *, smoothing: float = 0, iteration_count: int = 2
) -> Tensor:
    """Return the (K,) class prior of M images, estimated by the EM algorithm of Saerens et al.

    Args:
        logits: (M, K) logits that assume a uniform prior.
        initial_counts: The class counts that give the initial prior. If None, it is uniform.
        smoothing: A pseudo-count that each iteration adds to each class. If it is positive, so is every probability.
        iteration_count: The number of iterations. At convergence, EM overestimates the rare classes.
    """
    image_count, num_classes = logits.shape
    # The uniform prior needs no normalization: its log is then exactly 0, and softmax ignores a constant.
    prior = torch.ones(num_classes) if initial_counts is None else compute_log_prior(initial_counts).exp()
    for _ in range(iteration_count):
        prior = ((logits + prior.log()).softmax(1).sum(0) + smoothing) / (image_count + smoothing * num_classes)
    return prior
