"""Metrics of clusters and of soft labels, for N images, K classes and k clusters."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, log_softmax, softmax

from .ground_truth import GroundTruth

type IntArray = NDArray[np.int64]
type FloatArray = NDArray[np.floating]

_MAX_CLUSTER_FRACTION = 0.5


class ClusterUsage(TypedDict):
    """How the images are distributed over the clusters. Every field name is a stored key."""

    in_use: int  # The number of clusters that have images.
    largest_share: float  # The fraction of the images in the largest cluster.


class ClusterMetrics(ClusterUsage):
    """The agreement of the clusters with the ground truth of one split."""

    accuracy: float  # Of predicting each image as its cluster's class.
    purity: float
    consistency: float
    consistency_by_cluster: list[float | None]  # None for an empty cluster.


class FuzzyMetrics(TypedDict, total=False):
    """The keys that votes and cluster heads add to the metrics of one split in results.json.

    An AUROC is that of detecting disputed images, and is None unless some images are disputed and some are not.
    """

    kl: float  # Requires votes.
    entropy_auroc: float | None  # Requires votes.
    ambiguity_auroc: float | None  # Requires votes and cluster heads.
    clusters: ClusterMetrics  # Requires cluster heads.


class ClusterAssignments(NamedTuple):
    """The (N,) outputs of the cluster heads: each image's cluster index, its probability, and an ambiguity score."""

    clusters: IntArray
    confidence: FloatArray
    ambiguity: FloatArray

    @classmethod
    def concatenate(cls, chunks: list[ClusterAssignments]) -> ClusterAssignments:
        """Return the assignments of all `chunks`, in order."""
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def select_images(self, indices: IntArray | NDArray[np.bool_]) -> ClusterAssignments:
        """Return the assignments at `indices`, which may be a Boolean mask."""
        return ClusterAssignments(self.clusters[indices], self.confidence[indices], self.ambiguity[indices])


@dataclass(frozen=True)
class Clustering:
    """A partition of N images into `cluster_count` clusters, of which some may be empty."""

    clusters: IntArray  # (N,) cluster indices.
    cluster_count: int

    @cached_property
    def sizes(self) -> IntArray:
        """The number of images in each cluster."""
        return np.bincount(self.clusters, minlength=self.cluster_count)

    def summarize_usage(self) -> ClusterUsage:
        """Return the number of nonempty clusters, and the fraction of the images in the largest."""
        return {"in_use": int((self.sizes > 0).sum()), "largest_share": float(self.sizes.max() / len(self.clusters))}

    def has_collapsed(self, num_classes: int) -> bool:
        """Return whether at most `num_classes` clusters are in use, or one contains most of the images."""
        usage = self.summarize_usage()
        has_few_clusters = usage["in_use"] <= num_classes < min(self.cluster_count, len(self.clusters) // 2)
        return has_few_clusters or (usage["largest_share"] > _MAX_CLUSTER_FRACTION and self.cluster_count > 2)

    def compute_means(self, values: NDArray[np.number | np.bool_]) -> FloatArray:
        """Return the (k, ...) means of (N, ...) `values` by cluster. That of an empty cluster is 0."""
        sums = np.zeros((self.cluster_count, *values.shape[1:]))
        np.add.at(sums, self.clusters, values)
        return (sums.T / self.sizes.clip(1)).T

    def compute_consistency(self, soft_labels: FloatArray) -> FloatArray:
        """Return 1 - the total variation distance between each of (N, K) `soft_labels` and its cluster's mean."""
        return 1 - np.abs(soft_labels - self.compute_means(soft_labels)[self.clusters]).sum(1) / 2

    def compute_purity(self, labels: IntArray) -> float:
        """Return the fraction of `labels` that equal the majority label of their cluster."""
        counts = np.zeros((self.cluster_count, labels.max() + 1))
        np.add.at(counts, (self.clusters, labels), 1)
        return float(counts.max(1).sum() / len(labels))

    def assign_classes(self, labels: IntArray, probabilities: FloatArray) -> IntArray:
        """Return each cluster's majority label. If `labels` tie or are all -1, the (N, K) `probabilities` decide."""
        one_hot_labels = labels[:, None] == np.arange(probabilities.shape[1])
        label_counts = self.compute_means(one_hot_labels) * self.sizes[:, None]
        return cast(IntArray, (label_counts + self.compute_means(probabilities) / 2).argmax(1))


def compute_kl_divergence(soft_labels: FloatArray, logits: FloatArray) -> float:
    """Return the mean of KL(soft label || softmax(logits)) over (N, K) `soft_labels` and `logits`."""
    return float((-entr(soft_labels) - soft_labels * log_softmax(logits.astype(np.float64), axis=1)).sum(1).mean())


def compute_auroc(scores: FloatArray, is_positive: NDArray[np.bool_]) -> float | None:
    """Return the area under the ROC curve of `scores`, or None if `is_positive` is constant."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_positive, scores)) if 0 < is_positive.sum() < len(is_positive) else None


def find_disputed_images(soft_labels: NDArray[np.floating | np.integer]) -> NDArray[np.bool_]:
    """Return whether each of (N, K) `soft_labels` has votes for more than one class."""
    return (soft_labels > 0).sum(1) > 1


def compute_fuzzy_metrics(
    ground_truth: GroundTruth,
    logits: FloatArray,
    assignments: ClusterAssignments | None,
    cluster_classes: IntArray | None,
) -> FuzzyMetrics:
    """Return the metrics that require votes or cluster heads. With neither, the result is empty.

    Args:
        ground_truth: The labels of the N images.
        logits: (N, K) predictions.
        assignments: The outputs of the cluster heads, if the model has any.
        cluster_classes: (k,) the class of each cluster, assigned from the training images.
    """
    metrics: FuzzyMetrics = {}
    if ground_truth.votes is None and assignments is None:
        return metrics
    soft_labels = ground_truth.compute_soft_labels(logits.shape[1])
    if ground_truth.votes is not None:
        entropy = entr(softmax(logits.astype(np.float64), axis=1)).sum(1)
        metrics["kl"] = compute_kl_divergence(soft_labels, logits)
        metrics["entropy_auroc"] = compute_auroc(entropy, find_disputed_images(soft_labels))
    if assignments is None or cluster_classes is None:
        return metrics
    if ground_truth.votes is not None:
        metrics["ambiguity_auroc"] = compute_auroc(assignments.ambiguity, find_disputed_images(soft_labels))
    clustering = Clustering(assignments.clusters, len(cluster_classes))
    consistency = clustering.compute_consistency(soft_labels)
    by_cluster = zip(clustering.compute_means(consistency).tolist(), clustering.sizes, strict=True)
    fine_labels = ground_truth.labels if ground_truth.fine_labels is None else ground_truth.fine_labels
    metrics["clusters"] = {
        "accuracy": float((cluster_classes[assignments.clusters] == ground_truth.labels).mean()),
        "purity": clustering.compute_purity(fine_labels),
        "consistency": float(consistency.mean()),
        **clustering.summarize_usage(),
        "consistency_by_cluster": [value if size else None for value, size in by_cluster],
    }
    return metrics
