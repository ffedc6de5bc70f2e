"""The baselines: USB's imbalanced methods, SimPro and the logit-adjusted methods."""

import numpy as np
import pytest
import torch
from algorithm_support import create_algorithm, load_first_batches, train_algorithm
from safetensors.torch import load_file
from semilearn.core.utils import IMB_ALGORITHMS
from support import have_equal_weights, train_run

from usb_simis.algorithms.hooks import LogitAdjustmentHook
from usb_simis.testing.toy_runs import write_dataset

USB_IMBALANCED_METHODS = [
    name
    for name in IMB_ALGORITHMS.keys()  # noqa: SIM118 (not a dict)
    if IMB_ALGORITHMS[name].__module__.startswith("semilearn")
]


@pytest.mark.parametrize("method", USB_IMBALANCED_METHODS)
def test_train_command_runs_usb_imbalanced_methods(data, method):
    run = train_run(data, "--method", method, crest_num_gens=2, tras_warmup_epochs=1, darp_warmup_epochs=1)
    assert run.results["method"] == method
    assert run.results["steps"] == (12 if "crest" in method else 6)
    assert (run.path / "model.safetensors").exists()


def test_fullysupervised_la_trains_on_hidden_labels(data):
    upper_bound = train_run(data, "--method", "fullysupervised_la", labeled_fraction=0.4, out="upper_bound")
    supervised = train_run(data, "--method", "supervised_la")
    assert have_equal_weights(upper_bound.checkpoint["model"], supervised.checkpoint["model"])


def test_crest_adds_most_to_the_smallest_class_in_any_class_order(tmp_path):
    crest = create_algorithm(write_dataset(tmp_path / "data", train=(6, 3, 24)), "crest+", crest_alpha=1.5)
    labels = crest.set_dataset([np.arange(12) + 12 * label for label in range(3)])["train_lb"].targets
    # The imbalance ratio is 8, so the sampling fractions are 1, 1/2 and 1/4. USB rounds down.
    assert np.bincount(labels).tolist() == pytest.approx([6 + 6, 3 + 12, 24 + 3], abs=1)


def test_simpro_step_matches_the_reference_formula(data):
    simpro = create_algorithm(data, "simpro", simpro_p_cutoff=0.6, simpro_tau=None)
    simpro.call_hook("before_run")
    prior_hook = simpro.hooks_dict["Shares"]
    logits = 3 * torch.randn(36, 3, generator=torch.Generator().manual_seed(0))
    initial_masses = torch.tensor([[1.0, 1, 2], [5, 3, 2]])
    prior_hook.masses = initial_masses.clone()
    simpro.model.register_forward_hook(lambda *_: {"logits": logits})
    labeled, unlabeled = load_first_batches(simpro)
    _, metrics = simpro.train_step(**simpro.process_batch(**labeled, **unlabeled))

    def compute_posterior(batch_logits, class_prior):
        weighted = batch_logits.exp() * torch.tensor(class_prior) ** 2
        return weighted / weighted.sum(1, keepdim=True)

    targets = compute_posterior(logits[12:24], [0.25, 0.25, 0.5])
    probabilities = compute_posterior(logits, [0.5, 0.3, 0.2])
    accepted = targets * (targets.amax(1, keepdim=True) >= 0.6)
    assert 0 < accepted.sum() < 11.5
    expected_labeled_loss = -probabilities[range(12), labeled["y_lb"].repeat(2)].log().mean().item()
    expected_unlabeled_loss = -(accepted * probabilities[24:].log()).sum().item() / 12
    assert metrics["train/sup_loss"] == pytest.approx(expected_labeled_loss)
    assert metrics["train/unsup_loss"] == pytest.approx(expected_unlabeled_loss, rel=1e-5)
    batch_masses = torch.stack([accepted.sum(0), accepted.sum(0) + 6 * torch.tensor([18, 6, 3]) / 27])
    torch.testing.assert_close(prior_hook.masses, initial_masses.lerp(batch_masses, 1 / 1.6))


def test_posthoc_la_trains_as_its_base_and_subtracts_the_log_prior(data):
    posthoc = train_run(data, "--method", "posthoc_la", out="posthoc")
    assert have_equal_weights(posthoc.checkpoint["model"], train_run(data, "--method", "fixmatch").checkpoint["model"])
    offset = load_file(posthoc.path / "model.safetensors")["offset"]
    torch.testing.assert_close(offset, torch.tensor([27 / 18, 27 / 6, 27 / 3]).log())


def test_label_smoothing_mixes_each_label_with_the_prior(data):
    algorithm = create_algorithm(data, "fixmatch")
    hook = LogitAdjustmentHook(smoothing=0.1)
    hook.before_run(algorithm)
    hook.before_train_epoch(algorithm)
    labels = algorithm.process_batch(y_lb=torch.tensor([2]))["y_lb"]
    prior = np.array([18, 6, 3]) / 27
    expected = -(0.9 * np.log(prior[2]) + 0.1 * prior @ np.log(prior))
    assert algorithm.ce_loss(torch.zeros(1, 3), labels, reduction="mean").item() == pytest.approx(expected)


def test_label_smoothing_targets_do_not_depend_on_tau(data):
    algorithm = train_algorithm(
        data, algorithm="supervised_la", imb_algorithm=None, supervised_la_tau=2, la_smoothing=0.5
    )
    algorithm.hooks_dict["LogitAdjustmentHook"].before_run(algorithm)  # The end of the run detached it.
    targets = []
    algorithm.ce_loss.register_forward_hook(lambda _, arguments, __: targets.append(arguments[1]))
    labels = algorithm.process_batch(y_lb=torch.tensor([2]))["y_lb"]
    algorithm.ce_loss(torch.zeros(1, 3, device=labels.device), labels, reduction="mean")
    assert targets[0][0].tolist() == pytest.approx([9 / 27, 3 / 27, 0.5 + 1.5 / 27])
