"""Decides from the labels whether the class tokens of several blocks are better features than the last one's alone.

Tokens are (N, B * D): those of B blocks, the last block's first. A projection is a (B * D, D) matrix.
"""

import torch
from torch import Tensor

from . import prototypes


def fit_block_projection(tokens: Tensor, feature_dim: int) -> Tensor:
    """Return the projection onto the `feature_dim` principal axes of `tokens`, with equal variance in each block."""
    centered = tokens.float() - tokens.float().mean(0)
    deviations = centered.unflatten(1, (-1, feature_dim)).square().mean((0, 2)).sqrt().clamp(min=1e-6)
    scales: Tensor = (1 / deviations).repeat_interleave(feature_dim)
    centered *= scales
    axes: Tensor = torch.linalg.eigh((centered.T @ centered).double())[1][:, -feature_dim:].float()
    # The sign of an eigenvector is arbitrary, and a resumed head needs the same one on any machine.
    return scales[:, None] * axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()


def is_significantly_better(candidate: Tensor, baseline: Tensor, labels: Tensor, fold_indices: Tensor) -> bool:
    """Return whether the (N, D) `candidate` features beat the `baseline` by more than one standard error.

    The score is the balanced accuracy of class prototypes on `labels`, cross-validated over `fold_indices`.
    """
    num_classes, is_scored = int(labels.max()) + 1, fold_indices >= 0
    candidate_hits, baseline_hits = (
        prototypes.compute_out_of_fold_cosines(features[:, None], labels, num_classes, fold_indices).argmax(1) == labels
        for features in (candidate, baseline)
    )
    gains = ((candidate_hits.float() - baseline_hits.float()) / labels.bincount()[labels])[is_scored]
    return bool(gains.sum() > gains.norm())
