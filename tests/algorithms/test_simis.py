"""SimiS: expansion of the labeled set, and logit adjustment by the expanded prior."""

import numpy as np
import pytest
from algorithm_support import BASE_ALGORITHMS, create_algorithm, get_net_settings, train_algorithm
from support import get_training_error, have_equal_weights, train_run

from usb_simis.testing.toy_runs import CONVERGING_RUN, write_dataset


def count_labels(algorithm):
    """Return the per-class counts of the current labeled set of `algorithm`."""
    return np.bincount(algorithm.loader_dict["train_lb"].dataset.targets)


@pytest.mark.parametrize("base", BASE_ALGORITHMS)
def test_simis_la_expands_the_labeled_set_of_every_base(data, base):
    settings = {"algorithm": base, "simis_marginal": "[0, 0, 0.001]", "simis_beta": 2} | get_net_settings(base)
    run = train_run(data, "--method", "simis_la", **settings)
    assert run.results["algorithm"] == base
    assert len(run.read_metric("simis/added")) == 3
    assert max(run.read_metric("simis/added")) > 0
    assert (run.path / "model.safetensors").exists()


def test_quotas_use_the_expanded_counts_and_added_images_do_not_accumulate(data):
    # N = 27 and beta = 9. Counts 18, 6, 3 give quotas 4, 5; counts 18, 10, 8 give 2, 2; counts 18, 8, 5 give 2, 3.
    run = train_run(data, "--method", "simis_la", **CONVERGING_RUN | {"num_train_iter": 120})
    assert run.read_metric("simis/added/blue") == [4, 2, 2]
    assert run.read_metric("simis/added/clover") == [5, 2, 3]
    assert run.read_metric("simis/imbalance_ratio") == [18 / 8, 18 / 5, 18 / 6]
    state, unlabeled_paths = run.checkpoint["SimiSHook"], run.read_json("split.json")["unlabeled"]
    added_paths = [unlabeled_paths[index] for index in state["added"]]
    assert all("/unlabeled/" in path for path in added_paths)
    # A file's name is its index, and each class has 12 consecutive files.
    assert [int(path[-7:-4]) // 12 for path in added_paths] == state["labels"].tolist()


@pytest.mark.parametrize(
    ("settings", "expected_counts"),
    [
        ({"simis_marginal": "labeled"}, [0, 4, 5]),
        ({"simis_marginal": "[1, 3, 0]", "simis_beta": 8}, [4, 0, 6]),
        ({"simis_marginal": "estimated"}, [0, 0, 0]),
        ({"simis_marginal": "labeled", "simis_beta": "N", "simis_sort": "entropy"}, [0, 12, 12]),
        ({"simis_marginal": "labeled", "simis_beta": "N/K^2", "simis_sort": "random"}, [0, 1, 1]),
    ],
)
def test_simis_settings_determine_the_added_counts(data, settings, expected_counts):
    run = train_run(data, "--method", "simis_la", **CONVERGING_RUN | settings)
    assert np.bincount(run.checkpoint["SimiSHook"]["labels"], minlength=3).tolist() == expected_counts


def test_simis_marginal_of_the_wrong_length_is_rejected(data):
    assert "simis_marginal has 2 values" in get_training_error(data, "--method", "simis", simis_marginal="[1, 2]")


@pytest.mark.parametrize("method", ["simis_la", "simis_plus"])
def test_expansion_excludes_duplicates_of_labeled_images(tmp_path, method):
    root = write_dataset(tmp_path / "data", unlabeled=(1, 0, 0))
    for path in (root / "train/clover").iterdir():
        (root / f"unlabeled/copy_{path.name}").write_bytes(path.read_bytes())
    assert train_run(root, "--method", method, **CONVERGING_RUN).read_metric("simis/added") == [0, 0, 0]


@pytest.mark.parametrize("method", ["simis_la", "simis_plus"])
def test_precision_is_logged_only_with_hidden_labels(data, tmp_path, method):
    assert train_run(data, "--method", method, out="no_hidden_labels").read_metric("simis/precision") == []
    root = write_dataset(tmp_path / "data", train=(30, 30, 30), unlabeled=())
    run = train_run(root, "--method", method, num_labels=18, lb_imb_ratio=6, **CONVERGING_RUN)
    assert run.read_metric("simis/precision")[-1] == 1


def test_expansion_updates_state_that_depends_on_the_labeled_set(data):
    settings = {"simis_marginal": [0, 0, 1], "simis_beta": 5, "simis_la": True, "overwrite": True}
    remixmatch = train_algorithm(data, algorithm="remixmatch", imb_algorithm="abc_simis", **settings)
    class_counts = count_labels(remixmatch)
    assert class_counts.sum() > 27
    assert remixmatch.hooks_dict["DistAlignHook"].p_target.tolist() == pytest.approx(class_counts / class_counts.sum())
    assert remixmatch.lb_class_dist.tolist() == pytest.approx(3 / class_counts)

    simmatch = train_algorithm(data, algorithm="simmatch", imb_algorithm="simis", **settings)
    assert simmatch.mem_bank.shape[1] == count_labels(simmatch).sum() > 27
    assert simmatch.labels_bank.tolist() == simmatch.loader_dict["train_lb"].dataset.targets.tolist()

    cossl = train_algorithm(data, imb_algorithm="cossl_simis", **settings)
    assert len(cossl.loader_dict["tfe_train_lb"].sampler.weights) == cossl.lb_cnt_per_class.sum() > 27


@pytest.mark.parametrize(
    ("base", "imb_algorithm", "expected_is_adjusted"),
    [
        ("fixmatch", "simis", [True]),
        ("remixmatch", "simis", [True]),
        ("dash", "simis", [True, False]),
        ("fixmatch", "abc_simis", [True, False, False]),
        ("fixmatch", "daso_simis", [True, False]),
    ],
)
def test_logit_adjustment_applies_the_expanded_prior_only_to_the_labeled_loss(
    data, base, imb_algorithm, expected_is_adjusted
):
    algorithm = create_algorithm(
        data, algorithm=base, imb_algorithm=imb_algorithm, simis_la=True, simis_tau=2, simis_marginal=[0, 0, 1]
    )
    unadjusted_logits, last_step_calls = [], []

    def record_offset(_, arguments, __):
        if algorithm.it == 5:
            offset = (arguments[0] - unadjusted_logits[-1])[0].detach().cpu()
            last_step_calls.append((offset, count_labels(algorithm)))

    algorithm.ce_loss.register_forward_pre_hook(lambda _, arguments: unadjusted_logits.append(arguments[0]))
    algorithm.ce_loss.register_forward_hook(record_offset)
    algorithm.train()
    assert [bool(offset.any()) for offset, _ in last_step_calls] == expected_is_adjusted
    offset, class_counts = last_step_calls[0]
    assert class_counts.sum() > 27
    assert offset.tolist() == pytest.approx(2 * np.log(class_counts / class_counts.sum()), abs=1e-5)


def test_simis_la_setting_is_equivalent_to_the_simis_la_method(data):
    run = train_run(data, imb_algorithm="simis", simis_la=True, out="from_setting")
    assert run.results["method"] == "simis_la"
    weights = run.checkpoint["model"]
    assert have_equal_weights(weights, train_run(data, "--method", "simis_la").checkpoint["model"])
    assert not have_equal_weights(weights, train_run(data, "--method", "simis", out="unadjusted").checkpoint["model"])


@pytest.mark.parametrize("fast", [True, False])
def test_simis_repeat_repeats_only_the_true_labels(data, fast):
    algorithm = train_algorithm(
        data, imb_algorithm="simis_la", simis_share=0.5, simis_repeat=3, symmetry="all", fast=fast
    )
    pseudo_labels = algorithm.hooks_dict["SimiSHook"].labels.numpy()
    assert len(pseudo_labels)
    assert (count_labels(algorithm) - np.bincount(pseudo_labels, minlength=3)).tolist() == [54, 18, 9]
