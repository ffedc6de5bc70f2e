"""SimiS+: its pseudo-label loss and its prototype head."""

from unittest import mock

import numpy as np
import pytest
import torch
from algorithm_support import BASE_ALGORITHMS, get_net_settings, train_algorithm
from support import evaluate_run, train_run
from torch.nn.functional import cross_entropy

from usb_simis.algorithms.simis_plus import hooks
from usb_simis.testing.toy_runs import CONVERGING_RUN, write_dataset


@pytest.mark.parametrize("base", [*BASE_ALGORITHMS, "fixmatch_foc"])
def test_simis_plus_is_the_default_and_its_saved_model_reproduces_the_recall(data, base):
    run = train_run(data, algorithm=base, **get_net_settings(base))
    assert run.results["method"] == "simis_plus"
    assert evaluate_run(run, data)["recall"] == run.results["test"]["recall"]


@pytest.mark.parametrize(("base", "expected"), [("fixmatch", False), ("supervised", True)])
def test_labeled_loader_includes_added_images_only_without_an_unlabeled_loss(data, base, expected):
    algorithm = train_algorithm(data, algorithm=base, simis_balance=0)
    assert len(algorithm.hooks_dict["SimiSHook"].added) > 0
    loader_indices = algorithm.loader_dict["train_lb"].dataset.data.indices
    assert np.isin(loader_indices, algorithm.run_data.split.unlabeled_only).any() == expected


@pytest.mark.parametrize("use_cat", [True, False])
def test_pseudo_label_loss_matches_the_reference_formula(data, use_cat):
    algorithm = train_algorithm(data, device="cpu", amp=False, use_cat=use_cat, simis_plus_cutoff=0.34)
    hook, head = algorithm.hooks_dict["PseudoLabelHook"], algorithm.hooks_dict["SimiSHook"].teacher
    hook.before_run(algorithm)
    hook.before_train_epoch(algorithm)
    net = algorithm.model.eval()
    labeled, weak, strong = torch.randn(3, 12, 3, 16, 16)
    _, metrics = algorithm.train_step(labeled, torch.zeros(12, dtype=torch.long), weak, strong)

    with torch.no_grad():
        outputs, class_prior = net(weak), head.log_shares.exp()
        posterior = (hook.teacher.blend(outputs["logits"], outputs["feat"]) + head.offset).softmax(1) * class_prior
        posterior /= posterior.sum(1, keepdim=True)
        targets = posterior**2 / (posterior**2).sum(1, keepdim=True)
        weights = (targets / class_prior.sqrt()).sum(1)
        losses = cross_entropy(net(strong)["logits"] + class_prior.sqrt().log(), targets, reduction="none")
        expected = (losses * weights / weights.mean() * (posterior.amax(1) >= 0.34)).mean().item()
    assert metrics["train/unsup_loss"] == pytest.approx(expected, rel=1e-3)
    assert expected > 0


@pytest.mark.parametrize(
    "counts_by_split",
    [{"train": (18, 6, 1)}, {"unlabeled": (24, 12, 0)}, {"unlabeled": (1, 0, 0)}, {"train": (9, 9, 9)}],
    ids=["one label", "no unlabeled image of a class", "one unlabeled image", "balanced"],
)
def test_simis_plus_converges_on_edge_case_class_counts(tmp_path, counts_by_split):
    run = train_run(write_dataset(tmp_path / "data", **counts_by_split), **CONVERGING_RUN)
    assert run.results["test"]["balanced_accuracy"] > 0.9


def test_final_model_uses_the_head_of_the_best_step(tmp_path, monkeypatch):
    def set_decreasing_accuracy(hook, metrics):
        metrics["eval/balanced_acc"] = 1 / hook.algorithm.completed_steps

    monkeypatch.setattr("usb_simis.training.hooks.metrics.MetricsHook.log_evaluation", set_decreasing_accuracy)
    algorithm = train_algorithm(write_dataset(tmp_path / "data", val=(3, 3, 3)))
    best, last = (
        torch.load(algorithm.run_directory / name)["SimiSHook"] for name in ("model_best.pth", "latest_model.pth")
    )
    assert torch.equal(algorithm.prototype_blend.directions.cpu(), best["head"]["blend"]["directions"])
    assert not torch.equal(algorithm.prototype_blend.directions.cpu(), last["head"]["blend"]["directions"])


@pytest.mark.parametrize(
    ("val_counts", "expected_max_counts"), [((), [6, 6, 50_000]), ((3, 3, 3), [50_000, 6, 50_000, 6, 50_000])]
)
def test_fit_head_uses_all_items_only_if_the_head_may_be_saved(tmp_path, monkeypatch, val_counts, expected_max_counts):
    monkeypatch.setattr(hooks, "fit_head", fit_head := mock.Mock(wraps=hooks.fit_head))
    train_run(write_dataset(tmp_path / "data", val=val_counts))
    assert [call.args[2] for call in fit_head.call_args_list] == expected_max_counts
