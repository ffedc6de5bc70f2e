"""The hooks of `simis_plus`: one expands the labeled set, and one replaces FixMatch's pseudo-labels."""

import torch
from semilearn.core import AlgorithmBase
from torch import Tensor

from usb_simis.extension import Method
from usb_simis.functional.expansion import compute_soft_targets
from usb_simis.nets.predictor import Predictor
from usb_simis.training.hooks.scoped import ScopedHook
from usb_simis.training.types import StateDict

from ..hooks import SimiSHook
from .prototype_head import PrototypeHead, fit_head
from .settings import SimiSPlusSettings

MAX_SCORED_ITEMS = 50_000
_SCORED_PER_DRAWN_ITEM = 1 / 4  # This bounds the teacher's fraction of an epoch's time.


class ExpansionHook(SimiSHook):
    """Fits the heads of `method`. With `trains_on_added`, the items that a head selects join the labeled set.

    Attributes:
        teacher: The head from the last epoch's end, which makes the pseudo-labels.
        head: The head from the last evaluation, which predicts.
    """

    def __init__(self, method: Method[SimiSPlusSettings], trains_on_added: bool) -> None:
        super().__init__(repeat=method.settings.simis_repeat, balance=method.settings.simis_balance)
        self.method, self.trains_on_added = method, trains_on_added
        self.teacher: PrototypeHead | None = None
        self.head: PrototypeHead | None = None
        self._last_fit: tuple[tuple[int, int], PrototypeHead] | None = None

    def state_dict(self, algorithm: AlgorithmBase) -> StateDict:
        """Return the added items of `algorithm`, and both heads."""
        heads = {"teacher": self.teacher, "head": self.head}
        return super().state_dict(algorithm) | {name: head and head._asdict() for name, head in heads.items()}

    def load_state_dict(self, algorithm: AlgorithmBase, state: StateDict) -> None:
        """Restore the added items of `algorithm`, and both heads, from `state`."""
        super().load_state_dict(algorithm, state)
        self.teacher, head = (state[name] and PrototypeHead(**state[name]) for name in ("teacher", "head"))
        self.set_prediction_head(head)

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Discard the teacher of an earlier run of `algorithm`."""
        self._last_fit = None
        if algorithm.it == 0:
            self.teacher = None
        super().before_run(algorithm)

    def fit_current_head(self, may_be_saved: bool = False) -> PrototypeHead:
        """Return a head for the current weights. One that `may_be_saved` is fitted on more items than a teacher is."""
        method, settings = self.method, self.method.run_settings
        max_items = MAX_SCORED_ITEMS
        if not (may_be_saved or self.trains_on_added or method.epoch + 1 >= method.epochs):
            drawn_count = settings.batch_size * settings.uratio * method.num_train_iter // method.epochs
            max_items = min(max_items, int(_SCORED_PER_DRAWN_ITEM * drawn_count))
        key = method.completed_steps, max_items  # An evaluation and an epoch's end often fall on one step.
        if self._last_fit is None or self._last_fit[0] != key:
            self._last_fit = key, fit_head(method, self.labeled_set, max_items)
        return self._last_fit[1]

    def set_prediction_head(self, head: PrototypeHead | None) -> None:
        """Make the method predict with `head`, or with its net alone."""
        method, frozen = self.method, self.method.run_data.frozen
        self.head, method.prototype_blend = head, head and head.build_blend(method.get_device())
        if frozen and head and head.frozen_directions is not None:
            frozen.prototypes = frozen.prototypes._replace(directions=head.frozen_directions)
            method.frozen_logits = frozen.compute_logits()

    def select_items(self, algorithm: AlgorithmBase) -> tuple[Tensor, Tensor]:
        """Fit a new teacher for `algorithm`, and return the items that it adds and their pseudo-labels."""
        self.teacher = self.fit_current_head()
        return self.teacher.added, self.teacher.labels


class PseudoLabelHook(ScopedHook):
    """Replaces FixMatch's pseudo-labels by the soft ones of the teacher of `expansion_hook`, weighted and adjusted."""

    def __init__(self, expansion_hook: ExpansionHook) -> None:
        self.expansion_hook, self.method = expansion_hook, expansion_hook.method

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Intercept the net's outputs and the consistency loss of `algorithm`."""
        super().before_run(algorithm)
        self.net, self.utilization = (
            self.method.get_net(algorithm.model),
            torch.zeros((), device=self.method.get_device()),
        )
        self.exit_stack.enter_context(self.net.register_forward_hook(self._record_outputs))
        handle = algorithm.consistency_loss.register_forward_pre_hook(
            self._replace_targets, with_kwargs=True, prepend=True
        )
        self.exit_stack.enter_context(handle)

    def before_train_epoch(self, algorithm: AlgorithmBase) -> None:
        """Take the current teacher for this epoch of `algorithm`."""
        head, device = self.expansion_hook.teacher, self.method.get_device()
        self.log_prior = (head.log_shares if head else torch.zeros(algorithm.num_classes)).to(device)
        offset = ((head.offset if head else 0) + self.method.get_empty_class_mask()).to(device) + self.log_prior
        self.teacher = Predictor(self.net, None, head and head.build_blend(device), offset)

    def _record_outputs(self, _: object, __: object, outputs: dict[str, Tensor]) -> None:
        self._outputs = outputs

    def _replace_targets(
        self, _: object, arguments: tuple[Tensor, ...], __: object
    ) -> tuple[tuple[object, ...], dict[str, Tensor]]:
        strong_logits, settings = arguments[0], self.method.settings
        # The net's last pass was over the labeled, weak and strong views together, or over the weak ones alone.
        weak_slice = slice(-2 * len(strong_logits), -len(strong_logits)) if self.method.use_cat else slice(None)
        with torch.no_grad(), torch.autocast(strong_logits.device.type, enabled=False):
            logits = self.teacher.compute_logits(
                {key: self._outputs[key][weak_slice].float() for key in ("logits", "feat")}
            )
            mask = (logits.softmax(1).amax(1) >= settings.simis_plus_cutoff).float()
            self.utilization.copy_(mask.mean())
            temperature, balance = settings.simis_plus_temperature, settings.simis_balance
            targets, weights = compute_soft_targets(logits, self.log_prior, temperature, balance)
        return (strong_logits + (1 - balance) * self.log_prior, targets, "ce"), {"mask": mask * weights}

    def after_train_step(self, algorithm: AlgorithmBase) -> None:
        """Make `algorithm` log the fraction of the teacher's pseudo-labels that were used."""
        algorithm.log_dict["train/util_ratio"] = self.utilization
