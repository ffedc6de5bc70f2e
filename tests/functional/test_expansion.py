import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize, one_hot

from usb_simis.functional import expansion
from usb_simis.functional.expansion import EmbeddingSpace


def build_unit_vectors(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def test_most_confident_half_is_added_to_each_class_mean():
    features = build_unit_vectors(0.0, 90, 10, 30, 80, 60)
    expanded = expansion.expand_labeled_set(
        [EmbeddingSpace(features, 10)], torch.tensor([0, 1]), 2, fraction=0.5, repeat_count=3
    )
    assert dict(zip(expanded.added_indices.tolist(), expanded.labels.tolist(), strict=True)) == {0: 0, 2: 1}
    torch.testing.assert_close(
        expanded.class_prototypes[0], normalize(3 * build_unit_vectors(0.0, 90) + build_unit_vectors(10.0, 80))
    )


@given(st.integers(0, 2**16), st.integers(2, 6), st.integers(0, 40), st.floats(0, 1))
def test_expansion_respects_the_quota_cap_and_skips_empty_classes(seed, num_classes, unlabeled_count, fraction):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(num_classes - 1).repeat(2)
    features = normalize(torch.randn(len(labels) + unlabeled_count, 5, generator=generator))
    expanded = expansion.expand_labeled_set(
        [EmbeddingSpace(features, 5)], labels, num_classes, fraction, repeat_count=3
    )
    counts = expanded.labels.bincount(minlength=num_classes)
    assert len(set(expanded.added_indices.tolist())) == len(expanded.added_indices)
    assert counts.max() <= math.ceil(unlabeled_count / num_classes)
    assert counts[-1] == 0
    torch.testing.assert_close(expanded.memberships.sum(1), torch.ones(len(features)))


def test_balancing_offset_cancels_a_bias_with_unequal_class_sizes():
    memberships = one_hot(torch.tensor([0] * 9 + [1] * 3 + [2]), 4).float()
    bias = torch.tensor([1.0, 0, -1, 0])
    offset = expansion.compute_balancing_offset(memberships + bias, memberships)
    torch.testing.assert_close(offset, -bias, atol=1e-3, rtol=0)


def test_matching_scale_and_soft_targets_match_known_values():
    assert expansion.compute_matching_scale(torch.tensor([[0.1, 0.3]]), torch.tensor([[5.0, 1]])) == pytest.approx(20)
    logits = torch.tensor([[0.75, 0.25], [0.5, 0.5]]).log()
    targets, weights = expansion.compute_soft_targets(
        logits, torch.tensor([0.64, 0.36]).log(), temperature=0.5, balance=0.5
    )
    torch.testing.assert_close(targets, torch.tensor([[0.9, 0.1], [0.5, 0.5]]))
    unnormalized = torch.tensor([0.9 / 0.8 + 0.1 / 0.6, 0.5 / 0.8 + 0.5 / 0.6])
    torch.testing.assert_close(weights, unnormalized / unnormalized.mean())
