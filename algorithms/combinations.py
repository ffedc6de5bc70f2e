"""SimiS with USB's other long-tailed methods, as in the paper's Table 4. Each trains on the expanded labeled set."""

from semilearn.core.utils import IMB_ALGORITHMS
from semilearn.imb_algorithms.abc.abc import ABC
from semilearn.imb_algorithms.cossl.cossl import CoSSL
from semilearn.imb_algorithms.daso.daso import DASO
from torch import Tensor

from .simis import SimiS


@IMB_ALGORITHMS.register("abc_simis")
class ABCSimiS(SimiS, ABC):
    """SimiS with ABC's balanced head."""

    def compute_abc_loss(self, y_lb: Tensor, **logits: object) -> Tensor:
        """Return ABC's loss of `logits`. A copy of `y_lb` keeps logit adjustment from a head that balances itself."""
        return super().compute_abc_loss(y_lb=y_lb.clone(), **logits)


@IMB_ALGORITHMS.register("daso_simis")
class DASOSimiS(SimiS, DASO):
    """SimiS with DASO's pseudo-labels."""


@IMB_ALGORITHMS.register("cossl_simis")
class CoSSLSimiS(SimiS, CoSSL):
    """SimiS with CoSSL's classifier."""
