"""Entropies of distributions over the last axis of a tensor."""

import torch
from torch import Tensor

MIN_PROBABILITY = 1e-12


def compute_entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy of each distribution in `probabilities`, in nats."""
    return -(probabilities * probabilities.clamp(min=MIN_PROBABILITY).log()).sum(-1)


def compute_normalized_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the softmax of `logits`, divided by that of a uniform distribution."""
    return compute_entropy(logits.float().softmax(-1)) / torch.tensor(logits.shape[-1]).log()
