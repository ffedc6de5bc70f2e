"""Scores a `Network` on labeled images."""

import logging
import os
from pathlib import Path
from typing import NotRequired

import numpy as np

from ..data.annotations import read_source
from ..data.source import describe_issues
from ..data.splitting import CHECK_SIZE, Indices, Split, decode_source
from ..errors import InputError
from ..functional.cluster_metrics import FuzzyMetrics, compute_fuzzy_metrics
from ..functional.ground_truth import GroundTruth
from ..functional.metrics import ClassificationMetrics, MetricsSummary
from ..settings.schema import TableSettings
from .leakage import find_seen_images
from .network import Network
from .prediction import compute_image_outputs

logger = logging.getLogger(__name__)


class EvaluationResult(MetricsSummary, FuzzyMetrics):
    """The metrics on the `split` that was scored. The field names are the keys of `evaluate --json`.

    `excluded_training_images`, if present, counts the images that were not scored because the model's run used them.
    """

    split: str
    excluded_training_images: NotRequired[int]


def evaluate_network(
    network: Network, model_path: Path, data: str | os.PathLike[str], settings: TableSettings
) -> EvaluationResult:
    """Score `network`, which was read from `model_path`, on `data`, whose tables are read with `settings`.

    `Model.evaluate` documents which images are scored, and the errors.
    """
    metadata = network.metadata
    source = read_source(data, settings, metadata.renamed, known_classes=metadata.classes)
    split = decode_source(source, network.resize_spec._replace(size=CHECK_SIZE))
    for line in describe_issues(split.problems):
        logger.warning("%s", line)
    split_name = "test" if source.test.images else "val" if source.val.images else "labeled"
    is_seen = find_seen_images(network, model_path, split, split_name)
    indices, seen_count = split.indices_by_split[split_name][~is_seen], int(is_seen.sum())
    if seen_count:
        logger.warning("%d images are not scored, because the model's run was trained or validated on them", seen_count)
    if not len(indices):
        reason = f": the model has seen all {seen_count}. Pass images that it was not trained on" if seen_count else ""
        raise InputError(f"{data} has no {split_name} image that can be scored{reason}")
    if unknown_classes := sorted({split.classes[label] for label in split.labels[indices]} - set(metadata.classes)):
        raise InputError(f"{data} has classes that the model does not know: {', '.join(unknown_classes)}")

    truth, paths = _build_ground_truth(split, indices, metadata.classes), [split.names[index] for index in indices]
    outputs = compute_image_outputs(network, paths, "Evaluating")
    for path, info in zip(paths, outputs.infos, strict=True):
        if info.error:
            raise InputError(f"{path} is {info.error}")
    logits, cluster_classes = outputs.logits.numpy(), network.heads.classes.cpu().numpy() if network.heads else None
    metrics = ClassificationMetrics.from_predictions(truth.labels, logits.argmax(1), len(metadata.classes))
    result: EvaluationResult = {
        "split": split_name,
        **metrics.build_summary(metadata.classes, metadata.labeled_counts),
        **compute_fuzzy_metrics(truth, logits, outputs.assignments, cluster_classes),
        "excluded_training_images": seen_count,
    }
    if not seen_count:
        del result["excluded_training_images"]
    return result


def _build_ground_truth(split: Split, indices: Indices, model_classes: list[str]) -> GroundTruth:
    """Return the labels and votes of the images at `indices`, with the class order of `model_classes`."""
    labels, votes, fine_labels = split.get_ground_truth(indices)
    label_by_name = {name: label for label, name in enumerate(model_classes)}
    if votes is not None:
        votes = votes @ (np.array(split.classes)[:, None] == np.array(model_classes))
    return GroundTruth(np.array([label_by_name[split.classes[label]] for label in labels]), votes, fine_labels)
