"""USB's exponential moving average (EMA) of the weights, as one fused update."""

import torch
from semilearn.core import AlgorithmBase
from semilearn.core.hooks import Hook
from semilearn.core.utils import EMA
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class FusedEMA(EMA):
    """Averages the weights of `model` into `ema_model` with `decay`. The shadow is that model's own memory.

    Batch norm's statistics are averaged too. USB copies them, which suits the averaged weights only where both have
    the same time constant.
    """

    def __init__(self, model: nn.Module, ema_model: nn.Module, decay: float) -> None:
        super().__init__(model, decay)
        self.weights: list[Tensor] = list(model.parameters())
        self.averages = [weight.data for weight in ema_model.parameters()]
        self.shadow = dict(zip(dict(model.named_parameters()), self.averages, strict=True))
        momenta = {
            statistic: layer.momentum
            for layer in model.modules()
            if isinstance(layer, _BatchNorm)
            for statistic in (layer.running_mean, layer.running_var)
        }
        # Each fused call takes tensors of one dtype and momentum.
        self.buffer_groups: dict[tuple[torch.dtype, float | None], tuple[list[Tensor], list[Tensor]]] = {}
        for ema_buffer, buffer in zip(ema_model.buffers(), model.buffers(), strict=True):
            ema_buffers, buffers = self.buffer_groups.setdefault((buffer.dtype, momenta.get(buffer)), ([], []))
            ema_buffers.append(ema_buffer)
            buffers.append(buffer)

    def load(self, ema_model: nn.Module) -> None:
        """Do nothing, because the shadow already is the memory of `ema_model`."""

    @torch.no_grad()
    def update(self) -> None:
        """Move the averages toward the current weights and statistics."""
        torch._foreach_lerp_(self.averages, self.weights, 1 - self.decay)
        for (_, momentum), (ema_buffers, buffers) in self.buffer_groups.items():
            if momentum:
                torch._foreach_lerp_(ema_buffers, buffers, compute_statistics_weight(self.decay, momentum))
            else:
                torch._foreach_copy_(ema_buffers, buffers)


def compute_statistics_weight(decay: float, momentum: float) -> float:
    """Return the update weight that gives statistics kept with `momentum` the mean age of weights kept with `decay`."""
    return 1 / max(1, 1 / (1 - decay) - 1 / momentum + 1)


def compute_warmup_decay(decay: float, step: int) -> float:
    """Return `decay`, lowered at an early `step` so that a short run's average is not mostly its initial weights."""
    return min(decay, (1 + step) / (10 + step))


class EMAHook(Hook):
    """Updates the EMA after each step. If `has_warmup`, the decay starts low."""

    def __init__(self, has_warmup: bool) -> None:
        self.has_warmup = has_warmup

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Give `algorithm` its EMA."""
        if algorithm.it == 0:
            algorithm.ema_model.load_state_dict(algorithm.model.state_dict())
        algorithm.ema = FusedEMA(algorithm.model, algorithm.ema_model, algorithm.ema_m)

    def after_train_step(self, algorithm: AlgorithmBase) -> None:
        """Update the EMA of `algorithm`."""
        if self.has_warmup:
            algorithm.ema.decay = compute_warmup_decay(algorithm.ema_m, algorithm.it)
        algorithm.ema.update()
