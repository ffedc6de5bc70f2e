"""Runs the weak view of a concatenated batch without gradients, with the batch norm statistics of the other views.

USB's `use_cat: False` also skips those gradients, but it normalizes labeled and unlabeled batches separately. If their
class priors differ, the net then learns two functions, and its pseudo-labels collapse.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..scoped_patch import patch_temporarily


def list_batch_norms(net: nn.Module) -> list[_BatchNorm]:
    """Return the batch norm layers of `net` that are in training mode and update their statistics with a momentum."""
    layers = (layer for layer in net.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in layers if layer.training and layer.track_running_stats and layer.momentum is not None]


def list_foldable_layers(net: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Return each convolution of USB's WRN blocks in `net` whose output only a batch norm reads, with that layer."""
    blocks = (block for block in net.modules() if type(block).__module__ == "semilearn.nets.wrn.wrn")
    pairs = ((getattr(block, "conv1", None), getattr(block, "bn2", None)) for block in blocks)
    return [(conv, norm) for conv, norm in pairs if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d]


@contextmanager
def _fold_batch_norms(layers: list[tuple[nn.Conv2d, nn.BatchNorm2d]]) -> Iterator[None]:
    """Within the block, each convolution of `layers` also applies its batch norm's running statistics."""
    with ExitStack() as patches:
        for conv, norm in layers:
            mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
            weight, bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias
            )
            patches.enter_context(
                patch_temporarily(conv, forward=partial(conv._conv_forward, weight=weight, bias=bias))
            )
            patches.enter_context(patch_temporarily(norm, forward=lambda inputs: inputs))
        yield


def forward_with_detached_weak_view(
    forward: Callable[[Tensor], dict[str, Tensor]],
    batch_norms: list[_BatchNorm],
    inputs: Tensor,
    weak_slice: slice,
    foldable_layers: list[tuple[nn.Conv2d, nn.BatchNorm2d]],
) -> dict[str, Tensor]:
    """Return `forward(inputs)`, with `inputs[weak_slice]` excluded from the gradients and from the batch statistics.

    `batch_norms` and `foldable_layers` are those of the net that `forward` runs.
    """
    momenta = [cast(float, layer.momentum) for layer in batch_norms]
    statistics = [cast(Tensor, stat).data for layer in batch_norms for stat in (layer.running_mean, layer.running_var)]
    previous_statistics = torch._foreach_mul(statistics, 1) if batch_norms else ()
    try:
        # At momentum 1 the running statistics become this batch's, which the weak view then uses in evaluation mode.
        for layer in batch_norms:
            vars(layer)["momentum"] = 1.0
        outputs = forward(torch.cat([inputs[: weak_slice.start], inputs[weak_slice.stop :]]))
        for layer in batch_norms:
            vars(layer)["training"] = False
        with torch.no_grad(), _fold_batch_norms(foldable_layers):
            weak_outputs = forward(inputs[weak_slice])
    finally:
        for layer, momentum in zip(batch_norms, momenta, strict=True):
            vars(layer).update(training=True, momentum=momentum)
    if batch_norms:
        torch._foreach_lerp_(statistics, previous_statistics, [1 - momentum for momentum in momenta for _ in range(2)])
    return outputs | {
        key: torch.cat([values[: weak_slice.start], weak_outputs[key], values[weak_slice.start :]])
        for key, values in outputs.items()
        if isinstance(values, Tensor) and values.ndim
    }
