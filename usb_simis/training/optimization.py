"""A managed run's optimizer and learning rate schedule."""

import torch
from semilearn.core.utils import get_cosine_schedule_with_warmup, get_optimizer
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..functional.schedules import compute_linear_lr_factor
from ..settings.schema import RunSettings


def build_optimizer(model: nn.Module, settings: RunSettings) -> Optimizer:
    """Return USB's optimizer for `model`, fused if `settings.fast` is set."""
    optimizer: Optimizer = get_optimizer(
        model, settings.optim, settings.lr, settings.momentum, settings.weight_decay, settings.layer_decay
    )
    if settings.fast:
        for group in optimizer.param_groups:
            group["fused"] = True
        if isinstance(optimizer, SGD):
            optimizer.register_step_pre_hook(_initialize_momentum)
    return optimizer


def _initialize_momentum(optimizer: Optimizer, *_: object) -> None:
    """Fused SGD fails on a weight whose first gradient comes late, as those of CoSSL's and TRAS's heads do."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and weight not in optimizer.state:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def build_scheduler(optimizer: Optimizer, settings: RunSettings) -> LambdaLR:
    """Return the schedule of `optimizer` that `settings.lr_schedule` names."""
    steps, warmup_steps = settings.num_train_iter, settings.num_warmup_iter
    if settings.lr_schedule == "linear":
        return LambdaLR(optimizer, lambda step: compute_linear_lr_factor(step, steps, warmup_steps))
    # With no cycles, USB's cosine is constant after the warm-up.
    cycles = {} if settings.lr_schedule == "cosine" else {"num_cycles": 0}
    return get_cosine_schedule_with_warmup(optimizer, steps, num_warmup_steps=warmup_steps, **cycles)
