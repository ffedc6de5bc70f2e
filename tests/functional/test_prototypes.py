import math

import pytest
import torch

from usb_simis.functional import prototypes


def generate_features(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_cosines_match_known_values():
    # Each class varies only along y, with variance 1. The shrinkage is 0.2 + 0.8 * 2 / (2 + 4 * 2) = 0.36.
    features = torch.tensor([[-1.0, 1], [-1, -1], [1, 1], [1, -1]])[:, None]
    fitted = prototypes.fit_prototypes(features, torch.tensor([0, 0, 1, 1]), 3)
    cosine = math.sqrt((1 / 0.18) / (1 / 0.18 + 1 / 0.82))
    assert fitted.compute_cosines(torch.tensor([1.0, 1])).tolist() == pytest.approx([-cosine, cosine, 0], abs=1e-6)


def test_out_of_fold_cosines_do_not_memorize_random_labels():
    features, labels = generate_features(60, 1, 200), torch.arange(60) % 3
    fold_indices = torch.arange(60) % 5
    in_sample = prototypes.fit_prototypes(features, labels, 3).compute_cosines(features[:, 0])
    out_of_fold = prototypes.compute_out_of_fold_cosines(features, labels, 3, fold_indices)
    assert (in_sample.argmax(1) == labels).float().mean() > 0.95
    assert (out_of_fold.argmax(1) == labels).float().mean() < 0.55
    assert prototypes.fit_logit_scale(out_of_fold, labels, [20] * 3) < prototypes.fit_logit_scale(
        in_sample, labels, [20] * 3
    )
