"""Passes what a finished run knows about single images to the reports."""

import numpy as np
import torch
from torch import Tensor

from ..data.decoding import ResizeSpec
from ..frozen.prototype_model import FrozenModel
from ..functional.folds import find_groups, link_equal_values
from ..functional.priors import compute_log_prior
from ..reports.csv_files import write_label_next, write_predictions
from ..reports.label_review import build_image_review, summarize_held_out_predictions
from ..reports.run_outputs import RunOutputs
from ..reports.run_report import write_report
from ..runs.directory import REVIEW
from ..runs.schemas import HeldOutSummary
from . import checkpoint_keys
from .base import ManagedAlgorithm
from .calibration import select_reference_images
from .cluster_results import ClusterEvaluation
from .labeled_logits import LabeledLogits

CROSS_VALIDATED = "cross_validated"  # The key of the frozen model's out-of-fold metrics in results.json.


def collect_run_outputs(algorithm: ManagedAlgorithm, logits: Tensor, temperature: float) -> RunOutputs:
    """Return what the reports need of `algorithm`, whose `logits` for the stored images `temperature` calibrates."""
    split, frozen, preprocessing = algorithm.run_data.split, algorithm.run_data.frozen, algorithm.run_data.preprocessing
    assert split is not None and preprocessing is not None
    added = added_labels = np.zeros(0, dtype=np.int64)
    if simis_hook := algorithm.hooks_dict.get(checkpoint_keys.SIMIS):
        added, added_labels = split.unlabeled[simis_hook.added.numpy()], simis_hook.labels.numpy()
    out_of_fold_logits = None
    if frozen:
        out_of_fold_logits = frozen.out_of_fold_logits * torch.from_numpy(frozen.folds.is_predictable)[:, None]
    log_prior, resize_spec = _compute_learned_log_prior(algorithm), ResizeSpec.from_preprocessing(preprocessing)
    seed = algorithm.run_settings.seed
    return RunOutputs(split, logits, log_prior, out_of_fold_logits, added, added_labels, resize_spec, seed, temperature)


def _compute_learned_log_prior(algorithm: ManagedAlgorithm) -> Tensor:
    """Return what the labeled class prior adds to the logits, which is nothing if the method corrects for it."""
    settings = algorithm.run_settings
    has_correcting_hook = any(getattr(hook, "corrects_class_prior", False) for hook in algorithm.hooks_dict.values())
    is_corrected = (
        settings.traits.corrects_class_prior or has_correcting_hook or bool(algorithm.get_logit_offset().any())
    )
    net_weight = 1 - (settings.frozen_weight or 0) if settings.frozen_net else 1
    return (0 if is_corrected else net_weight) * compute_log_prior(algorithm.labeled_counts)


def summarize_held_out_split(
    split_name: str, result: LabeledLogits, outputs: RunOutputs | None, frozen: FrozenModel | None
) -> HeldOutSummary:
    """Return the report's figures for the `result` on `split_name`, given the run's `outputs` and `frozen` model."""
    groups = saved_confidence = None
    if outputs and frozen and split_name == CROSS_VALIDATED:
        groups = frozen.folds.groups[frozen.folds.is_scored]
        saved_confidence = np.take(outputs.predictions.confidences, select_reference_images(outputs.split))
    elif outputs:
        names = [outputs.split.groups[index] for index in outputs.split.indices_by_split[split_name]]
        groups = find_groups(len(names), link_equal_values(names)) if len(set(names)) > 1 else None
    return summarize_held_out_predictions(*result, groups, saved_confidence)


def write_review(
    algorithm: ManagedAlgorithm, review: dict[str, object], outputs: RunOutputs | None, clusters: ClusterEvaluation
) -> None:
    """Add the `outputs` and `clusters` of `algorithm` to `review`, and write it with the tables and the report."""
    directory, settings = algorithm.run_directory, algorithm.run_settings
    if outputs:
        input_paths = [settings.data_dir, *settings.extra_labels]
        if len(outputs.split.labeled):
            review |= build_image_review(outputs)
        if clusters.assignments is not None:
            review["gallery"] = clusters.write_gallery(outputs, input_paths)
        if outputs.split.root:
            write_predictions(directory, outputs)
            review["label_next_file"] = write_label_next(directory, outputs, input_paths)
    directory.write_json(REVIEW, review)
    write_report(directory)
