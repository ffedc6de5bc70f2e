"""SimiS and SimiS+LA (Chen et al., 2022, arXiv:2211.11086, withdrawn), over any base algorithm."""

from semilearn.core.utils import IMB_ALGORITHMS

from usb_simis.errors import InputError
from usb_simis.extension import AlgorithmTraits, Method
from usb_simis.training import checkpoint_keys

from .hooks import LogitAdjustmentHook, SimiSHook, SimiSSettings


class SimiSLASettings(SimiSSettings):
    """The settings of `simis`, with logit adjustment on by default."""

    simis_la: bool = True


@IMB_ALGORITHMS.register("simis")
class SimiS(Method[SimiSSettings]):
    """Expands the labeled set with pseudo-labels after each epoch."""

    traits = AlgorithmTraits(supports_cuda_graphs=True)

    def set_hooks(self) -> None:
        """Register the expansion and, with `simis_la`, the logit adjustment."""
        super().set_hooks()
        settings, marginal = self.settings, self.settings.simis_marginal
        if isinstance(marginal, list) and len(marginal) != self.num_classes:
            raise InputError(f"simis_marginal has {len(marginal)} values, for {self.num_classes} classes")
        names = ("marginal", "beta", "sort", "share", "repeat", "balance")
        self.register_hook(SimiSHook(*(getattr(settings, f"simis_{name}") for name in names)), checkpoint_keys.SIMIS)
        if settings.simis_la:
            self.register_hook(LogitAdjustmentHook(settings.simis_tau, self.run_settings.la_smoothing))


@IMB_ALGORITHMS.register("simis_la")
class SimiSLA(SimiS):
    """SimiS with logit adjustment."""

    settings_class = SimiSLASettings
