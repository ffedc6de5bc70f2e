import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from semilearn.algorithms.utils import SSL_Argument
from semilearn.core.hooks import Hook
from semilearn.core.utils import EMA, TBLog
from torch import Tensor, nn

algorithmbase: Any

class AlgorithmBase:
    args: Namespace
    algorithm: str
    num_classes: int
    ema_m: float
    epochs: int
    epoch: int
    start_epoch: int
    it: int
    num_train_iter: int
    num_eval_iter: int
    num_log_iter: int
    lambda_u: float
    use_cat: bool
    use_amp: bool
    amp_cm: Callable[[], AbstractContextManager[object]]
    resume: bool
    gpu: int | None
    rank: int
    distributed: bool
    world_size: int
    best_eval_acc: float
    best_it: int
    tb_log: TBLog | None
    print_fn: Callable[[str], None]
    dataset_dict: dict[str, Any]
    loader_dict: dict[str, Any]
    hooks_dict: dict[str, Any]
    _hooks: list[Hook]
    model: nn.Module
    ema_model: nn.Module
    ema: EMA
    optimizer: torch.optim.Optimizer
    ce_loss: nn.Module
    consistency_loss: nn.Module
    out_dict: dict[str, Tensor]
    log_dict: dict[str, object]
    results_dict: dict[str, float]

    def __init__(
        self,
        args: Namespace,
        net_builder: Callable[..., nn.Module],
        tb_log: TBLog | None = None,
        logger: logging.Logger | None = None,
    ) -> None: ...
    def set_dataset(self) -> dict[str, Any]: ...
    def set_data_loader(self) -> dict[str, Any]: ...
    def set_model(self) -> nn.Module: ...
    def set_optimizer(self) -> tuple[torch.optim.Optimizer, Any]: ...
    def set_hooks(self) -> None: ...
    def process_batch(self, input_args: list[str] | None = None, **batch: Any) -> dict[str, Any]: ...
    def process_out_dict(self, **values: Tensor) -> dict[str, Tensor]: ...
    def process_log_dict(self, **values: object) -> dict[str, object]: ...
    def train_step(self, *args: Any, **batch: Any) -> tuple[dict[str, Tensor], dict[str, object]]: ...
    def train(self) -> None: ...
    def warmup(self) -> None: ...  # Only a method with a `warmup_stage` has it.
    def evaluate(self, eval_dest: str = ..., out_key: str = ..., return_logits: bool = ...) -> dict[str, Any]: ...
    def get_save_dict(self) -> dict[str, Any]: ...
    def save_model(self, save_name: str, save_path: str) -> None: ...
    def load_model(self, load_path: str) -> dict[str, Any]: ...
    def check_prefix_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]: ...
    def register_hook(self, hook: Hook, name: str | None = None, priority: str | int = "NORMAL") -> None: ...
    def call_hook(self, fn_name: str) -> None: ...
    @classmethod
    def get_argument(cls) -> list[SSL_Argument]: ...

class ImbAlgorithmBase(AlgorithmBase): ...
