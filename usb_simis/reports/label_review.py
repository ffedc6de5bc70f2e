"""Builds the content of review.json: the figures and thumbnails that the report shows and no other file stores."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.source import Provenance
from ..data.splitting import Indices
from ..functional.label_quality import find_label_issues
from ..functional.metrics import ClassificationMetrics, compute_interval
from ..functional.priors import estimate_class_prior
from ..runs.csv_io import format_relative_path
from ..runs.schemas import HeldOutSummary, ImageEntry, ImageReview
from .run_outputs import RunOutputs
from .thumbnails import THUMBNAIL_SIZE, encode_thumbnails

_CONFIDENCE_THRESHOLDS = (0.0, 0.5, 0.7, 0.9)
_MAX_THUMBNAILS = 48  # In each list of images.
_MAX_EXAMPLE_CLASSES, _EXAMPLES_PER_CLASS = 150, 4


def summarize_held_out_predictions(
    logits: NDArray[np.float32],
    labels: Indices,
    groups: Indices | None,
    saved_confidence: NDArray[np.floating] | None,
) -> HeldOutSummary:
    """Return the interval, the confusion counts and the accuracy by confidence of held-out predictions.

    Args:
        logits: (N, K) calibrated logits.
        labels: (N,) true labels. Negative ones are unknown, and are not scored.
        groups: The group of each scored image, if errors may be correlated within groups.
        saved_confidence: If `logits` are cross-validated, the saved model's confidence on the images that it labels.
            Each threshold then accepts a fraction of those, and gets the accuracy of the same fraction of the most
            confident held-out predictions.
    """
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    confidence, predictions = (values.numpy() for values in torch.from_numpy(logits).softmax(1).max(1))
    confusion = ClassificationMetrics.from_predictions(labels, predictions, logits.shape[1]).confusion
    is_correct = predictions == labels
    is_correct_by_confidence = is_correct[np.argsort(-confidence, kind="stable")]
    fractions = {
        threshold: float(((confidence if saved_confidence is None else saved_confidence) >= threshold).mean())
        for threshold in _CONFIDENCE_THRESHOLDS
    }
    return {
        "interval": compute_interval(labels, is_correct, groups, is_cross_validated=saved_confidence is not None),
        "confusion": np.column_stack([*confusion.nonzero(), confusion[confusion > 0]]).tolist(),
        "by_confidence": [
            {"least": threshold, "share": fraction, "accuracy": float(is_correct_by_confidence[:count].mean())}
            for threshold, fraction in fractions.items()
            if (count := round(fraction * len(labels)))
        ],
    }


def build_image_review(outputs: RunOutputs) -> ImageReview:
    """Return the probable label errors, the images to label next and the pseudo-label examples of `outputs`."""
    labeled_counts, num_classes = outputs.split.labeled_counts, len(outputs.split.classes)
    review: ImageReview = {
        "suspects_judged_unseen": outputs.out_of_fold_logits is not None,
        "suspects": _list_label_issues(outputs),
    }
    if len(unlabeled := outputs.split.unlabeled_only):
        class_prior = estimate_class_prior(outputs.get_balanced_logits(unlabeled), labeled_counts)
        review["predicted_counts"] = outputs.logits[unlabeled].argmax(1).bincount(minlength=num_classes).tolist()
        review["estimated_shares"] = class_prior.tolist()
        review["label_next"] = _build_image_entries(outputs, outputs.label_next_indices[:_MAX_THUMBNAILS])
    if len(outputs.added_indices):
        review["added_counts"] = np.bincount(outputs.added_labels, minlength=num_classes).tolist()
        review["added"] = _select_pseudo_label_examples(outputs)
    return review


def _list_label_issues(outputs: RunOutputs) -> list[ImageEntry]:
    split, logits = outputs.split, outputs.out_of_fold_logits
    if logits is None:
        logits = outputs.get_balanced_logits(split.labeled)
    labels = torch.from_numpy(split.labels[split.labeled])
    labeled_indices, predictions = find_label_issues(logits, labels, split.labeled_counts)
    indices = split.labeled[labeled_indices.numpy()]
    # A cluster's name was not assigned to the single image, so a mismatch is not a labeling error.
    is_individual_label = [split.provenance[index] != Provenance.CLUSTER for index in indices]
    indices, predictions = indices[is_individual_label], predictions[is_individual_label]
    entries = _build_image_entries(outputs, indices)
    for entry, label, prediction in zip(entries, split.labels[indices], predictions, strict=True):
        entry["given"], entry["label"] = split.classes[label], split.classes[prediction]
    return entries


def _select_pseudo_label_examples(outputs: RunOutputs) -> dict[str, list[ImageEntry]]:
    """Return examples for each of the rarest classes, evenly spaced from the most confident image to the least."""
    examples, confidences = {}, outputs.predictions.confidences
    labels = sorted(set(outputs.added_labels.tolist()), key=outputs.split.labeled_counts.__getitem__)
    for label in labels[:_MAX_EXAMPLE_CLASSES]:
        indices = sorted(outputs.added_indices[outputs.added_labels == label], key=lambda index: -confidences[index])
        ranks = np.unique(np.linspace(0, len(indices) - 1, _EXAMPLES_PER_CLASS).round().astype(int))
        examples[outputs.split.classes[label]] = _build_image_entries(outputs, np.take(indices, ranks))
    return examples


def _build_image_entries(outputs: RunOutputs, indices: Indices) -> list[ImageEntry]:
    """Return an entry for each image at `indices`. Only the first `_MAX_THUMBNAILS` have a thumbnail."""
    split, (confidences, class_names) = outputs.split, outputs.predictions
    entries: list[ImageEntry] = [
        {
            "image": format_relative_path(split.names[index], split.root),
            "label": class_names[index],
            "confidence": confidences[index],
        }
        for index in indices
    ]
    images = (split.images[index] for index in indices[:_MAX_THUMBNAILS])
    for entry, jpeg in zip(entries, encode_thumbnails(images, THUMBNAIL_SIZE, outputs.resize_spec), strict=False):
        entry["jpeg"] = jpeg
    return entries
