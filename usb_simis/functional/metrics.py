"""Classification metrics, computed from a confusion matrix, and the confidence interval of the balanced accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray


class MetricsSummary(TypedDict):
    """The classification metrics of one split in results.json. Every field name is a stored key."""

    images: int  # The number of scored images.
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    tail_accuracy: float
    recall: dict[str, float | None]  # By class name. None if the class has no scored image.


@dataclass(frozen=True)
class ClassificationMetrics:
    """The metrics of a confusion matrix. A class with no scored image is excluded from every mean over classes."""

    confusion: NDArray[np.int64]  # (K, K); rows are true classes.

    @classmethod
    def from_predictions(cls, labels: ArrayLike, predictions: ArrayLike, num_classes: int) -> ClassificationMetrics:
        """Count (N,) `predictions` of `num_classes` classes against (N,) `labels`, skipping negative labels."""
        labels, predictions = np.asarray(labels, dtype=np.int64), np.asarray(predictions, dtype=np.int64)
        flat_indices = (labels * num_classes + predictions)[labels >= 0]
        return cls(np.bincount(flat_indices, minlength=num_classes**2).reshape(num_classes, num_classes))

    @property
    def _is_present(self) -> NDArray[np.bool_]:
        return self.confusion.sum(1) > 0

    def _divide_true_positives(self, denominators: NDArray[np.number]) -> NDArray[np.float64]:
        return cast(NDArray[np.float64], self.confusion.diagonal() / np.maximum(denominators, 1e-9))

    @property
    def recall(self) -> NDArray[np.float64]:
        """The recall of each class, or 0 if it has no scored image."""
        return self._divide_true_positives(self.confusion.sum(1))

    @property
    def accuracy(self) -> float:
        """The fraction of the predictions that are correct."""
        return float(self.confusion.trace() / self.confusion.sum())

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall over classes."""
        return float(self.recall[self._is_present].mean())

    @property
    def macro_precision(self) -> float:
        """The mean precision over classes."""
        return float(self._divide_true_positives(self.confusion.sum(0))[self._is_present].mean())

    @property
    def macro_f1(self) -> float:
        """The mean F1 score over classes."""
        f1_scores = self._divide_true_positives((self.confusion.sum(0) + self.confusion.sum(1)) / 2)
        return float(f1_scores[self._is_present].mean())

    def compute_tail_accuracy(self, labeled_counts: Sequence[int]) -> float:
        """Return the mean recall of the third of the scored classes with the lowest `labeled_counts`."""
        rarest_first = np.argsort(labeled_counts, kind="stable")
        scored_classes = rarest_first[self._is_present[rarest_first]]
        return float(self.recall[scored_classes[: max(1, len(scored_classes) // 3)]].mean())

    def build_summary(self, class_names: Sequence[str], labeled_counts: Sequence[int]) -> MetricsSummary:
        """Return the metrics of `class_names` as results.json stores them. `labeled_counts` determine the tail."""
        recalls = zip(class_names, self.recall.tolist(), self._is_present, strict=True)
        return {
            "images": int(self.confusion.sum()),
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "macro_f1": self.macro_f1,
            "tail_accuracy": self.compute_tail_accuracy(labeled_counts),
            "recall": {name: recall if is_present else None for name, recall, is_present in recalls},
        }


def compute_interval(
    labels: NDArray[np.int64],
    is_correct: NDArray[np.bool_],
    groups: NDArray[np.int64] | None = None,
    is_cross_validated: bool = False,
) -> float:
    """Return the half-width of a 95% confidence interval for the balanced accuracy.

    One correct and one incorrect prediction are added to each class, so that no variance is 0.

    Args:
        labels: (N,) true labels.
        is_correct: (N,) whether each prediction is correct.
        groups: (N,) group indices. Each class's size is divided by their design effect: the factor by which errors
            that are correlated within a group increase the variance.
        is_cross_validated: Whether to add the bias of out-of-fold predictions.
    """
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    recall, design_effect = np.bincount(class_indices, is_correct) / counts, 1.0
    if groups is not None and (group_count := len(np.unique(groups))) < len(groups):
        residuals = (is_correct - ((recall * counts + 1) / (counts + 2))[class_indices]) / counts[class_indices]
        ratio = np.square(np.bincount(groups, residuals)).sum() / np.square(residuals).sum()
        design_effect = max(1, ratio * group_count / max(1, group_count - 1))
    sizes = np.maximum(counts / design_effect, 1)
    smoothed = (recall * sizes + 1) / (sizes + 2)
    sampling_error = 1.96 * np.sqrt((smoothed * (1 - smoothed) / sizes).sum()) / len(sizes)
    # A held-out image's class has one training label fewer, and the log odds of recall follow the log of that count.
    size_ratio = np.maximum(sizes, 2) / np.maximum(sizes - 1, 1)
    bias = (recall * (1 - recall) * size_ratio * np.log(size_ratio)).mean() if is_cross_validated else 0
    return float(np.hypot(sampling_error, 2 * bias))
