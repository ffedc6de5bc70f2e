"""The per-image outputs of a finished run, from which its review and CSV files are made."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.decoding import ResizeSpec
from ..data.splitting import Indices, Split
from ..functional.label_quality import rank_for_labeling

_MAX_LABEL_NEXT_IMAGES = 200


class ImagePredictions(NamedTuple):
    """The calibrated `confidences` and the predicted `class_names`, with an element for each image of the store."""

    confidences: list[float]
    class_names: list[str]


@dataclass
class RunOutputs:
    """The saved model's outputs for the N images of a run with K classes.

    Attributes:
        split: The run's images, labels and split.
        logits: (N, K) uncalibrated logits, in the order of the store.
        learned_log_prior: (K,) offsets that the imbalance of the labeled set has added to `logits`.
        out_of_fold_logits: For each labeled image, the logits of a model that was fitted without it, if there is one.
        added_indices: The images that SimiS last added to the labeled set.
        added_labels: The pseudo-labels of `added_indices`.
        resize_spec: How the model decodes images.
        seed: The seed for selecting the images to label next.
        temperature: The divisor that calibrates `logits`.
    """

    split: Split
    logits: Tensor
    learned_log_prior: Tensor
    out_of_fold_logits: Tensor | None
    added_indices: Indices
    added_labels: Indices
    resize_spec: ResizeSpec
    seed: int
    temperature: float

    def get_balanced_logits(self, indices: Indices) -> Tensor:
        """Return the logits of the images at `indices` under a uniform class prior."""
        return self.logits[indices] - self.learned_log_prior

    @cached_property
    def predictions(self) -> ImagePredictions:
        """Each image's calibrated confidence and predicted class."""
        confidences, labels = (self.logits / self.temperature).softmax(1).max(1)
        return ImagePredictions(confidences.tolist(), [self.split.classes[label] for label in labels.tolist()])

    @cached_property
    def label_next_indices(self) -> Indices:
        """The unlabeled images to label next, best first. None is a duplicate of another, or of a labeled image."""
        split, digests = self.split, self.split.content_digests
        labeled_digests = {digests[index] for index in split.labeled}
        unique = {digests[index]: index for index in split.unlabeled_only if digests[index] not in labeled_digests}
        candidates = np.array(list(unique.values()), dtype=np.int64)
        generator = torch.Generator().manual_seed(self.seed)
        order = rank_for_labeling(self.get_balanced_logits(candidates), split.labeled_counts, generator)
        return candidates[order[:_MAX_LABEL_NEXT_IMAGES].tolist()]
