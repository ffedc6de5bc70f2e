"""`simis_plus`: the labeled set is expanded toward balance, and its class means pseudo-label and help to predict."""

from semilearn.core.utils import IMB_ALGORITHMS
from torch import Tensor

from usb_simis.extension import AlgorithmTraits, Method
from usb_simis.training import checkpoint_keys
from usb_simis.training.types import StateDict

from ..hooks import LogitAdjustmentHook
from .hooks import ExpansionHook, PseudoLabelHook
from .prototype_head import PrototypeHead
from .settings import SimiSPlusSettings


@IMB_ALGORITHMS.register("simis_plus")
class SimiSPlus(Method[SimiSPlusSettings]):
    """SimiS with a prototype head, over any base algorithm."""

    traits = AlgorithmTraits(corrects_class_prior=True, supports_cuda_graphs=True)

    def set_hooks(self) -> None:
        """Register the expansion, the logit adjustment and, over FixMatch's step, the teacher's pseudo-labels."""
        super().set_hooks()
        settings, traits = self.settings, self.run_settings.traits
        # Hard pseudo-labels only harm a net that already has a loss on the unlabeled items.
        trains_on_added = (
            not traits.uses_unlabeled_data if settings.simis_plus_train is None else settings.simis_plus_train
        )
        self.expansion_hook = ExpansionHook(self, trains_on_added)
        self.expansion_hook.set_prediction_head(None)
        self.register_hook(self.expansion_hook, checkpoint_keys.SIMIS)
        self.register_hook(LogitAdjustmentHook(smoothing=self.run_settings.la_smoothing))
        if traits.has_fixmatch_step and settings.simis_plus_teach:
            self.register_hook(PseudoLabelHook(self.expansion_hook))

    def before_evaluation(self) -> None:
        """Fit the head that predicts."""
        super().before_evaluation()
        head = self.expansion_hook.fit_current_head(may_be_saved=self.run_data.evaluation_split == "val")
        self.expansion_hook.set_prediction_head(head)

    def before_saving(self) -> None:
        """Cross-validate any frozen model with the expansion, so that its score includes what that adds."""
        super().before_saving()
        if self.run_data.frozen:
            self.run_data.frozen.cross_validate_expansion(self.settings.simis_share, self.settings.simis_repeat)

    def load_for_prediction(self, checkpoint: StateDict) -> None:
        """Also restore the head of `checkpoint`."""
        super().load_for_prediction(checkpoint)
        state = checkpoint[checkpoint_keys.SIMIS]["head"]
        self.expansion_hook.set_prediction_head(state and PrototypeHead(**state))

    def get_logit_offset(self) -> Tensor:
        """Return the head's balancing offset."""
        head = self.expansion_hook.head
        return head.offset if head else super().get_logit_offset()
