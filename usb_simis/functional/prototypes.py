"""A nearest-class-mean classifier for fixed features: the cosine to each class's mean, after whitening.

Training features are (N, V, D): V views of each of N images, the unaugmented one first. K is the number of classes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from .folds import NEVER_TRAINED
from .priors import compute_log_prior

HEAD_INPUT_NORM = 4  # The norm of a trained head's input, which scales the head's effective learning rate.
_MIN_SHRINKAGE = 0.2
_CANDIDATE_SCALES, _DEFAULT_SCALE = (1, 2, 3, 5, 7, 10, 12, 14, 17, 20, 24, 28, 34, 40), 20


class Prototypes(NamedTuple):
    """A whitening transform, and the class means in its space. The field names are tensor names in model files."""

    centre: Tensor  # (D,)
    whitening: Tensor  # (D, D)
    directions: Tensor  # (K, D) unit vectors, or zero for a class with no image.

    def whiten(self, features: Tensor) -> Tensor:
        """Map (..., D) `features` to unit vectors in a space where the within-class covariance is isotropic."""
        return normalize((features.float() - self.centre) @ self.whitening, dim=-1)

    def compute_head_input(self, features: Tensor) -> Tensor:
        """Return the whitened `features` in float16, scaled to `HEAD_INPUT_NORM`."""
        return (HEAD_INPUT_NORM * self.whiten(features)).half()

    def compute_cosines(self, features: Tensor) -> Tensor:
        """Return the (..., K) cosines between the whitened (..., D) `features` and the class means."""
        return self.whiten(features) @ self.directions.T


def _compute_class_means(features: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    counts = torch.bincount(labels, minlength=num_classes).clamp(min=1)
    return features.new_zeros(num_classes, features.shape[1]).index_add_(0, labels, features) / counts[:, None]


def compute_class_directions(features: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return the (`num_classes`, D) normalized means of (N, D) `features` by `labels`. An empty class has zero."""
    return normalize(_compute_class_means(features, labels, num_classes), dim=1)


def fit_prototypes(features: Tensor, labels: Tensor, num_classes: int) -> Prototypes:
    """Fit the whitening and `num_classes` class means to (N, V, D) `features` with (N,) `labels`."""
    image_count, view_count, feature_dim = features.shape
    present_classes = labels.unique()
    features, labels = features.flatten(0, 1).float(), labels.repeat_interleave(view_count)
    means = _compute_class_means(features, labels, num_classes)
    residuals = features - means[labels]
    covariance = (residuals.T @ residuals).double() / len(features)
    # Shrinkage toward an isotropic covariance decreases as the estimate gains degrees of freedom.
    degrees_of_freedom = image_count - len(present_classes)
    shrinkage = _MIN_SHRINKAGE + (1 - _MIN_SHRINKAGE) * feature_dim / (feature_dim + 4 * degrees_of_freedom)
    variances, axes = torch.linalg.eigh(covariance)
    variances = (1 - shrinkage) * variances.clamp(min=0) + shrinkage * variances.mean().clamp(min=1e-12)
    fitted = Prototypes(means[present_classes].mean(0), (axes / variances.sqrt() @ axes.T).float(), means)
    return fitted._replace(directions=compute_class_directions(fitted.whiten(features), labels, num_classes))


def fit_unlabeled_prototypes(features: Tensor, num_classes: int) -> Prototypes:
    """Return prototypes that only center the unlabeled (N, D) `features`. All `num_classes` class means are zero."""
    feature_dim = features.shape[1]
    return Prototypes(features.float().mean(0), torch.eye(feature_dim), torch.zeros(num_classes, feature_dim))


def fit_prototypes_by_fold(
    features: Tensor, labels: Tensor, num_classes: int, fold_indices: Tensor
) -> Iterator[tuple[Tensor, Prototypes]]:
    """For each fold in (N,) `fold_indices`, yield the mask of its images and the prototypes fitted without them.

    `features`, `labels` and `num_classes` are as in `fit_prototypes`.
    """
    for fold_index in fold_indices[fold_indices >= 0].unique():
        is_training = (fold_indices != fold_index) & (fold_indices != NEVER_TRAINED)
        yield fold_indices == fold_index, fit_prototypes(features[is_training], labels[is_training], num_classes)


def compute_out_of_fold_cosines(
    features: Tensor, labels: Tensor, num_classes: int, fold_indices: Tensor, queries: Tensor | None = None
) -> Tensor:
    """Return the cosines of each image's (N, ..., D) `queries` to the prototypes fitted without its fold.

    `queries` default to the unaugmented views. An image that no fold holds out gets zeros.
    `features`, `labels`, `num_classes` and `fold_indices` are as in `fit_prototypes_by_fold`.
    """
    queries = features[:, 0] if queries is None else queries
    cosines = torch.zeros(*queries.shape[:-1], num_classes)
    for is_held_out, prototypes in fit_prototypes_by_fold(features, labels, num_classes, fold_indices):
        cosines[is_held_out] = prototypes.compute_cosines(queries[is_held_out])
    return cosines


def fit_logit_scale(cosines: Tensor, labels: Tensor, labeled_counts: list[int]) -> float:
    """Return the factor from held-out (N, K) `cosines` to logits that minimizes the cross-entropy with `labels`.

    The logits include the prior of `labeled_counts`. Platt's label smoothing prevents overconfidence when N is small.
    """
    if not len(labels):
        return _DEFAULT_SCALE
    log_prior, smoothing = compute_log_prior(labeled_counts), 2 / (len(labels) + 2)
    return min(
        _CANDIDATE_SCALES,
        key=lambda scale: float(cross_entropy(scale * cosines + log_prior, labels, label_smoothing=smoothing)),
    )
