"""The operations of USB's RandAugment, which match PIL's, with one magnitude for each image.

`images` are (N, 3, H, W) uint8. Magnitudes are (N,) floats on the same device. A factor of 1 changes nothing.
"""

from typing import cast

import torch
from torch import Tensor

CUTOUT_COLOR = (125, 123, 114)


def _broadcast_to_images(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _blend_images(degenerate: Tensor, images: Tensor, factors: Tensor) -> Tensor:
    return (images - degenerate).mul_(_broadcast_to_images(factors)).add_(degenerate).round_().byte()


def _convert_to_gray(images: Tensor) -> Tensor:
    red, green, blue = images.float().split(1, dim=1)
    # PIL's 16-bit weights. Every sum is below 2^24, so it is exact in float32.
    return cast(Tensor, (red * 19595).add_(green, alpha=38470).add_(blue, alpha=7471).add_(32768).div_(65536).floor_())


def apply_autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Stretch each channel of `images` to the range 0 to 255, unless it is constant."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    is_constant = low == high
    span = (high - low).masked_fill(is_constant, 255)
    return (images - low.masked_fill(is_constant, 0)).float().mul_(255).div_(span).byte()


def adjust_brightness(images: Tensor, factors: Tensor) -> Tensor:
    """Interpolate between black and `images` by `factors`."""
    return (images * _broadcast_to_images(factors)).round_().byte()


def adjust_saturation(images: Tensor, factors: Tensor) -> Tensor:
    """Interpolate between the grayscale images and `images` by `factors`."""
    return _blend_images(_convert_to_gray(images), images, factors)


def adjust_contrast(images: Tensor, factors: Tensor) -> Tensor:
    """Interpolate between each image's mean gray value and `images` by `factors`."""
    return _blend_images(_convert_to_gray(images).mean((2, 3), keepdim=True).add_(0.5).floor_(), images, factors)


def equalize_histogram(images: Tensor, _: Tensor) -> Tensor:
    """Equalize the histogram of each channel of `images`."""
    channels = images.flatten(2).flatten(0, 1)
    values = channels.long()
    ones = values.new_ones(1, 1).expand_as(values)
    histogram = values.new_zeros(len(values), 256).scatter_add_(1, values, ones)
    step = (values.shape[1] - histogram.gather(1, channels.amax(1, keepdim=True).long())) // 255
    cumulative_counts = histogram.cumsum(1) - histogram
    table = (cumulative_counts + step // 2).div(step.clamp(min=1)).clamp_(max=255).byte()
    table = torch.where(step > 0, table, torch.arange(256, dtype=torch.uint8, device=images.device))
    return table.gather(1, values).view_as(images)


def posterize_images(images: Tensor, bits: Tensor) -> Tensor:
    """Keep the `bits` most significant bits of each value of `images`. `bits` are rounded down."""
    return images & _broadcast_to_images((256 - 2 ** (8 - bits.int())).byte())


def adjust_sharpness(images: Tensor, factors: Tensor) -> Tensor:
    """Interpolate between the images under PIL's SMOOTH filter and `images` by `factors`."""
    smooth = images.float()
    vertical_sums = smooth[:, :, :-2] + smooth[:, :, 1:-1] + smooth[:, :, 2:]
    inner = smooth[:, :, 1:-1, 1:-1]
    inner.mul_(4).add_(vertical_sums[..., :-2]).add_(vertical_sums[..., 1:-1]).add_(vertical_sums[..., 2:])
    inner.div_(13).round_()
    return _blend_images(smooth, images, factors)


def solarize_images(images: Tensor, thresholds: Tensor) -> Tensor:
    """Invert the values of `images` that are at least `thresholds`."""
    max_unchanged = _broadcast_to_images((thresholds.ceil() - 1).clamp(min=0).byte())
    return images ^ (images > max_unchanged).byte().mul_(255)


def apply_affine_transform(images: Tensor, matrices: Tensor) -> Tensor:
    """Resample `images` by nearest neighbor, with black fill. (N, 2, 3) `matrices` map output pixels to the input."""
    image_count, channels, height, width = images.shape
    output_x = torch.arange(width, device=images.device) + 0.5
    output_y = torch.arange(height, device=images.device)[:, None] + 0.5
    x_weights, y_weights, shift = matrices[..., None, None].unbind(2)
    x, y = (x_weights * output_x + (y_weights * output_y + shift)).floor_().unbind(1)
    # Coordinates outside the image are clamped to the black padding.
    padded = torch.nn.functional.pad(images, (1, 1, 1, 1)).flatten(2)
    source_indices = x.clamp(-1, width).add_(y.clamp(-1, height), alpha=width + 2).add_(width + 3).long()
    return padded.gather(2, source_indices.view(image_count, 1, -1).expand(-1, channels, -1)).view_as(images)


def apply_cutout(images: Tensor, boxes: Tensor) -> Tensor:
    """Fill the (N, 4) `boxes` of `images`, each (left, top, right, bottom) inclusive, with `CUTOUT_COLOR`."""
    left, top, right, bottom = boxes[..., None].unbind(1)
    x, y = (torch.arange(size, device=images.device) for size in (images.shape[3], images.shape[2]))
    x_mask = ((x >= left) & (x <= right)).byte().mul_(255)
    y_mask = ((y >= top) & (y <= bottom)).byte().mul_(255)
    box_mask = y_mask[:, :, None] & x_mask[:, None, :]
    # Bit masks, because torch.where on uint8 is not vectorized on CPUs.
    filled = images & ~box_mask[:, None]
    for channel, value in enumerate(CUTOUT_COLOR):
        filled[:, channel] |= box_mask & value
    return filled
