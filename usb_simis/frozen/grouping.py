"""Assigns the labeled images to cross-validation folds, by their groups and their near-duplicates."""

import numpy as np
import torch
from torch import Tensor

from ..data.source import Provenance
from ..data.splitting import Split
from ..functional.folds import Folds, assign_folds, find_groups, link_equal_values
from ..functional.near_duplicates import find_near_duplicates

_LISTED_CLASS_COUNT = 5


def build_folds(split: Split, features: Tensor, pixels: Tensor, labels: Tensor) -> tuple[Folds, list[str]]:
    """Return the folds of `split.labeled`, given its `features`, thumbnail `pixels` and `labels`, and messages to log.

    Images labeled by their cluster's name are excluded. The clusters were fitted to every label, so those names would
    leak the held-out labels into each fold's training set.
    """
    is_included = np.array([split.provenance[index] != Provenance.CLUSTER for index in split.labeled])
    mask = torch.from_numpy(is_included)
    indices, features, pixels, labels = split.labeled[is_included], features[mask], pixels[mask], labels[mask]
    if not len(indices):
        return assign_folds(indices, indices, is_included[:0]).expand_to(is_included), []
    group_names, digests, provenance = (
        np.array([values[index] for index in indices])
        for values in (split.groups, split.content_digests, split.provenance)
    )
    pairs, messages = [link_equal_values(digests), find_near_duplicates(features, pixels, labels)], []
    groups = find_groups(len(labels), *pairs)
    if duplicate_count := int((np.bincount(groups)[groups] > 1).sum()):
        messages.append(f"{duplicate_count} labeled images have a near-duplicate, with which they share a fold")
    if len(set(group_names)) > 1:
        groups = find_groups(len(labels), *pairs, link_equal_values(group_names))
        messages.append(f"Each of the {len(set(group_names) - {''})} groups in the group column stays within one fold")
    elif group_names[0]:
        messages.append(f"Every label is from the group '{group_names[0]}', so the folds do not test other groups")
    is_unbiased = provenance == Provenance.DATASET
    folds = assign_folds(labels.numpy(), groups, is_unbiased)
    if biased_count := len(split.labeled) - is_unbiased.sum():
        messages.append(
            f"{biased_count} labels are for suggested images, corrected predictions or named clusters. They are "
            "trained on, and are not cross-validated, because they are not a random sample"
        )
    if unscored_classes := np.setdiff1d(split.labels[split.labeled], labels.numpy()[folds.is_scored]).tolist():
        names = ", ".join(split.classes[label] for label in unscored_classes[:_LISTED_CLASS_COUNT])
        messages.append(
            f"{len(unscored_classes)} classes have too few independent labels to be cross-validated, such as {names}"
        )
    return folds.expand_to(is_included), messages
