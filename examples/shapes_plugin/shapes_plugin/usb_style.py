"""A method in plain USB style."""

from semilearn.algorithms.fixmatch import FixMatch
from semilearn.core.utils import ALGORITHMS

from usb_simis.algorithms.hooks import LogitAdjustmentHook, SimiSHook


@ALGORITHMS.register("growing_fixmatch")
class ExpandingFixMatch(FixMatch):
    """FixMatch with an expanded labeled set and logit adjustment."""

    def set_hooks(self) -> None:
        """Register both hooks."""
        super().set_hooks()
        self.register_hook(SimiSHook(beta="N1"))
        self.register_hook(LogitAdjustmentHook())
