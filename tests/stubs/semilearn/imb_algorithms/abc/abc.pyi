from typing import Any

from semilearn.core import ImbAlgorithmBase
from torch import Tensor

class ABC(ImbAlgorithmBase):
    def compute_abc_loss(self, *args: Any, **kwargs: Any) -> Tensor: ...
