"""3x3 convolution by Winograd's F(4x4, 3x3) algorithm (Lavin and Gray, 2016), as matrix products.

A 4x4 tile of outputs takes 36 multiplications per pair of channels in place of 144. On a CPU with AVX2, oneDNN's direct
convolution already runs at the peak rate, so only fewer operations make it faster. Images here are (N, H, W, C).
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.nn.functional import pad
from torch.nn.grad import conv2d_input, conv2d_weight

_INPUT_MATRIX = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_MATRIX = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT_MATRIX = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
# The same transforms of both axes of a flattened tile.
_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = (
    torch.kron(matrix, matrix) for matrix in (_INPUT_MATRIX, _KERNEL_MATRIX, _OUTPUT_MATRIX)
)
_MIN_CHANNELS, _MIN_TILE_COUNT = 64, 32  # With fewer, the transforms cost more than they save.
_CHUNK_ELEMENTS = 2**17  # Of the input, so that the intermediate tensors stay in the CPU's cache.


def _split_images(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    chunk_size = max(1, _CHUNK_ELEMENTS // batches[0][0].numel())
    return zip(*(batch.split(chunk_size) for batch in batches), strict=True)


def _view_tiles(images: Tensor, size: int) -> Tensor:
    """Return the (N, H / 4, W / 4, `size`, `size`, C) view of the tiles that start at every fourth pixel."""
    return images.unfold(1, size, 4).unfold(2, size, 4).permute(0, 1, 2, 4, 5, 3)


def _transform_tiles(transform: Tensor, tiles: Tensor) -> Tensor:
    """Apply the (M, L) `transform` to (T, L, C) `tiles`. The result is (T, M, C)."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _transform_inputs(images: Tensor) -> Tensor:
    tiles = _view_tiles(pad(images, (0, 0, 1, 1, 1, 1)), 6).reshape(-1, 36, images.shape[3])
    return _transform_tiles(_INPUT_TRANSFORM, tiles).transpose(0, 1)


def _transform_kernels(weight: Tensor) -> Tensor:
    """Map (K, C, 3, 3) to (36, K, C)."""
    return _transform_tiles(_KERNEL_TRANSFORM, weight.permute(0, 2, 3, 1).flatten(1, 2)).transpose(0, 1)


def _convolve(images: Tensor, kernels: Tensor) -> Tensor:
    outputs = images.new_empty(*images.shape[:3], kernels.shape[2])
    for chunk, output_chunk in _split_images(images, outputs):
        tiles, products = _view_tiles(output_chunk, 4), _transform_inputs(chunk) @ kernels
        tiles.copy_(_transform_tiles(_OUTPUT_TRANSFORM, products.transpose(0, 1)).view(tiles.shape))
    return outputs


def _compute_weight_gradient(images: Tensor, output_gradient: Tensor) -> Tensor:
    in_channels, out_channels = images.shape[3], output_gradient.shape[3]
    kernel_gradient = images.new_zeros(36, out_channels, in_channels)
    for chunk, gradient_chunk in _split_images(images, output_gradient):
        tiles = _view_tiles(gradient_chunk, 4).reshape(-1, 16, out_channels)
        kernel_gradient.baddbmm_(
            _transform_tiles(_OUTPUT_TRANSFORM.T, tiles).permute(1, 2, 0), _transform_inputs(chunk)
        )
    gradient = _transform_tiles(_KERNEL_TRANSFORM.T, kernel_gradient.transpose(0, 1))
    return gradient.view(out_channels, 3, 3, in_channels).permute(0, 3, 1, 2)


class _WinogradFunction(torch.autograd.Function):
    """Takes (N, C, H, W) images. It saves only its arguments, as torch's convolution does."""

    @staticmethod
    def forward(ctx: FunctionCtx, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _convolve(inputs.permute(0, 2, 3, 1), _transform_kernels(weight).mT).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: BackwardCFunction, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = cast(tuple[Tensor, Tensor], ctx.saved_tensors)
        if torch.is_grad_enabled():  # `create_graph` needs differentiable gradients.
            return (
                conv2d_input(inputs.shape, weight, output_gradient, padding=1),
                conv2d_weight(inputs, weight.shape, output_gradient, padding=1),
            )
        gradient = output_gradient.permute(0, 2, 3, 1)
        input_gradient = _convolve(gradient, _transform_kernels(weight.flip(2, 3))).permute(0, 3, 1, 2)
        return input_gradient, _compute_weight_gradient(inputs.permute(0, 2, 3, 1), gradient)


class WinogradConv2d(nn.Conv2d):
    """Uses the algorithm for float32 batches on a CPU that consist of enough whole tiles."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_float32 = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        has_whole_tiles = input.ndim == 4 and input.shape[2] % 4 == input.shape[3] % 4 == 0
        if not (is_float32 and has_whole_tiles and input.numel() >= 16 * _MIN_TILE_COUNT * self.in_channels):
            return cast(Tensor, super()._conv_forward(input, weight, bias))
        outputs: Tensor = _WinogradFunction.apply(input, weight)
        return outputs if bias is None else outputs + bias[:, None, None]


def enable_winograd(layer: nn.Conv2d) -> None:
    """Make `layer` a `WinogradConv2d`, if the algorithm applies to it and is faster on this CPU."""
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    if (
        type(layer) is nn.Conv2d
        and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
    ):
        layer.__class__ = WinogradConv2d
