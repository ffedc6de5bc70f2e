"""A model's logits for some items, with their labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from ..functional.metrics import ClassificationMetrics


class LabeledLogits(NamedTuple):
    """(N, K) `logits` and (N,) `labels`, in which -1 is an unknown label."""

    logits: NDArray[np.float32]
    labels: NDArray[np.int64]

    def compute_metrics(self) -> ClassificationMetrics:
        """Return the metrics of the items whose label is known."""
        return ClassificationMetrics.from_predictions(self.labels, self.logits.argmax(1), self.logits.shape[1])

    def compute_usb_metrics(self, labeled_counts: Sequence[int]) -> dict[str, float]:
        """Return the metrics under USB's keys, or none if no label is known. `labeled_counts` define the tail."""
        if not (self.labels >= 0).any():
            return {}
        metrics = self.compute_metrics()
        return {
            "loss": cross_entropy(torch.from_numpy(self.logits), torch.from_numpy(self.labels), ignore_index=-1).item(),
            "top-1-acc": metrics.accuracy,
            "balanced_acc": metrics.balanced_accuracy,
            "tail_acc": metrics.compute_tail_accuracy(labeled_counts),
            "precision": metrics.macro_precision,
            "recall": metrics.balanced_accuracy,
            "F1": metrics.macro_f1,
        }
