from collections.abc import Callable, KeysView, Mapping
from typing import Any

from semilearn.core import AlgorithmBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

class Register:
    def register[T](self, name: str) -> Callable[[T], T]: ...
    def keys(self) -> KeysView[str]: ...
    def __contains__(self, name: object) -> bool: ...
    def __getitem__(self, name: str) -> type[AlgorithmBase]: ...
    def __setitem__(self, name: str, value: type) -> None: ...

ALGORITHMS: Register
IMB_ALGORITHMS: Register
build: Any
misc: Any

class EMA:
    decay: float
    shadow: dict[str, Tensor]
    def __init__(self, model: nn.Module, decay: float) -> None: ...
    def update(self) -> None: ...

class TBLog:
    writer: Any  # Only with `use_tensorboard`.
    def __init__(self, tb_dir: str, file_name: str, use_tensorboard: bool = False) -> None: ...
    def update(self, log_dict: Mapping[str, float], it: int) -> None: ...

def get_optimizer(
    net: nn.Module, optim_name: str, lr: float, momentum: float, weight_decay: float, layer_decay: float
) -> Optimizer: ...
def get_cosine_schedule_with_warmup(
    optimizer: Optimizer, num_training_steps: int, num_cycles: float = ..., num_warmup_steps: int = 0
) -> LambdaLR: ...
