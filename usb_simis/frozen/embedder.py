"""Computes and caches the features of a dataset's images."""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..augmentation.dihedral import IDENTITY
from ..data.decoding import ResizeSpec, compute_batch_size, decode_batches
from ..data.splitting import Indices, Split
from ..errors import InputError
from ..progress import Progress
from .backbone import Backbone, project_tokens
from .feature_cache import FeatureCache

_IMAGES_PER_WRITE, _IMAGES_PER_READ = 512, 4096


class Embedder:
    """Embeds the images of `split` with `backbone`, through a cache that all runs share.

    They are read from the split's store if that has the size of `resize_spec`, and are otherwise decoded again.
    `projection` is passed to `project_tokens`.
    """

    def __init__(self, backbone: Backbone, resize_spec: ResizeSpec, split: Split) -> None:
        self.backbone, self.resize_spec, self.split = backbone, resize_spec, split
        self.projection: Tensor | None = None
        self.cache_name = backbone.compute_cache_name(resize_spec)
        self.cache = FeatureCache(self.cache_name)

    def __call__(self, indices: Indices, transform_id: int = IDENTITY) -> Tensor:
        """Return the (N, D) float16 features of the images at `indices`, under the transform `transform_id`."""
        features = torch.empty(len(indices), self.backbone.feature_dim, dtype=torch.half)
        for start in range(0, len(indices), _IMAGES_PER_READ):
            tokens = self.read_tokens(indices[start : start + _IMAGES_PER_READ], transform_id)
            features[start : start + len(tokens)] = project_tokens(tokens, self.projection, features.shape[1])
        return features

    def read_tokens(self, indices: Indices, transform_id: int = IDENTITY) -> Tensor:
        """Return the backbone's float16 outputs for the images at `indices`, under the transform `transform_id`."""
        tokens = self._read_cached_tokens(indices, transform_id)
        for digests, computed in self._embed_uncached(self._remove_cached(indices, tokens), transform_id):
            tokens.update(zip(digests, computed, strict=True))
        return torch.from_numpy(np.stack([tokens[self.split.digests[index]] for index in indices]))

    def fill_cache(self, indices: Indices) -> None:
        """Embed the uncached images at `indices`. An interruption loses only one chunk."""
        chunks = batched(indices, _IMAGES_PER_READ, strict=False)
        cached_digests = {digest for chunk in chunks for digest in self._read_cached_tokens(chunk, IDENTITY)}
        deque(self._embed_uncached(self._remove_cached(indices, cached_digests), IDENTITY), maxlen=0)

    def _read_cached_tokens(self, indices: Iterable[int], transform_id: int) -> dict[str, NDArray[np.float16]]:
        digests = [self.split.digests[index] for index in indices]
        return {digests[position]: tokens for position, tokens in self.cache.get(digests, transform_id).items()}

    def _remove_cached(self, indices: Iterable[int], cached_digests: Container[str]) -> list[int]:
        """Return one of `indices` for each digest that is not in `cached_digests`."""
        index_by_digest = {self.split.digests[index]: index for index in indices}
        return [index for digest, index in index_by_digest.items() if digest not in cached_digests]

    def _embed_uncached(self, indices: list[int], transform_id: int) -> Iterator[tuple[list[str], NDArray[np.float16]]]:
        """Yield the digests and the tokens of each chunk of `indices`, once it is in the cache."""
        subject = "images" if transform_id == IDENTITY else "transformed images"
        with Progress(f"Embedding {subject} with {self.backbone.name}", len(indices)) as progress:
            # Parallel runs and ranks process the chunks in different random orders, which divides the work among them.
            for start in np.random.default_rng().permutation(range(0, len(indices), _IMAGES_PER_WRITE)):
                chunk = indices[start : start + _IMAGES_PER_WRITE]
                digests = [self.split.digests[index] for index in chunk]
                if len(cached := self.cache.get(digests, transform_id)) == len(chunk):
                    tokens = np.stack(list(cached.values()))
                    progress.advance(len(chunk))
                else:
                    tokens = self._compute_tokens(chunk, transform_id, progress)
                    self.cache.put(digests, transform_id, tokens)
                yield digests, tokens

    def _compute_tokens(self, indices: list[int], transform_id: int, progress: Progress) -> NDArray[np.float16]:
        batches = []
        for pixels in self._read_pixels(indices):
            try:
                batches.append(self.backbone(torch.from_numpy(pixels), transform_id).half().cpu())
            except (RuntimeError, AssertionError) as error:
                raise InputError(f"{self.backbone.name} fails on {self.backbone.size}-pixel images: {error}") from None
            progress.advance(len(pixels))
        tokens = torch.cat(batches)
        if not tokens.isfinite().all():
            raise InputError(f"{self.backbone.name} returns features that are NaN or overflow float16")
        return tokens.numpy()

    def _read_pixels(self, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        split, device_type = self.split, self.backbone.device.type
        if split.store.item_shape[0] == self.resize_spec.size:
            batch_size = compute_batch_size(self.resize_spec.size, device_type)
            yield from (split.store.read(np.array(batch)) for batch in batched(indices, batch_size, strict=False))
            return
        expected_indices = iter(indices)
        for batch in decode_batches((split.images[i] for i in indices), self.resize_spec, device_type=device_type):
            for digest, index in zip(batch.digests, expected_indices, strict=False):
                if digest != split.digests[index]:
                    raise InputError(f"{split.images[index]} was changed or removed while it was being read")
            yield batch.pixels
