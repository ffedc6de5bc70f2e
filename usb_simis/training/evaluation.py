"""Scores a loader through an algorithm's `evaluate`, which may be USB's, a managed run's or the method's own."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import SupportsIndex

import numpy as np
import torch
from semilearn.core import AlgorithmBase
from torch import Tensor

from ..errors import InputError
from ..nets.devices import redirect_cuda_calls
from ..scoped_patch import patch_temporarily
from .base import ManagedAlgorithm
from .data.builder import build_stored_dataset
from .data.labeled_set import Indices, build_sequential_loader, build_unaugmented_loader
from .ema import FusedEMA
from .labeled_logits import LabeledLogits
from .metrics_logger import flatten_metrics
from .net_setup import unwrap_model
from .types import LabeledBatch, Loader


class _RecordingLoader:
    """Records the labels and store indices of the batches, and replaces unknown labels, on which a loss may fail."""

    def __init__(self, batches: Iterable[LabeledBatch]) -> None:
        self.batches = batches
        self.labels: list[Tensor] = []
        self.store_indices: list[Tensor] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self.batches, name)

    def __len__(self) -> SupportsIndex:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[LabeledBatch]:
        self.labels, self.store_indices = [], []
        for batch in self.batches:
            self.labels.append(torch.as_tensor(batch["y_lb"]).long().cpu())
            self.store_indices += [batch["row"]] if "row" in batch else []
            yield batch | {"y_lb": self.labels[-1].clamp(min=0)}


def compute_logits(algorithm: AlgorithmBase, loader: Iterable[LabeledBatch], use_ema: bool = True) -> LabeledLogits:
    """Return the logits that `algorithm` predicts for `loader`, with the EMA weights if `use_ema`."""
    return _call_evaluate(algorithm, loader, "predict", use_ema)[0]


def compute_evaluation_metrics(algorithm: ManagedAlgorithm) -> dict[str, float]:
    """Return the metrics of `algorithm` on its evaluation set, with any further ones that its `evaluate` returns."""
    result, method_metrics = _call_evaluate(algorithm, algorithm.loader_dict["eval"], "eval", use_ema=True)
    metrics = result.compute_usb_metrics(algorithm.labeled_counts)
    return method_metrics | {f"eval/{key}": value for key, value in metrics.items()}


def _call_evaluate(
    algorithm: AlgorithmBase, loader: Iterable[LabeledBatch], name: str, use_ema: bool
) -> tuple[LabeledLogits, dict[str, float]]:
    recorder, evaluate = _RecordingLoader(loader), algorithm.evaluate
    attributes: dict[str, object] = {"loader_dict": algorithm.loader_dict | {name: recorder}}
    if isinstance(algorithm, ManagedAlgorithm):
        # An `evaluate` in USB's style swaps the EMA weights into `model`, which would leave out the EMA's buffers.
        model = unwrap_model(algorithm.ema_model if use_ema else algorithm.model)
        attributes |= {"model": model, "ema_model": model, "ema": FusedEMA(model, model, 0)}
        if algorithm.prototype_blend is not None:  # It needs the features, which no other `evaluate` returns.
            evaluate = partial(ManagedAlgorithm.evaluate, algorithm)
    with patch_temporarily(algorithm, **attributes), redirect_cuda_calls(next(algorithm.model.parameters()).device):
        values = evaluate(name, return_logits=True)
    if f"{name}/logits" not in values or not recorder.labels:
        raise InputError(
            f"evaluate(eval_dest, return_logits=True) of {type(algorithm).__name__} must score "
            "self.loader_dict[eval_dest], and return the logits under the key f'{eval_dest}/logits'"
        )
    logits = torch.as_tensor(values.pop(f"{name}/logits")).float()
    is_adjusted = values.pop(f"{name}/labels", None) is not None  # Only ManagedAlgorithm.evaluate returns them.
    if isinstance(algorithm, ManagedAlgorithm) and not is_adjusted:
        frozen_logits = algorithm.get_frozen_logits(
            torch.cat(recorder.store_indices) if recorder.store_indices else None
        )
        logits = algorithm.build_predictor(model).adjust_logits(logits.to(algorithm.get_device()), frozen_logits)
    return LabeledLogits(logits.cpu().numpy(), torch.cat(recorder.labels).numpy()), flatten_metrics(values)


def load_first_batch(algorithm: ManagedAlgorithm) -> LabeledBatch:
    """Return one batch of the labeled set of `algorithm` or, if that is empty, of its unlabeled set."""
    labeled_loader = algorithm.loader_dict["train_lb"]
    if len(labeled_loader.dataset):
        loader = build_sequential_loader(algorithm, labeled_loader.dataset)
    else:
        loader = build_unaugmented_loader(algorithm, algorithm.dataset_dict["train_ulb"], np.arange(1), None)
    batch: LabeledBatch = next(islice(loader, 1))
    return batch


def build_stored_loader(algorithm: ManagedAlgorithm, indices: Indices) -> Loader:
    """Return a loader of the unaugmented images at `indices` of the image store of `algorithm`."""
    return build_sequential_loader(algorithm, build_stored_dataset(algorithm.run_data, algorithm.run_settings, indices))
