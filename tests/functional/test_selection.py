from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from usb_simis.functional import selection
from usb_simis.functional.class_counts import compute_imbalance_ratio

CIFAR10_LT_COUNTS = [1500, 899, 539, 323, 193, 116, 69, 41, 25, 15]


def test_first_two_quotas_of_cifar10_lt():
    beta = selection.compute_beta("N/K", CIFAR10_LT_COUNTS, 7443)
    first = selection.compute_quotas(CIFAR10_LT_COUNTS, beta)
    expanded = [count + added for count, added in zip(CIFAR10_LT_COUNTS, first, strict=True)]
    assert first == [0, 60, 96, 117, 130, 138, 143, 145, 147, 148]
    assert compute_imbalance_ratio(expanded) == pytest.approx(9.2, abs=0.05)
    assert selection.compute_quotas(expanded, beta) == [0, 41, 66, 81, 90, 95, 98, 100, 101, 102]


@pytest.mark.parametrize(
    ("beta", "expected"), [("N/K", 4), ("N", 12), ("M", 50), ("N1", 8), ("N/K^2", Fraction(4, 3)), (2.5, 2.5)]
)
def test_compute_beta_evaluates_each_formula(beta, expected):
    assert selection.compute_beta(beta, [8, 3, 1], 50) == expected


@given(st.lists(st.integers(1, 5000), min_size=2, max_size=20))
def test_default_quota_is_the_difference_from_the_largest_count_divided_by_k(counts):
    assert selection.compute_quotas(counts, selection.compute_beta("N/K", counts, 0)) == [
        (max(counts) - n) // len(counts) for n in counts
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4))), st.lists(st.integers(0, 6), min_size=3, max_size=3))
def test_selection_matches_a_naive_sort(images, quotas):
    expected = []
    for label, count in enumerate(quotas):
        indices = [index for index, image in enumerate(images) if image[0] == label]
        expected += sorted(indices, key=lambda index: (-images[index][1], index))[:count]
    predictions, priorities = torch.tensor(images, dtype=torch.long).view(-1, 2).T
    assert selection.select_by_quota(predictions, priorities, quotas).tolist() == sorted(expected)


def test_confidence_and_entropy_can_disagree():
    logits = torch.tensor([[0.6, 0.2, 0.2], [0.55, 0.449, 0.001]]).log()
    assert selection.compute_priorities(logits, "confidence", None).argmax() == 0
    assert selection.compute_priorities(logits, "entropy", None).argmax() == 1


def test_confidences_that_round_to_one_keep_their_order():
    assert selection.compute_priorities(torch.tensor([[50.0, 0], [60.0, 0]]), "confidence", None).tolist() == [50, 60]


def test_fractional_quotas_are_capped_at_the_mean_class_size():
    assert selection.compute_fractional_quotas([200, 90, 10, 0], 0.7) == [75, 63, 7, 0]


def test_true_labels_and_small_classes_are_repeated():
    labels = torch.tensor([0, 0, 1] + [0] * 6)
    assert selection.compute_repeat_counts(labels, 3, 3, 0).tolist() == [3, 3, 3] + [1] * 6
    assert selection.compute_repeat_counts(labels, 3, 3, 0.5).tolist() == [3, 3, 6] + [1] * 6
    assert selection.compute_repeat_counts(labels, 3, 3, 1).tolist() == [3, 3, 12] + [1] * 6
