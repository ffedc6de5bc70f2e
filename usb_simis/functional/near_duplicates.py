"""Finds the images that show the same object: shifted, re-exposed or re-encoded copies, and consecutive frames.

Only images with the same label are compared, because only those can inflate a cross-validated score.
"""

from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, pad

from . import prototypes

_CANDIDATE_COUNT = 8  # For each image, by features and again by pixels.
_CHUNK_SIZE, _MAX_TEMPLATE_IMAGES = 512, 2000
_MIN_PIXEL_SIMILARITY = 0.85  # Sufficient alone.
_STRICT_THRESHOLD, _LOOSE_THRESHOLD = 0.95, 0.78  # Of the sum of pixel and feature similarity.
_MIN_DUPLICATE_FRACTION = 0.3  # If this fraction of images passes the strict threshold, the loose one applies.


def extract_detail(pixels: Tensor) -> Tensor:
    """Map (N, S, S, 3) uint8 `pixels` to normalized (N, S, S) high-pass images, which barely depend on exposure."""
    gray = pixels.float().mean(3)
    detail = gray - avg_pool2d(pad(gray[:, None], (2,) * 4, mode="replicate"), 5, 1)[:, 0]
    window = torch.hann_window(gray.shape[1] + 2, periodic=False)[1:-1].sqrt()
    return normalize(detail * window * window[:, None], dim=(1, 2), eps=1.0)


def compute_spectra(detail: Tensor, template: Tensor) -> Tensor:
    """Return the partly whitened spectra of `detail` minus `template`, the structure that all images share."""
    spectra = torch.fft.rfft2((detail - template) * (detail.norm(dim=(1, 2), keepdim=True) > 0.5))
    spectra = spectra / (spectra.abs() + 1e-6).sqrt()
    return cast(Tensor, spectra / correlate_spectra(spectra, spectra).clamp(min=1e-12).sqrt()[:, None, None])


def correlate_spectra(first: Tensor, second: Tensor) -> Tensor:
    """Return the correlation of each pair of spectra in `first` and `second`, maximized over all shifts."""
    return cast(Tensor, torch.fft.irfft2(first * second.conj()).amax((1, 2)))


def find_near_duplicates(features: Tensor, pixels: Tensor, labels: Tensor) -> NDArray[np.int64]:
    """Return the (2, E) near-duplicate pairs with equal `labels`, from (N, D) `features` and (N, S, S, 3) `pixels`."""
    whitening = prototypes.fit_prototypes(features[:, None], labels, int(labels.max()) + 1).whitening
    template = extract_detail(pixels[:: 1 + len(pixels) // _MAX_TEMPLATE_IMAGES]).mean(0)
    pairs, similarities = [], []
    for label in labels.unique():
        indices = (labels == label).nonzero()[:, 0]
        # Without the class mean, the features of two different objects are nearly orthogonal.
        residuals = normalize((features[indices].float() - features[indices].float().mean(0)) @ whitening)
        spectra = torch.cat(
            [compute_spectra(extract_detail(pixels[chunk]), template) for chunk in indices.split(_CHUNK_SIZE)]
        )
        magnitudes = spectra.abs().flatten(1)
        magnitudes = normalize(magnitudes - magnitudes.mean(0))
        for queries in torch.arange(len(indices)).split(_CHUNK_SIZE):
            top_k, cosines = min(len(indices), _CANDIDATE_COUNT + 1), residuals[queries] @ residuals.T
            candidates = torch.cat([cosines.topk(top_k)[1], (magnitudes[queries] @ magnitudes.T).topk(top_k)[1]], dim=1)
            first, second = queries.repeat_interleave(2 * top_k), candidates.flatten()
            pixel_similarity = correlate_spectra(spectra[first], spectra[second])
            combined = (pixel_similarity + cosines.gather(1, candidates).flatten()).masked_fill(
                pixel_similarity > _MIN_PIXEL_SIMILARITY, 2
            )
            is_candidate = (first != second) & (combined > _LOOSE_THRESHOLD)
            pairs.append(indices[torch.stack([first, second])[:, is_candidate]])
            similarities.append(combined[is_candidate])
    loose_pairs = torch.cat(pairs, dim=1)
    strict_pairs = loose_pairs[:, torch.cat(similarities) > _STRICT_THRESHOLD]
    has_many_duplicates = len(strict_pairs.unique()) >= _MIN_DUPLICATE_FRACTION * len(labels)
    return (loose_pairs if has_many_duplicates else strict_pairs).numpy()
