"""The class counts of long-tailed datasets, for K classes."""

from collections.abc import Sequence


def compute_long_tail_counts(size: int, num_classes: int, ratio: float) -> list[int]:
    """Return USB's long-tailed counts of `num_classes` classes: N_k = size * ratio^(-k / (K - 1)).

    A negative `ratio` reverses the order. If `ratio` is 1, `size` is the total and not the largest count.
    """
    if ratio == 1:
        return [size // num_classes] * num_classes
    counts = [int(size * abs(ratio) ** (-k / (num_classes - 1)) + 1e-9) for k in range(num_classes)]
    return counts if ratio > 0 else counts[::-1]


def compute_imbalance_ratio(counts: Sequence[int]) -> float:
    """Return the largest of `counts` divided by the smallest. A count of 0 is treated as 1."""
    return max(counts) / max(min(counts), 1)
