"""A frozen net with its preprocessing."""

import hashlib
from typing import cast

import torch
from torch import Tensor, nn

from ..augmentation.dihedral import IDENTITY, apply_dihedral_transform
from ..augmentation.resize import resize_images
from ..augmentation.transforms import View
from ..data.decoding import ResizeSpec
from ..data.image_cache import compute_cache_name
from ..errors import InputError
from ..nets import Classifier
from ..nets.factory import TIMM_PREFIX, build_net, get_normalization
from .sparse_vit import encode_sparsely, find_background_patches, list_output_blocks


def merges_background(name: str, feature_version: int) -> bool:
    """Return whether the backbone `name` runs as `sparse_vit` describes, under the setting `feature_version`."""
    return feature_version > 1 and "dinov2" in name and "@" not in name


class Backbone(nn.Module):
    """A frozen timm net with its preprocessing. It computes in the dtype of its weights.

    Args:
        name: The net, as `timm/<name>`.
        size: The side length to which images are resized.
        feature_version: The setting of that name.
        pretrained: Whether to load pretrained weights.
        weights_path: A local weights file, which replaces the download.

    Attributes:
        feature_dim: The dimension of the net's own features, D.
        output_dim: D times the number of blocks whose tokens `forward` returns.
    """

    def __init__(
        self, name: str, size: int, feature_version: int, pretrained: bool = False, weights_path: str | None = None
    ) -> None:
        super().__init__()
        if not name.startswith(TIMM_PREFIX):
            raise InputError(f"a frozen backbone must be a timm model, named {TIMM_PREFIX}<name>, not '{name}'")
        classifier = cast(Classifier, build_net(name, 1, pretrained, weights_path, size))
        self.net, self.feature_dim = classifier.features, classifier.num_features
        self.name, self.size, self.view = name, size, View("unaugmented", *get_normalization(name))
        self.is_sparse = merges_background(name, feature_version)
        block_count = len(list_output_blocks(len(cast(nn.Sequential, self.net.blocks)))) if self.is_sparse else 1
        self.output_dim = block_count * self.feature_dim
        self.eval().requires_grad_(False)
        # The digest of the loaded weights, before a cast to a dtype that depends on the hardware.
        self.weights_digest = self._compute_weights_digest() if pretrained else ""

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    def forward(self, pixels: Tensor, transform_id: int = IDENTITY) -> Tensor:
        """Return the (N, `output_dim`) tokens of (N, S, S, 3) uint8 `pixels`, under the transform `transform_id`."""
        images = resize_images(pixels.to(self.device).permute(0, 3, 1, 2), self.size)
        images = apply_dihedral_transform(images, transform_id)
        inputs = self.view.normalize(images).to(next(self.parameters()).dtype)
        if self.is_sparse:
            return encode_sparsely(self.net, inputs, find_background_patches(images))
        return cast(Tensor, self.net(inputs))

    def compute_cache_name(self, resize_spec: ResizeSpec) -> str:
        """Return a cache name that depends on the net, its input size, its weights and `resize_spec`."""
        key = [self.name, self.size, resize_spec, self._compute_weights_digest()]
        return compute_cache_name([*key, "sparse"] if self.is_sparse else key)

    def _compute_weights_digest(self) -> str:
        digest = hashlib.sha256()
        for weight in self.state_dict().values():
            digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def project_tokens(tokens: Tensor, projection: Tensor | None, feature_dim: int) -> Tensor:
    """Return the (N, `feature_dim`) features of a backbone's `tokens`: their `projection`, or the last block's."""
    return tokens[:, :feature_dim] if projection is None else tokens.float() @ projection
