"""SimiS and logit adjustment as hooks, which `register_hook` attaches to any USB algorithm."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import AfterValidator, NonNegativeFloat
from semilearn.core import AlgorithmBase
from torch import Tensor
from torch.nn.functional import one_hot

from usb_simis.errors import InputError
from usb_simis.functional import selection
from usb_simis.functional.class_counts import compute_imbalance_ratio
from usb_simis.functional.priors import compute_log_prior
from usb_simis.scoped_patch import patch_temporarily
from usb_simis.settings.schema import Fraction, MethodSettings, PositiveFraction, RepeatCount
from usb_simis.settings.validation import validate_settings
from usb_simis.training.any_algorithm import get_class_names, get_distributed_context, get_metrics_logger, get_traits
from usb_simis.training.data.labeled_set import build_unaugmented_loader, count_labels, open_labeled_set
from usb_simis.training.evaluation import compute_logits
from usb_simis.training.hooks.scoped import ScopedHook
from usb_simis.training.labeled_set_sync import synchronize_labeled_set
from usb_simis.training.method import StatefulHook
from usb_simis.training.types import StateDict

type MarginalName = Literal["expanded", "labeled", "estimated"]

_MAX_LOGGED_CLASSES = 10


def _check_marginal(values: list[float]) -> list[float]:
    if not any(values):
        raise ValueError("at least one value must be above 0")
    return values


class SimiSSettings(MethodSettings):
    """The settings of `simis`, which docs/methods.md describes."""

    simis_marginal: MarginalName | Annotated[list[NonNegativeFloat], AfterValidator(_check_marginal)] = "expanded"
    simis_beta: selection.Beta | NonNegativeFloat = "N/K"
    simis_sort: selection.Sort = "confidence"
    simis_share: PositiveFraction | None = None
    simis_repeat: RepeatCount = 1
    simis_balance: Fraction = 0
    simis_la: bool = False
    simis_tau: NonNegativeFloat = 1.0


class SimiSHook(StatefulHook[AlgorithmBase]):
    """After each epoch, adds the most confident pseudo-labels of the rarer classes to the original labeled set.

    `marginal`, `beta`, `sort`, `share`, `repeat` and `balance` are the `simis_*` settings of those names. An invalid
    value raises InputError. Checkpoints store the state under this class's name.

    Attributes:
        added: The indices of the added items in the unlabeled set.
        labels: Their pseudo-labels.
    """

    trains_on_added, affects_prediction = True, False

    def __init__(
        self,
        marginal: MarginalName | Sequence[float] = "expanded",
        beta: selection.Beta | float = "N/K",
        sort: selection.Sort = "confidence",
        share: float | None = None,
        repeat: int = 1,
        balance: float = 0,
    ) -> None:
        values = {
            "marginal": marginal,
            "beta": beta,
            "sort": sort,
            "share": share,
            "repeat": repeat,
            "balance": balance,
        }
        self.settings = validate_settings(SimiSSettings, {f"simis_{name}": value for name, value in values.items()})
        self.added = self.labels = torch.zeros(0, dtype=torch.long)
        self.completed_epochs = 0

    def state_dict(self, algorithm: AlgorithmBase) -> StateDict:
        """Return the items that are added in the run of `algorithm`."""
        return {"added": self.added, "labels": self.labels, "epochs_done": self.completed_epochs}

    def load_state_dict(self, algorithm: AlgorithmBase, state: StateDict) -> None:
        """Restore the added items of `algorithm` from `state`."""
        self.added, self.labels, self.completed_epochs = state["added"], state["labels"], state["epochs_done"]

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Open the labeled set of `algorithm` and, on a resume, add the saved items to it."""
        loaders, self._last_expansion_step = algorithm.loader_dict, -1
        self.labeled_set = open_labeled_set(loaders["train_lb"], loaders["train_ulb"].dataset)
        self.labeled_counts = np.bincount(self.labeled_set.labels, minlength=algorithm.num_classes)
        if algorithm.epochs == 1 and self.trains_on_added:
            algorithm.print_fn("SimiS adds items between epochs, so with epoch: 1 it adds none")
        if algorithm.it == 0:
            self.added, self.labels, self.completed_epochs = self.added[:0], self.labels[:0], 0
            if self.settings.simis_balance:
                self._update_labeled_set(algorithm)
            return
        self._update_labeled_set(algorithm, is_resume=True)
        if algorithm.start_epoch > self.completed_epochs:
            # USB saves an epoch's last checkpoint before that epoch's expansion.
            algorithm.epoch = algorithm.start_epoch - 1
            self.after_train_epoch(algorithm)

    def after_train_epoch(self, algorithm: AlgorithmBase) -> None:
        """Replace the items that are added to the labeled set of `algorithm`."""
        if algorithm.it == self._last_expansion_step:  # A resumed managed run repeats what `before_run` has done.
            return
        self._last_expansion_step = algorithm.it
        if len(self.labeled_set.candidates):
            self.added, self.labels = self.select_items(algorithm)
            if self.trains_on_added:
                self._update_labeled_set(algorithm)
        self.completed_epochs = algorithm.epoch + 1
        self._log_expansion(algorithm)

    def _update_labeled_set(self, algorithm: AlgorithmBase, is_resume: bool = False) -> None:
        """On a resume, the algorithm's state for each item is still valid."""
        original_count, used = len(self.labeled_set.labels), slice(None if self.trains_on_added else 0)
        added, added_labels = self.added[used], self.labels[used]
        labels = torch.cat([torch.from_numpy(self.labeled_set.labels), added_labels])
        repeat = self.settings.simis_repeat if len(added) else 1
        repeat_counts = selection.compute_repeat_counts(labels, original_count, repeat, self.settings.simis_balance)
        self.labeled_set.set_added_items(added.numpy(), added_labels.numpy(), repeat_counts.numpy())
        synchronize_labeled_set(algorithm, int(repeat_counts.sum()) if is_resume else original_count)

    def select_items(self, algorithm: AlgorithmBase) -> tuple[Tensor, Tensor]:
        """Return the indices and the pseudo-labels of the items to add for `algorithm`, the same on every rank."""

        def score_shard(indices: NDArray[np.int64]) -> Tensor:
            loader = build_unaugmented_loader(algorithm, self.labeled_set.unlabeled_set, indices, None)
            return torch.from_numpy(compute_logits(algorithm, loader).logits)

        context = get_distributed_context(algorithm)
        context.broadcast_buffers(algorithm.model, algorithm.ema_model)
        logits = torch.cat(context.map_shards(self.labeled_set.candidates, score_shard))
        return context.broadcast_result(
            lambda: self._select_by_quota(logits, algorithm.args.seed * 2**31 + algorithm.epoch)
        )

    def _select_by_quota(self, logits: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        settings, counts, predicted = self.settings, self.labeled_counts.tolist(), logits.argmax(1)
        priorities = selection.compute_priorities(logits, settings.simis_sort, torch.Generator().manual_seed(seed))
        if settings.simis_share:
            quotas = selection.compute_fractional_quotas(
                predicted.bincount(minlength=len(counts)).tolist(), settings.simis_share
            )
        else:
            beta = selection.compute_beta(settings.simis_beta, counts, len(self.labeled_set.unlabeled_set))
            quotas = selection.compute_quotas(self._compute_marginal(logits), beta)
        selected = selection.select_by_quota(predicted, priorities, quotas)
        return torch.from_numpy(self.labeled_set.candidates)[selected], predicted[selected]

    def _count_added(self) -> NDArray[np.int64]:
        return np.bincount(self.labels.numpy(), minlength=len(self.labeled_counts))

    def _compute_marginal(self, logits: Tensor) -> Sequence[float]:
        match self.settings.simis_marginal:
            case "expanded":
                return list((self.labeled_counts + self._count_added()).tolist())
            case "labeled":
                return list(self.labeled_counts.tolist())
            case "estimated":
                return logits.softmax(1).mean(0).tolist()
            case marginal:
                return marginal

    def _log_expansion(self, algorithm: AlgorithmBase) -> None:
        counts = dict(zip(get_class_names(algorithm), self._count_added().tolist(), strict=True))
        ratio = compute_imbalance_ratio((self.labeled_counts + self._count_added()).tolist())
        values = {"simis/added": len(self.added), "simis/imbalance_ratio": ratio}
        values |= {f"simis/added/{name}": count for name, count in counts.items()}
        largest = [
            f"'{name}' {counts[name]}" for name in sorted(counts, key=lambda name: -counts[name]) if counts[name]
        ]
        if (other_count := len(largest) - _MAX_LOGGED_CLASSES) > 0:
            largest[_MAX_LOGGED_CLASSES:] = [f"and {other_count} more classes"]
        message = f"SimiS after epoch {self.completed_epochs}: {len(self.added)} added"
        message += f"{f' ({", ".join(largest)})' if largest else ''}; imbalance ratio {ratio:.1f}"
        hidden_labels = self.labeled_set.get_hidden_labels()[self.added.numpy()]
        if (hidden_labels >= 0).any():
            values["simis/precision"] = float((hidden_labels == self.labels.numpy())[hidden_labels >= 0].mean())
            message += f"; pseudo-label precision {values['simis/precision']:.3f}"
        get_metrics_logger(algorithm).log_metrics(values, message)


class LogitAdjustmentHook(ScopedHook):
    """Adds `tau` log P(class) to the logits in the labeled loss only. P is the prior of the epoch's labeled set.

    `smoothing` moves that fraction of each label to P. The algorithm must call `self.ce_loss(logits, y_lb)`, or its
    first step raises InputError.
    """

    corrects_class_prior = True

    def __init__(self, tau: float = 1.0, smoothing: float = 0) -> None:
        self.tau, self.smoothing = tau, smoothing
        self._batch_labels: Tensor | None = None
        self._has_adjusted_step = self._has_ever_adjusted = False

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Intercept the batches and the cross-entropy of `algorithm`."""
        super().before_run(algorithm)
        process_batch: Callable[..., StateDict] = algorithm.process_batch
        self._has_ever_adjusted, self._mixes_labels = False, get_traits(algorithm).mixes_labels

        def record_labels(*args: object, **kwargs: object) -> StateDict:
            batch = process_batch(*args, **kwargs)
            self._batch_labels = batch.get("y_lb")
            return batch

        self.exit_stack.enter_context(patch_temporarily(algorithm, process_batch=record_labels))
        self.exit_stack.enter_context(algorithm.ce_loss.register_forward_pre_hook(self._adjust_loss_arguments))

    def before_train_epoch(self, algorithm: AlgorithmBase) -> None:
        """Take the prior from the current labeled set of `algorithm`."""
        counts = count_labels(algorithm.loader_dict["train_lb"].dataset, algorithm.num_classes)
        log_prior = compute_log_prior(counts).to(next(algorithm.model.parameters()).device)
        self.adjustment, self.class_prior = self.tau * log_prior, log_prior.softmax(0)

    def _adjust_loss_arguments(self, _: object, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """USB's methods also call `ce_loss` for other terms. The labeled one takes the batch's own labels."""
        logits, targets, *other_arguments = arguments
        is_labeled_loss = targets is self._batch_labels or (self._mixes_labels and not self._has_adjusted_step)
        if self._batch_labels is None or not is_labeled_loss:
            return arguments
        self._has_adjusted_step = self._has_ever_adjusted = True
        if self.smoothing:
            targets = targets if targets.shape == logits.shape else one_hot(targets, logits.shape[1]).to(logits.dtype)
            targets = targets.lerp(self.class_prior.to(targets.dtype), self.smoothing)
        return logits + self.adjustment, targets, *other_arguments

    def after_train_step(self, algorithm: AlgorithmBase) -> None:
        """Check that `algorithm` has a labeled loss to adjust."""
        if not self._has_ever_adjusted:  # The replay of a CUDA graph calls no hook.
            raise InputError(
                f"logit adjustment needs algorithm '{algorithm.algorithm}' to call self.ce_loss(logits, y_lb)"
            )
        self._batch_labels, self._has_adjusted_step = None, False
