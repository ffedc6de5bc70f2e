"""The losses and the batch of Fuzzy Overclustering. Logits are (N, H, C): N images, H heads and C outputs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from usb_simis.functional.entropy import MIN_PROBABILITY, compute_entropy, compute_normalized_entropy


def compute_log_complement(logits: Tensor) -> Tensor:
    """Return log(1 - softmax(`logits`)). The largest probability may be near 1, so its complement sums the others."""
    log_probabilities = logits.float().log_softmax(-1)
    largest = log_probabilities.argmax(-1, keepdim=True)
    others = log_probabilities.scatter(-1, largest, -torch.inf)
    return torch.log1p(-others.exp()).scatter(-1, largest, others.logsumexp(-1, keepdim=True))


def compute_inverse_cross_entropy(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return (N, H) values of -sum_c p_c log(1 - q_c), which are low where `logits` and `other_logits` disagree."""
    return -(logits.float().softmax(-1) * compute_log_complement(other_logits)).sum(-1)


def compute_mutual_information(
    logits: Tensor, paired_logits: Tensor, sum_over_ranks: Callable[[Tensor], Tensor] = lambda joint: joint
) -> Tensor:
    """Return the (H,) mutual information of `logits` and `paired_logits`, in nats, as in IIC (Ji et al., 2019).

    `sum_over_ranks` makes the joint distribution that of a distributed run's whole batch.
    """
    joint = sum_over_ranks(torch.einsum("nha,nhb->hab", logits.float().softmax(-1), paired_logits.float().softmax(-1)))
    joint = joint + joint.mT
    joint = joint / joint.sum((1, 2), keepdim=True)
    return 2 * compute_entropy(joint.sum(2)) - compute_entropy(joint.flatten(1))


def compute_ambiguity_loss(ambiguity_logits: Tensor, unlabeled_logits: Tensor, fraction: float) -> Tensor:
    """Return the loss of (N,) `ambiguity_logits`: of the labeled images, which are certain, then the unlabeled ones.

    Of the latter, the `fraction` that ranks highest by that output and by the entropy of the (M, K)
    `unlabeled_logits` is taken as ambiguous.
    """
    count = len(unlabeled_logits)
    log_entropy = compute_normalized_entropy(unlabeled_logits.detach()).clamp(min=MIN_PROBABILITY).log()
    priorities, targets = ambiguity_logits.detach()[-count:] + log_entropy, torch.zeros_like(ambiguity_logits)
    targets[len(ambiguity_logits) - count + priorities.topk(round(fraction * count)).indices] = 1
    return binary_cross_entropy_with_logits(ambiguity_logits, targets)


def count_unlabeled_in_batch(batch_size: int, labeled_count: int, unlabeled_count: int, max_fraction: float) -> int:
    """Return how many of `batch_size` images are unlabeled. If there are labels, two images are left for them.

    The fraction is that of `unlabeled_count` among it and `labeled_count`, up to `max_fraction`.
    """
    if not labeled_count:
        return batch_size
    fraction = min(max_fraction, unlabeled_count / (labeled_count + unlabeled_count))
    return max(0, min(batch_size - 2, round(batch_size * fraction)))
