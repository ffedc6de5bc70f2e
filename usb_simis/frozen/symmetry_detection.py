"""Detects from the labels which dihedral transforms preserve an image's class.

A transform must pass two tests. Transformed images must still be classified correctly, which upside-down photos are
not. And it must not exchange two classes that differ only in orientation, such as left and right arrows.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from scipy.stats import binom
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..augmentation.dihedral import (
    ANTI_TRANSPOSE,
    FLIP,
    IDENTITY,
    MIRROR,
    ROTATE_90,
    ROTATE_180,
    ROTATE_270,
    SYMMETRY_GROUPS,
    TRANSPOSE,
    apply_dihedral_transform,
    invert_transform,
)
from ..functional import prototypes
from ..settings.schema import Symmetry

EMBEDDED_TRANSFORMS = (MIRROR, FLIP, ROTATE_180, ROTATE_90)  # Those under which the backbone embeds images.
EDGE_IMAGE_SIZE = 32
_TRANSFORM_NAMES = {
    MIRROR: "a left-right mirror",
    FLIP: "an up-down flip",
    ROTATE_180: "a 180-degree rotation",
    TRANSPOSE: "a diagonal mirror",
    ROTATE_270: "a 90-degree rotation",
    ROTATE_90: "a 90-degree rotation",
    ANTI_TRANSPOSE: "a diagonal mirror",
}
_MIN_CLASS_SIZE = 3
_FOLD_COUNT, _MAX_PROBE_COUNT = 5, 300
_MIN_RELATIVE_ACCURACY = 0.8  # On transformed images, relative to untransformed ones.
_MIN_EXCHANGE_MARGIN = 0.25  # As a fraction of the images of the two classes.
_ORIENTATION_BIN_COUNT = 16
_CHUNK_SIZE = 64


class SymmetryResult(NamedTuple):
    """The outcome of `detect_symmetry`."""

    symmetry: Symmetry  # The largest group whose transforms all pass.
    reasons: tuple[str, ...] = ()  # Why the other transforms fail.
    oriented_classes: frozenset[int] = frozenset()  # The classes that some transform exchanges.


def assign_symmetry_folds(labels: Tensor, image_ids: Tensor) -> Tensor:
    """Return each image's fold. Equal `image_ids` share a fold, and the only image of a class in `labels` gets -1.

    Near-duplicates are not grouped: in a class of similar lines, that would hide what the backbone can distinguish.
    """
    unique_images, inverse = torch.stack([labels, image_ids], dim=1).unique(dim=0, return_inverse=True)
    is_singleton = torch.bincount(unique_images[:, 0])[unique_images[:, 0]] == 1
    return (torch.arange(len(unique_images)) % _FOLD_COUNT).masked_fill(is_singleton, -1)[inverse]


def compute_edge_histograms(images: Tensor) -> Tensor:
    """Return (N, 80) histograms of gradient orientation for (N, 3, S, S) `images`: overall, and in each quadrant.

    These supplement the backbone's features, because pretraining makes a net nearly invariant to mirroring.
    """
    gray = images.float().mean(1, keepdim=True)
    dx, dy = gray[..., 1:-1, 2:] - gray[..., 1:-1, :-2], gray[..., 2:, 1:-1] - gray[..., :-2, 1:-1]
    bin_angles = torch.arange(_ORIENTATION_BIN_COUNT).view(-1, 1, 1) * (2 * math.pi / _ORIENTATION_BIN_COUNT)
    energy = (dx**2 + dy**2) * (6 * (torch.cos(torch.atan2(dy, dx) - bin_angles) - 1)).exp()
    quadrants = adaptive_avg_pool2d(energy, 2)
    quadrants = quadrants / (quadrants.sum((1, 2, 3), keepdim=True) + 1e-9)
    return torch.cat([quadrants.sum((2, 3)), quadrants.flatten(1)], dim=1).sqrt()


def detect_symmetry(
    embed_images: Callable[[Tensor, int], Tensor],
    pixels: Tensor,
    labels: Tensor,
    fold_indices: Tensor,
    class_names: list[str],
) -> SymmetryResult:
    """Return the largest symmetry group that preserves the classes of N labeled images.

    Args:
        embed_images: Maps indices into `labels`, and a transform ID, to the backbone's features.
        pixels: (N, 3, S, S) thumbnails.
        labels: (N,) labels.
        fold_indices: (N,) the result of `assign_symmetry_folds`.
        class_names: The name of each class, for the reasons.
    """
    num_classes, all_indices = len(class_names), torch.arange(len(labels))
    class_sizes = torch.bincount(labels)
    if class_sizes[class_sizes > 0].median() < _MIN_CLASS_SIZE or not (fold_indices >= 0).any():
        reason = f"most classes have fewer than {_MIN_CLASS_SIZE} labels, which is too few to detect a symmetry"
        return SymmetryResult("none", (reason,))
    training_features = embed_images(all_indices, IDENTITY)[:, None]
    fold_prototypes = list(prototypes.fit_prototypes_by_fold(training_features, labels, num_classes, fold_indices))

    def compute_cosines(indices: Tensor, transform_id: int) -> Tensor:
        features, cosines = embed_images(indices, transform_id), torch.zeros(len(indices), num_classes)
        for is_held_out, fitted in fold_prototypes:
            cosines[is_held_out[indices]] = fitted.compute_cosines(features[is_held_out[indices]])
        return cosines

    # The exchange test embeds every image under a transform, so the accuracy test runs first, on a sample.
    probe_indices = all_indices[fold_indices >= 0][:: math.ceil(len(labels) / _MAX_PROBE_COUNT)]
    probe_labels = labels[probe_indices]
    failures = _find_unrecognized_transforms(
        lambda transform_id: int((compute_cosines(probe_indices, transform_id).argmax(1) == probe_labels).sum())
    )
    net_cosines = {
        transform_id: compute_cosines(all_indices, transform_id)
        for transform_id in (IDENTITY, *EMBEDDED_TRANSFORMS)
        if transform_id not in failures
    }
    detectors = [_compute_edge_cosines(pixels, labels, num_classes, fold_indices), net_cosines]
    oriented_classes: set[int] = set()
    for transform_id, cosines in product(_TRANSFORM_NAMES, detectors):
        inverse_id = invert_transform(transform_id)
        if not cosines.keys() >= {transform_id, inverse_id}:
            continue
        # If the net fails on transformed images, only its accuracy on the untransformed ones counts.
        embedded_id = transform_id if transform_id in EMBEDDED_TRANSFORMS else ROTATE_90
        net_pair = net_cosines[IDENTITY], net_cosines.get(embedded_id, net_cosines[IDENTITY])
        detector_triple = cosines[IDENTITY], cosines[transform_id], cosines[inverse_id]
        if pairs := _find_exchanged_classes(*detector_triple, *net_pair, labels=labels):
            first_name, second_name = (class_names[label] for label in pairs[0])
            failures[transform_id] = f"{_TRANSFORM_NAMES[transform_id]} exchanges '{first_name}' and '{second_name}'"
            oriented_classes.update(*pairs)
    valid_groups = [name for name, group in SYMMETRY_GROUPS.items() if failures.keys().isdisjoint(group)]
    largest_group = max(valid_groups, key=lambda name: len(SYMMETRY_GROUPS[name]))
    return SymmetryResult(largest_group, tuple(dict.fromkeys(failures.values())), frozenset(oriented_classes))


def _find_unrecognized_transforms(count_correct: Callable[[int], int]) -> dict[int, str]:
    """Map the transforms under which `count_correct` is too low to the reason. Implied failures are not embedded."""
    min_correct_count = _MIN_RELATIVE_ACCURACY * count_correct(IDENTITY)
    failed = [transform_id for transform_id in (MIRROR, FLIP) if count_correct(transform_id) < min_correct_count]
    # Either reflection and a 180-degree rotation compose to the other reflection.
    implied = [ROTATE_180, ROTATE_90] if len(failed) == 1 else []
    if not implied and count_correct(ROTATE_180) < min_correct_count:
        failed, implied = [*failed, ROTATE_180], [ROTATE_90]
    if not implied and count_correct(ROTATE_90) < min_correct_count:
        failed.append(ROTATE_90)
    reason = f"images are not recognized after {' or '.join(_TRANSFORM_NAMES[transform_id] for transform_id in failed)}"
    return dict.fromkeys([*failed, *implied], reason)


def _compute_edge_cosines(pixels: Tensor, labels: Tensor, num_classes: int, fold_indices: Tensor) -> dict[int, Tensor]:
    """Map each transform ID to the (N, K) out-of-fold cosines of the edge histograms of the transformed `pixels`."""

    def compute_chunk_histograms(chunk: Tensor) -> Tensor:
        views = (apply_dihedral_transform(chunk, transform_id) for transform_id in SYMMETRY_GROUPS["all"])
        return torch.stack([compute_edge_histograms(view) for view in views], dim=1)

    histograms = torch.cat([compute_chunk_histograms(chunk) for chunk in pixels.split(_CHUNK_SIZE)])
    cosines = prototypes.compute_out_of_fold_cosines(histograms[:, :1], labels, num_classes, fold_indices, histograms)
    return dict(enumerate(cosines.unbind(1)))


def _find_exchanged_classes(
    original: Tensor,
    transformed: Tensor,
    inverse: Tensor,
    net_original: Tensor,
    net_transformed: Tensor,
    labels: Tensor,
) -> list[list[int]]:
    """Return the pairs of classes that a transform exchanges, and that the net cannot distinguish.

    The first three arguments are a detector's (N, K) cosines without the transform, with it, and with its inverse. The
    next two are the net's, without and with it.
    """
    num_classes = original.shape[1]
    class_sizes, pair_count = torch.bincount(labels, minlength=num_classes), math.comb(num_classes, 2)

    def prefers_label(cosines: Tensor) -> Tensor:
        return cosines.gather(1, labels[:, None]) > cosines

    def count_by_class(events: Tensor) -> Tensor:
        return torch.zeros(num_classes, num_classes).index_add_(0, labels, events.float())

    forward_counts, inverse_counts = (
        count_by_class(prefers_label(original) & ~prefers_label(cosines)) for cosines in (transformed, inverse)
    )
    exchanged_counts, image_counts = forward_counts + inverse_counts.T, class_sizes[:, None] + class_sizes
    distinguished_counts = count_by_class(prefers_label(net_original) & prefers_label(net_transformed))
    # By chance, an image is correct before a transform and incorrect after it with a probability of at most 0.25.
    is_significant = torch.from_numpy(binom.sf(exchanged_counts - 1, image_counts, 0.25) * pair_count < 0.05)
    min_counts = (class_sizes / 2).clamp(min=_MIN_CLASS_SIZE)
    is_mutual = (forward_counts >= min_counts[:, None]) & (min_counts <= inverse_counts.T)
    # Two classes can have opposite orientations by coincidence, as plankton does in a current. Exchanged images must
    # therefore outnumber those that the net distinguishes, by a margin that grows with the number of pairs.
    margins = exchanged_counts - (distinguished_counts + distinguished_counts.T)
    has_margin = margins >= (_MIN_EXCHANGE_MARGIN * image_counts).clamp(min=math.log2(pair_count))
    return (is_significant & is_mutual & has_margin).nonzero().tolist()
