"""Sobel gradients as the input of any image net, instead of the color channels or in addition to them."""

from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InputError


def compute_sobel_edges(images: Tensor) -> Tensor:
    """Return the (N, 2, H, W) Sobel gradients in x and y of the channel mean of (N, 3, H, W) `images`."""
    gray = nn.functional.pad(images.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    dx, dy = gray[..., 2:] - gray[..., :-2], gray[:, :, 2:] - gray[:, :, :-2]
    dx = dx[:, :, :-2] + 2 * dx[:, :, 1:-1] + dx[:, :, 2:]
    dy = dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]
    return torch.cat([dx, dy], dim=1) / 4


def _build_sobel_input(keeps_color: bool, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    edges = compute_sobel_edges(inputs[0])
    return torch.cat([inputs[0], edges], dim=1) if keeps_color else edges


def add_sobel(net: nn.Module, keeps_color: bool) -> None:
    """Give the first RGB convolution of `net` two gradient channels, after its RGB channels if `keeps_color`.

    The new weights are random. Raise InputError if `net` has no such convolution.
    """
    stem = next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3), None)
    if stem is None:
        raise InputError("foc_input: Sobel needs a net that is trained on pixels; set foc_input=rgb")
    weight = stem.weight.data
    edge_weight = torch.randn_like(weight[:, :2]) * weight.std()
    stem.weight = nn.Parameter(torch.cat([weight, edge_weight], dim=1) if keeps_color else edge_weight)
    stem.in_channels = stem.weight.shape[1]
    stem.register_forward_pre_hook(partial(_build_sobel_input, keeps_color))
