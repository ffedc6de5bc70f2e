"""Cross-validation folds that keep each group of related images together."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FOLD_COUNT = 10
ALWAYS_TRAINED, NEVER_TRAINED = -1, -2

type Indices = NDArray[np.int64]


class Folds(NamedTuple):
    """The fold assignment of N labeled images. Each array has shape (N,)."""

    indices: Indices  # The fold that holds the image out, or ALWAYS_TRAINED, or NEVER_TRAINED.
    is_predictable: NDArray[np.bool_]  # Whether the image is held out, and its class has a label in another fold.
    is_scored: NDArray[np.bool_]  # Whether its label is also part of an unbiased sample.
    groups: Indices  # The index of the image's group.

    def expand_to(self, is_included: NDArray[np.bool_]) -> Folds:
        """Return the folds of a larger set, in which `is_included` marks these images. The others are unused."""
        expanded = Folds(*(np.full(len(is_included), value) for value in (NEVER_TRAINED, False, False, -1)))
        for target, values in zip(expanded, self, strict=True):
            target[is_included] = values
        return expanded


def link_equal_values(values: ArrayLike) -> Indices:
    """Return (2, E) pairs that connect the images with equal `values`. An empty string connects nothing."""
    values = np.asarray(values)
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(values)), first_indices[inverse]])[:, values != ""]


def find_groups(image_count: int, *pairs: Indices) -> Indices:
    """Return the connected component of each of `image_count` images, in the graph with the (2, E) edges `pairs`."""
    first, second = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(len(first), dtype=bool), (first, second)), shape=(image_count, image_count))
    return cast(Indices, connected_components(graph, directed=False)[1].astype(np.int64))


def assign_folds(labels: Indices, groups: Indices, is_unbiased: NDArray[np.bool_]) -> Folds:
    """Assign each of `groups` to one fold, stratified by `labels` as far as the groups allow.

    A group that is the only one of all its classes is never held out. Only `is_unbiased` labels are scored.
    """
    num_classes, group_count = labels.max(initial=-1) + 1, groups.max(initial=-1) + 1
    counts = coo_array((np.ones(len(labels)), (groups, labels)), shape=(group_count, num_classes)).tocsr()
    class_sizes = np.bincount(labels, minlength=num_classes)
    is_scorable = np.bincount(counts.indices, minlength=num_classes)[labels] > 1
    held_out_groups, first_indices = np.unique(groups[is_scorable], return_index=True)
    order = np.lexsort((labels[is_scorable][first_indices], -np.bincount(groups)[held_out_groups]))
    group_folds, fold_counts = np.full(group_count, ALWAYS_TRAINED), np.zeros((FOLD_COUNT, num_classes))
    fold_sizes = np.zeros(FOLD_COUNT)
    for group in held_out_groups[order]:
        entries = slice(counts.indptr[group], counts.indptr[group + 1])
        classes, sizes = counts.indices[entries], counts.data[entries]
        overlaps = fold_counts[:, classes] @ (sizes / class_sizes[classes] ** 2)
        fold = group_folds[group] = np.lexsort((fold_sizes, overlaps))[0]
        fold_counts[fold, classes] += sizes
        fold_sizes[fold] += sizes.sum()
    indices = group_folds[groups]
    is_predictable = is_scorable & (fold_counts[indices, labels] < class_sizes[labels])
    return Folds(indices, is_predictable, is_predictable & is_unbiased, groups)
