import math

import numpy as np
import pytest

from usb_simis.functional.cluster_metrics import ClusterAssignments, Clustering, GroundTruth, compute_fuzzy_metrics


def test_fuzzy_metrics_match_known_values():
    ground_truth = GroundTruth(
        np.array([0, 0, 1, 1]), np.array([[4, 0], [3, 1], [0, 0], [1, 3]]), np.array([0, 1, 2, 2])
    )
    assignments = ClusterAssignments(np.array([0, 0, 2, 2]), np.ones(4), np.array([0.1, 0.9, 0.5, 0.3]))
    metrics = compute_fuzzy_metrics(ground_truth, np.zeros((4, 2)), assignments, np.array([0, 1, 0]))
    assert metrics["kl"] == pytest.approx((math.log(2) + 0.75 * math.log(1.5) + 0.25 * math.log(0.5)) / 2)
    assert (metrics["entropy_auroc"], metrics["ambiguity_auroc"]) == (0.5, 0.75)
    assert metrics["clusters"] == {
        **{"accuracy": 0.5, "purity": 0.75, "consistency": 0.875, "in_use": 2, "largest_share": 0.5},
        "consistency_by_cluster": [0.875, None, 0.875],
    }


def test_assign_classes_uses_predictions_only_to_break_ties():
    clustering = Clustering(np.array([0, 0, 0, 1, 2, 2]), 3)
    assert clustering.assign_classes(np.array([0, -1, -1, -1, 0, 1]), np.tile([0.0, 1.0], (6, 1))).tolist() == [0, 1, 1]
