"""Finishes a managed run: scores and calibrates its model, and writes the model file, the results and the report."""

import os
from itertools import filterfalse
from typing import cast

import torch
from torch import Tensor

from ..data.splitting import Split
from ..errors import InputError
from ..functional.cluster_metrics import FuzzyMetrics
from ..runs.directory import BEST_CHECKPOINT, RESULTS
from ..runs.schemas import SplitMetrics
from ..settings.traits import get_method_name
from .base import ManagedAlgorithm
from .calibration import calibrate_model
from .checkpoints import read_checkpoint
from .cluster_results import ClusterEvaluation
from .evaluation import build_stored_loader, compute_logits
from .hooks.metrics import MetricsHook
from .labeled_logits import LabeledLogits
from .method import StatefulHook
from .model_export import write_model_file
from .output_cache import OutputCache
from .run_review import CROSS_VALIDATED, collect_run_outputs, summarize_held_out_split, write_review


def write_results(algorithm: ManagedAlgorithm, metrics_hook: MetricsHook) -> dict[str, float]:
    """Save and score the best model of `algorithm` on the validation set, or else its final one.

    `metrics_hook` has timed the run. Returns the headline metrics, for USB's `results_dict`.
    """
    settings, data, split = algorithm.run_settings, algorithm.run_data, algorithm.run_data.split
    model_step = _restore_best_model(algorithm)
    if split and split.root and (missing := _list_missing_images(split)):
        message = "%d images have been removed since the run read them, such as %s. It used its copies"
        algorithm.logger.warning(message, len(missing), missing[0])
    algorithm.enable_output_cache()
    algorithm.before_saving()
    held_out = _predict_held_out_splits(algorithm)
    image_logits = None if split is None else _compute_image_logits(algorithm, split, held_out)
    calibration = calibrate_model(held_out.get("val"), data.frozen, image_logits)
    held_out = {
        name: LabeledLogits(logits / calibration.temperature, labels) for name, (logits, labels) in held_out.items()
    }
    outputs = None if image_logits is None else collect_run_outputs(algorithm, image_logits, calibration.temperature)

    clusters, metrics = ClusterEvaluation(algorithm), dict[str, SplitMetrics]()
    for name, result in held_out.items():
        fuzzy_metrics = FuzzyMetrics() if name == CROSS_VALIDATED else clusters.compute_metrics(name, result.logits)
        summary = result.compute_metrics().build_summary(data.classes, algorithm.labeled_counts)
        metrics[name] = cast(SplitMetrics, {**summary, **fuzzy_metrics})
    review: dict[str, object] = {"calibration": calibration._asdict()}
    if held_out:
        name = list(held_out)[-1]
        scored = summarize_held_out_split(name, held_out[name], outputs, data.frozen)
        review["scored"] = {"role": name, **scored}
        if name == CROSS_VALIDATED:
            metrics[name]["balanced_accuracy_interval"] = scored["interval"]

    algorithm.output_cache = OutputCache()
    write_model_file(algorithm, model_step, calibration.temperature)
    results = {
        "method": get_method_name(algorithm.saved_settings),
        "algorithm": settings.algorithm,
        "seed": settings.seed,
    }
    results |= {"steps": algorithm.get_global_step(), "model_step": model_step}
    results |= {"seconds": round(metrics_hook.elapsed_seconds, 2), "classes": data.classes}
    algorithm.run_directory.write_json(RESULTS, {**results, **metrics, **clusters.summarize_clusters()})
    write_review(algorithm, review, outputs, clusters)
    return {
        f"{name}/{key}": value
        for name, summary in metrics.items()
        for key, value in (("balanced_accuracy", summary["balanced_accuracy"]), ("accuracy", summary["accuracy"]))
    }


def _restore_best_model(algorithm: ManagedAlgorithm) -> int:
    """Load the best checkpoint if a validation set selected one, and return the step of the model to save."""
    path = algorithm.run_directory / BEST_CHECKPOINT
    if algorithm.run_data.evaluation_split != "val" or not path.exists():
        return algorithm.completed_steps
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        raise InputError(f"{error}. Remove it and --resume, to finish with the last step's model") from None
    algorithm.load_for_prediction(checkpoint)
    for name, hook in algorithm.hooks_dict.items():
        if isinstance(hook, StatefulHook) and hook.affects_prediction:
            hook.load_state_dict(algorithm, checkpoint[name])
    algorithm.epoch = checkpoint["epoch"] - 1
    return int(checkpoint["it"])


def _list_missing_images(split: Split) -> list[str]:
    paths = (split.names[index] for indices in split.indices_by_split.values() for index in indices)
    return list(filterfalse(os.path.exists, paths))


def _predict_held_out_splits(algorithm: ManagedAlgorithm) -> dict[str, LabeledLogits]:
    """With no held-out split, return the frozen model's out-of-fold logits for the labeled images."""
    split_names, frozen = {"eval": algorithm.run_data.evaluation_split, "test": "test"}, algorithm.run_data.frozen
    results: dict[str, LabeledLogits] = {
        split_name: compute_logits(algorithm, algorithm.loader_dict[key])
        for key, split_name in split_names.items()
        if key in algorithm.loader_dict
    }
    if results or frozen is None or not frozen.folds.is_scored.any():
        return results
    logits, labels = frozen.get_scored_outputs()
    return {CROSS_VALIDATED: LabeledLogits(logits.numpy(), labels.numpy())}


def _compute_image_logits(algorithm: ManagedAlgorithm, split: Split, held_out: dict[str, LabeledLogits]) -> Tensor:
    """Return the saved model's logits for each image of the store, reusing those in `held_out`."""
    logits = torch.zeros(len(split.labels), len(split.classes))
    for name, indices in split.indices_by_split.items():
        if len(indices):
            result = held_out.get(name) or compute_logits(algorithm, build_stored_loader(algorithm, indices))
            logits[indices] = torch.from_numpy(result.logits)
    return logits
