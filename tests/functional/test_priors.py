import pytest
import torch

from usb_simis.functional.class_counts import compute_long_tail_counts
from usb_simis.functional.priors import compute_log_prior, estimate_class_prior


def test_long_tail_counts_match_cifar10_lt():
    expected = [1500, 899, 539, 323, 193, 116, 69, 41, 25, 15]
    assert compute_long_tail_counts(1500, 10, 100) == expected
    assert compute_long_tail_counts(1500, 10, -100) == expected[::-1]
    assert compute_long_tail_counts(40, 4, 1) == [10] * 4


def test_log_prior_counts_an_empty_class_as_one():
    assert compute_log_prior([6, 3, 0]).exp().tolist() == pytest.approx([0.6, 0.3, 0.1])


def test_estimate_class_prior_from_initial_counts():
    logits = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log()
    assert estimate_class_prior(logits, [1, 3], iteration_count=1).tolist() == pytest.approx([(0.75 + 0.25) / 2, 0.5])
    assert estimate_class_prior(logits, [1, 3]).tolist() == pytest.approx([0.7, 0.3])


def test_estimate_class_prior_with_smoothing_from_a_uniform_prior():
    logits = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log()
    assert estimate_class_prior(logits, smoothing=1, iteration_count=1).tolist() == pytest.approx([2.4 / 4, 1.6 / 4])
    first_count = 0.48 / 0.56 + 0.36 / 0.52
    expected = [(first_count + 1) / 4, (3 - first_count) / 4]
    assert estimate_class_prior(logits, smoothing=1, iteration_count=2).tolist() == pytest.approx(expected)
