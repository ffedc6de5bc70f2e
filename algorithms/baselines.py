"""Logit adjustment alone (Menon et al., ICLR 2021): the baselines that a long-tailed method must outperform."""

from pydantic import NonNegativeFloat
from semilearn.algorithms.fullysupervised import FullySupervised
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS
from torch import Tensor

from usb_simis.extension import AlgorithmTraits, Method, MethodSettings
from usb_simis.functional.priors import compute_log_prior

from .hooks import LogitAdjustmentHook


class SupervisedLASettings(MethodSettings):
    """The settings of `supervised_la`, which docs/methods.md describes."""

    supervised_la_tau: NonNegativeFloat = 1.0


class PosthocLASettings(MethodSettings):
    """The settings of `posthoc_la`, which docs/methods.md describes."""

    posthoc_la_tau: NonNegativeFloat = 1.0


@ALGORITHMS.register("supervised_la")
class SupervisedLA(Method[SupervisedLASettings], FullySupervised):
    """Training on the labeled set alone, with logit adjustment in the loss."""

    def set_hooks(self) -> None:
        """Register the logit adjustment."""
        super().set_hooks()
        self.register_hook(LogitAdjustmentHook(self.settings.supervised_la_tau, self.run_settings.la_smoothing))


@ALGORITHMS.register("fullysupervised_la")
class FullySupervisedLA(SupervisedLA):
    """A comparison's upper bound: as USB's `fullysupervised` is, it is also given the hidden labels."""


@IMB_ALGORITHMS.register("posthoc_la")
class PosthocLA(Method[PosthocLASettings]):
    """The base algorithm unchanged, with tau log P(labeled) subtracted at prediction."""

    traits = AlgorithmTraits(corrects_class_prior=True, supports_cuda_graphs=True)

    def get_logit_offset(self) -> Tensor:
        """Return -tau log P(labeled)."""
        return -self.settings.posthoc_la_tau * compute_log_prior(self.labeled_counts)


# USB's own files use this name, and its code knows only `crest`, whose defaults are those of CReST+.
if "crest+" not in IMB_ALGORITHMS:
    IMB_ALGORITHMS["crest+"] = IMB_ALGORITHMS["crest"]
