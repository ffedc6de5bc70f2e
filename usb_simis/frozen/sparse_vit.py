"""Runs a frozen DINOv2 with each image's padding and uniform background merged into one token.

The merged token is the mean of the patches that it replaces, and attention weights it by their number.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

if TYPE_CHECKING:  # A model with no backbone does not import timm.
    from timm.models.vision_transformer import Block, VisionTransformer

PATCH_SIZE = 14
_CONTRAST_DIVISOR = 32  # A background patch deviates by at most this fraction of the image's largest deviation.
_OUTPUT_DEPTHS = (1, 5 / 6, 2 / 3, 1 / 2)


def find_background_patches(images: Tensor, patch_size: int = PATCH_SIZE) -> Tensor:
    """Return the (N, P) mask of the patches of `patch_size` pixels that have the background color.

    That color is the median of the four corners of each of the (N, 3, S, S) integer-valued `images`.
    """
    grid_size = images.shape[-1] // patch_size
    corners = images[:, :, :: images.shape[-2] - 1, :: images.shape[-1] - 1].flatten(2)
    color = (corners.sum(2) - corners.amax(2) - corners.amin(2)) / 2
    used = images[:, :, : grid_size * patch_size, : grid_size * patch_size]
    deviations = (used - color[:, :, None, None]).abs().amax(1)
    deviations = deviations.unflatten(1, (grid_size, patch_size)).amax(2).unflatten(2, (grid_size, patch_size)).amax(3)
    return torch.le(_CONTRAST_DIVISOR * deviations.flatten(1), deviations.amax((1, 2))[:, None])


def list_output_blocks(block_count: int) -> list[int]:
    """Return the indices of those of `block_count` blocks whose class tokens are features, the last one first."""
    return list(dict.fromkeys(max(0, round(depth * block_count) - 1) for depth in _OUTPUT_DEPTHS))


class _Layout(NamedTuple):
    """Relates the (T, D) tokens of a batch, which linear layers take, to the (N, L, D) ones that attention takes."""

    bias: Tensor  # (N, 1, 1, L): the log of the number of patches that each token represents.
    packed_indices: Tensor | None  # (T,) indices into the N * L tokens, or None if those are all used.
    padded_indices: Tensor | None  # (N * L,) indices into the T tokens.

    def pack(self, tokens: Tensor) -> Tensor:
        tokens = tokens.flatten(0, 1)
        return tokens if self.packed_indices is None else tokens.index_select(0, self.packed_indices)

    def pad(self, tokens: Tensor) -> Tensor:
        tokens = tokens if self.padded_indices is None else tokens.index_select(0, self.padded_indices)
        return tokens.reshape(-1, self.bias.shape[3], tokens.shape[1])

    def select_class_tokens(self, tokens: Tensor) -> Tensor:
        if self.padded_indices is None:
            return self.pad(tokens)[:, 0].clone()  # A view would keep all of the tokens in memory.
        return tokens[self.padded_indices[:: self.bias.shape[3]]]


def encode_sparsely(net: VisionTransformer, inputs: Tensor, is_background: Tensor) -> Tensor:
    """Return the concatenated class tokens of the `list_output_blocks` of `net`, for the normalized `inputs`.

    `is_background` is the result of `find_background_patches`.
    """
    tokens, layout = _merge_background(net.norm_pre(net._pos_embed(net.patch_embed(inputs))), is_background)
    class_tokens = []
    for index, block in enumerate(net.blocks):
        is_last = index == len(net.blocks) - 1
        tokens = _run_block(block, tokens, layout, is_last)
        class_tokens.append(tokens if is_last else layout.select_class_tokens(tokens))
    return torch.cat([net.norm(class_tokens[index]) for index in list_output_blocks(len(net.blocks))], dim=1)


def _merge_background(tokens: Tensor, is_background: Tensor) -> tuple[Tensor, _Layout]:
    prefix_count, mask = tokens.shape[1] - is_background.shape[1], is_background.float()
    background_counts = mask.sum(1, keepdim=True)
    merged = (mask / background_counts.clamp(min=1))[:, None] @ tokens[:, prefix_count:].float()
    tokens = torch.cat([tokens, merged.to(tokens.dtype)], dim=1)
    weights = torch.cat(
        [torch.ones_like(tokens[:, :prefix_count, 0], dtype=mask.dtype), 1 - mask, background_counts], 1
    )
    packed_indices = padded_indices = None
    if not torch.compiler.is_exporting():  # An exported graph has static shapes, and only masks the unused tokens.
        order = (weights == 0).byte().argsort(dim=1, stable=True)[:, : int(weights.count_nonzero(1).max())]
        tokens, weights = tokens.take_along_dim(order[:, :, None], 1), weights.gather(1, order)
        if not (is_used := weights.flatten() > 0).all():
            packed_indices, padded_indices = is_used.nonzero()[:, 0], is_used.cumsum(0) - 1
    layout = _Layout(weights.log().to(tokens.dtype)[:, None, None], packed_indices, padded_indices)
    return layout.pack(tokens), layout


def _run_block(block: Block, tokens: Tensor, layout: _Layout, outputs_class_only: bool) -> Tensor:
    residual = layout.select_class_tokens(tokens) if outputs_class_only else tokens
    tokens = torch.addcmul(residual, _compute_attention(block, tokens, layout, outputs_class_only), block.ls1.gamma)
    return torch.addcmul(tokens, block.mlp(block.norm2(tokens)), block.ls2.gamma)


def _compute_attention(block: Block, tokens: Tensor, layout: _Layout, outputs_class_only: bool) -> Tensor:
    projections = layout.pad(block.attn.qkv(block.norm1(tokens)))
    queries, keys, values = projections.unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
    queries = queries[:, :, :1] if outputs_class_only else queries
    attended = scaled_dot_product_attention(queries, keys, values, layout.bias).transpose(1, 2).flatten(2)
    outputs: Tensor = block.attn.proj(attended[:, 0] if outputs_class_only else layout.pack(attended))
    return outputs
