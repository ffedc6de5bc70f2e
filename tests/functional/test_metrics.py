import math

import numpy as np
import pytest
from sklearn import metrics

from usb_simis.functional.metrics import ClassificationMetrics, compute_interval


def test_summary_skips_an_absent_class_and_an_unknown_label():
    summary = ClassificationMetrics.from_predictions([0, 0, 0, 2, 2, -1], [0, 0, 1, 2, 0, 1], 3).build_summary(
        ["a", "b", "c"], [9, 1, 4]
    )
    assert summary.pop("recall") == pytest.approx({"a": 2 / 3, "b": None, "c": 1 / 2})
    expected = {"images": 5, "accuracy": 3 / 5, "balanced_accuracy": 7 / 12, "macro_f1": 2 / 3, "tail_accuracy": 1 / 2}
    assert summary == pytest.approx(expected)


def test_metrics_match_scikit_learn():
    labels, predictions = np.random.default_rng(0).integers(0, 7, (2, 300))
    actual = ClassificationMetrics.from_predictions(labels, predictions, 7)
    assert actual.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, predictions))
    assert actual.macro_f1 == pytest.approx(metrics.f1_score(labels, predictions, average="macro"))
    assert actual.macro_precision == pytest.approx(metrics.precision_score(labels, predictions, average="macro"))


def test_compute_interval_matches_known_values():
    labels, is_correct = np.array([0] * 8 + [1] * 2), np.arange(10) != 9
    sampling_error = 1.96 * math.sqrt(0.09 / 8 + 0.25 / 2) / 2
    assert compute_interval(labels, is_correct) == pytest.approx(sampling_error)
    bias = (0 + 0.25 * 2 * math.log(2)) / 2
    assert compute_interval(labels, is_correct, None, True) == pytest.approx(math.hypot(sampling_error, 2 * bias))


def test_compute_interval_grows_only_with_correlated_errors():
    labels, is_correct = np.zeros(8, dtype=int), np.arange(8) < 4
    independent = 1.96 * math.sqrt(0.25 / 8)
    assert compute_interval(labels, is_correct, np.arange(8) // 2) == pytest.approx(independent * math.sqrt(2 * 4 / 3))
    assert compute_interval(labels, is_correct, np.arange(8) % 4) == pytest.approx(independent)
