"""Statistics over seeds, and accuracy under other class priors."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class SummaryStatistics(NamedTuple):
    """The size, the mean and the standard deviation of a sample."""

    n: int
    mean: float
    std: float | None  # With n - 1 degrees of freedom. None if n is 1.

    @classmethod
    def from_values(cls, values: Sequence[float]) -> SummaryStatistics:
        """Summarize `values`, which must not be empty."""
        return cls(len(values), statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    @property
    def interval(self) -> float | None:
        """The half-width of Student's 95% confidence interval for the mean, or None if n is 1."""
        from scipy.special import stdtrit

        return None if self.std is None else float(stdtrit(self.n - 1, 0.975)) * self.std / self.n**0.5


def compute_accuracy_at_ratio(recalls: Sequence[float | None], labeled_counts: Sequence[int], ratio: float) -> float:
    """Return the accuracy that `recalls` imply on a long-tailed test set whose imbalance ratio is `abs(ratio)`.

    Class sizes follow the order of `labeled_counts`, or its reverse if `ratio` is negative. None recalls are skipped.
    """
    largest_first = sorted(range(len(recalls)), key=lambda label: -labeled_counts[label])
    sorted_recalls = [recall for label in largest_first if (recall := recalls[label]) is not None]
    weights = [abs(ratio) ** (-rank / max(1, len(sorted_recalls) - 1)) for rank in range(len(sorted_recalls))]
    return statistics.fmean(sorted_recalls, weights if ratio > 0 else weights[::-1])
