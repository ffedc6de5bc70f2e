"""What is known about the images that a metric scores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class GroundTruth(NamedTuple):
    """(N,) `labels` and, if the dataset has them, (N, K) `votes` and the (N,) `fine_labels` from before merging."""

    labels: NDArray[np.int64]
    votes: NDArray[np.floating | np.integer] | None = None
    fine_labels: NDArray[np.int64] | None = None

    def compute_soft_labels(self, num_classes: int) -> NDArray[np.floating]:
        """Return the (N, `num_classes`) vote fractions. An image with no votes has its one-hot label."""
        votes = (self.labels[:, None] == np.arange(num_classes)).astype(np.float64)
        if self.votes is not None:
            votes = np.where(self.votes.any(1, keepdims=True), self.votes, votes)
        return votes / votes.sum(1, keepdims=True)
