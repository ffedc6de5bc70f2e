import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from usb_simis.algorithms.foc.losses import (
    compute_ambiguity_loss,
    compute_inverse_cross_entropy,
    compute_mutual_information,
    count_unlabeled_in_batch,
)
from usb_simis.algorithms.foc.schedule import Phases, Plateau
from usb_simis.algorithms.foc.triplets import TripletSampler
from usb_simis.data.builtin.syn_ce import CLASSES, compute_soft_labels, generate_syn_ce_source, render_shapes
from usb_simis.settings.schema import Settings


def convert_to_logits(*probabilities):
    return torch.tensor(probabilities).log()[:, None]


def generate_logits(seed):
    return 3 * torch.randn(2, 7, 2, 5, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("fraction", "expected"), [(0, [0, 0, 0, 0]), (0.5, [0, 50, 10, 50]), (1, [0, 90, 10, 50])])
def test_unlabeled_count_in_batch_matches_table_1_of_the_supplement(fraction, expected):
    totals = [(100, 0), (10, 90), (90, 10), (50, 50)]
    assert [count_unlabeled_in_batch(100, *total, fraction) for total in totals] == expected


def test_batch_reserves_labeled_images_if_any_exist():
    assert (count_unlabeled_in_batch(10, 1, 10**6, 1), count_unlabeled_in_batch(10, 0, 5, 0)) == (8, 10)


def test_syn_ce_soft_labels_match_the_supplement():
    assert compute_soft_labels(60, 1.3) == pytest.approx([0.35, 0.35, 0, 0.15, 0.15, 0])
    assert compute_soft_labels(330, 2) == pytest.approx([0, 0, 0, 0.75, 0, 0.25])


def test_syn_ce_images_match_their_labels():
    yellow, blue = render_shapes(np.array([60.0, 240.0]), np.array([1.0, 2.0]), np.random.default_rng(0))
    assert (yellow.max((0, 1)).tolist(), blue.max((0, 1)).tolist()) == ([255, 255, 0], [0, 0, 255])
    for image, ratio in ((yellow, 1), (blue, 2)):
        small, large = np.linalg.eigvalsh(np.cov(np.nonzero(image.max(2) > 127)))
        assert math.sqrt(large / small) == pytest.approx(ratio, rel=0.1)
    source = generate_syn_ce_source(Settings())
    assert (source.train.votes.max(1) == 1).all()
    assert (source.unlabeled.votes.max(1) < 1).all()
    assert np.bincount(source.train.labels).tolist() == [240] * len(CLASSES)


def test_losses_match_known_values():
    inverse = compute_inverse_cross_entropy(convert_to_logits([0.75, 0.25]), convert_to_logits([0.2, 0.8]))
    assert inverse.item() == pytest.approx(-0.75 * math.log(0.8) - 0.25 * math.log(0.2))
    distinct, uniform = convert_to_logits([1.0, 0.0], [0.0, 1.0]), convert_to_logits([0.5, 0.5], [0.5, 0.5])
    assert compute_mutual_information(distinct, distinct).item() == pytest.approx(math.log(2))
    assert compute_mutual_information(distinct, uniform).item() == pytest.approx(0, abs=1e-6)


@given(st.integers(0, 1000))
def test_losses_and_gradients_match_naive_formulas(seed):
    logits = generate_logits(seed).requires_grad_()
    p, q = logits.double().softmax(-1)
    joints = [
        sum(torch.outer(a, b) + torch.outer(b, a) for a, b in zip(p[:, h], q[:, h], strict=True)) / 14 for h in (0, 1)
    ]
    naive_information = torch.stack([(j * (j / torch.outer(j.sum(0), j.sum(1))).log()).sum() for j in joints])
    for actual, expected in (
        (compute_inverse_cross_entropy(*logits), -(p * (1 - q).log()).sum(-1)),
        (compute_mutual_information(*logits), naive_information),
    ):
        torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=1e-4)
        gradients = (torch.autograd.grad(loss.sum(), logits, retain_graph=True)[0] for loss in (actual, expected))
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", [compute_inverse_cross_entropy, compute_mutual_information])
def test_losses_are_finite_in_half_precision(loss, dtype):
    logits = torch.tensor([[6e4, -6e4, 0], [6e4, 6e4, -6e4], [0, 0, 0]], dtype=dtype)[:, None].requires_grad_()
    value = loss(logits, logits.roll(1, 0)).mean() + loss(logits, logits).mean()
    value.backward()
    assert value.isfinite()
    assert logits.grad.isfinite().all()


def test_ambiguity_loss_targets_the_least_confident_unlabeled_images():
    ambiguous = torch.zeros(5, requires_grad=True)
    compute_ambiguity_loss(ambiguous, torch.tensor([[9.0, 0], [0.1, 0], [0, 8], [0, 1]]), fraction=0.5).backward()
    assert (ambiguous.grad < 0).tolist() == [False, False, True, False, True]


@given(st.lists(st.integers(0, 3), min_size=2).filter(lambda labels: len(set(labels)) > 1), st.booleans())
def test_triplet_has_a_positive_and_a_negative_for_its_anchor(labels, balanced):
    labels = np.array(labels)
    anchors, positives, negatives = TripletSampler(labels).sample_triplets(8, 3, balanced, np.random.default_rng(0))
    assert (anchors.reshape(3, 8) == anchors[:8]).all()
    assert (labels[anchors] == labels[positives]).all()
    assert ((anchors != positives) == (np.bincount(labels)[labels[anchors]] > 1)).all()
    assert (labels[anchors] != labels[negatives]).all()


@pytest.mark.parametrize(("balanced", "expected"), [(True, 0.5), (False, 0.1)])
def test_balanced_triplets_oversample_a_small_class(balanced, expected):
    labels = np.repeat([0, 2], [90, 10])
    anchors, *_ = TripletSampler(labels).sample_triplets(4000, 1, balanced, np.random.default_rng(0))
    assert (labels[anchors] == 2).mean() == pytest.approx(expected, abs=0.03)


def test_phase_boundaries_and_head_alternation():
    phases = Phases.from_fractions(1000, warmup=0.3, heads_only=0.1, alternation_interval=5)
    assert [phases.get_phase(step) for step in (299, 300, 399, 400)] == [
        "warm-up",
        "heads only",
        "heads only",
        "fine-tuning",
    ]
    assert [phases.is_overclustering_step(step) for step in (0, 4, 5, 9, 10)] == [True, True, False, False, True]
    assert Phases.from_fractions(1000, 0, 0, alternation_interval=500).alternation_interval == 10


def test_learning_rate_drops_after_each_plateau():
    plateau, states = Plateau(), []
    for step, accuracy in enumerate([0.5, 0.4, 0.4, 0.5, 0.4, 0.4, 0.6, 0.6], 1):
        plateau.record_score(step, accuracy, plateau_steps=2, first_step=2)
        states.append((plateau.drops, plateau.stalled_for))
    assert states == [(0, 0), (0, 0), (0, 1), (1, 2), (1, 3), (2, 4), (2, 0), (2, 1)]
