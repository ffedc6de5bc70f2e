"""Fuzzy Overclustering: the `foc` method, and the `<base>_foc` wrappers that add its heads to another algorithm."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from algorithm_support import create_algorithm, load_first_batches
from semilearn import BasicDataset, Trainer, get_algorithm, get_config, get_net_builder
from semilearn.core import AlgorithmBase
from semilearn.core.utils import ALGORITHMS
from support import (
    Run,
    attempt_training,
    evaluate_run,
    get_training_error,
    have_equal_weights,
    read_csv,
    run_command,
    train_run,
)
from torch.utils.data import DataLoader
from torchvision.transforms import ToTensor

from usb_simis.algorithms.foc.algorithm import FOC
from usb_simis.errors import InputError
from usb_simis.testing.toy_runs import CONVERGING_RUN, SHORT_RUN, generate_images, write_dataset, write_images

WRAPPED_BASES = [name.removesuffix("_foc") for name in ALGORITHMS.keys() if name.endswith("_foc")]  # noqa: SIM118
BACKBONE_WEIGHT = "features.0.weight"
CUSTOM_DATASET_SETTINGS = {"net": "small_cnn", "dataset": "custom", "num_classes": 3}


def test_foc_batches_contain_only_the_images_that_the_step_uses(data):
    foc = create_algorithm(data, "foc", num_train_iter=10, foc_warmup=0.2)
    batch_sizes = [(*map(len, batch.labeled), len(batch.unlabeled)) for batch in map(foc.sample_step, range(4))]
    assert batch_sizes == [(27, 27, 0, 27), (54, 54, 0, 0), (27, 27, 27, 27), (54, 54, 0, 0)]
    warmup_triplets, fine_tuning_triplets = foc.sample_step(0).labeled, foc.sample_step(2).labeled
    assert (warmup_triplets.anchor == warmup_triplets.same_class).all()
    assert (fine_tuning_triplets.anchor != fine_tuning_triplets.same_class).all()


def test_foc_light_accepts_batch_size_1_and_has_no_unlabeled_loss(data):
    run = train_run(data, "foc_light", net="small_cnn", batch_size=1, num_log_iter=1)
    assert run.results["method"] == "foc"
    assert run.read_metric("train/mi_loss") == []
    assert len(run.read_metric("train/inverse_loss")) == 3


def test_heads_only_phase_uses_foc_heads_lr_and_freezes_the_backbone(data):
    initial_weights = create_algorithm(data, "foc").model.state_dict()
    run = train_run(data, "--method", "foc", foc_warmup=0, foc_heads_only=1, foc_heads_lr=0.02)
    weights = run.checkpoint["model"]
    assert run.read_metric("lr")[0] == pytest.approx(0.02)
    assert torch.equal(weights[BACKBONE_WEIGHT].cpu(), initial_weights[BACKBONE_WEIGHT].cpu())
    assert not torch.equal(weights["foc.normal.weight"].cpu(), initial_weights["foc.normal.weight"].cpu())


@pytest.mark.parametrize(
    "settings",
    [
        {"foc_ce": 2},
        {"foc_mi": 2},
        {"foc_inverse": 2},
        {"foc_dropout": 0},
        {"foc_views": "usb"},
        {"foc_class_pairs": False},
        {"foc_balanced": False},
        {"foc_unlabeled": 0},
        {"foc_repeat": 1},
    ],
    ids=str,
)
def test_each_foc_setting_changes_the_weights(data, settings):
    default = train_run(data, "--method", "foc", out="default")
    changed = train_run(data, "--method", "foc", out="changed", **settings)
    assert not torch.equal(default.checkpoint["model"][BACKBONE_WEIGHT], changed.checkpoint["model"][BACKBONE_WEIGHT])


@pytest.mark.parametrize(("foc_input", "channel_count"), [("sobel", 2), ("both", 5)])
def test_model_with_sobel_input_is_saved_and_exported(data, foc_input, channel_count):
    run = train_run(data, "--method", "foc", foc_input=foc_input)
    assert run.checkpoint["model"][BACKBONE_WEIGHT].shape[1] == channel_count
    assert evaluate_run(run, data) == {"split": "test", **run.results["test"]}
    if foc_input == "both":
        assert run_command("export", run.path, "--out", "model.onnx").status == 0


def test_head_selection_lr_decay_and_early_stopping_use_only_validation_images(tmp_path, data):
    settings = {"num_train_iter": 30, "epoch": 30, "lr": 1e-30, "lr_schedule": "constant"}
    settings |= {"foc_warmup": 0, "foc_heads_only": 0, "foc_plateau": 4}
    run_without_val = train_run(data, "--method", "foc", out="without_val", **settings)
    weights = run_without_val.checkpoint["model"]
    assert (run_without_val.results["steps"], set(run_without_val.read_metric("lr"))) == (30, {1e-30})
    assert torch.equal(weights["foc.chosen"], weights["foc.losses"].argmin(1))

    settings |= {"num_train_iter": 90, "epoch": 90, "foc_stop": 0.1}
    run = train_run(write_dataset(tmp_path / "data", val=(3, 3, 3)), "--method", "foc", **settings)
    assert run.results["steps"] < 90
    assert run.read_metric("lr")[-1] < 1e-30
    assert "stopping at" in run.log
    stopped_weights = run.checkpoint["model"]
    assert run_command("train", "--out", "run", "--resume").status == 0
    assert have_equal_weights(run.checkpoint["model"], stopped_weights)


@pytest.mark.parametrize("preset", ["scratch", "frozen"])
def test_foc_clusters_a_dataset_without_labels(tmp_path, preset, stub_hub):
    write_images(tmp_path / "flat", (20, 20, 20), 0, None)
    settings = CONVERGING_RUN | {"num_classes": 3, "foc_clusters": 6, "img_size": 28}
    run = train_run(tmp_path / "flat", preset, "--method", "foc", **settings)
    assert run.results["classes"] == ["group 1", "group 2", "group 3"]
    labels_by_cluster = {}
    for row in read_csv("run/clusters/clusters.csv"):
        labels_by_cluster.setdefault(row["cluster"], set()).add(int(row["image"][:3]) // 20)
    assert len(labels_by_cluster) > 1
    assert all(len(labels) == 1 for labels in labels_by_cluster.values())
    assert run_command("cluster", "run", tmp_path / "flat", "--out", "clusters").status == 0


def test_invalid_foc_settings_are_rejected_with_a_remedy(tmp_path, data):
    assert "Set batch_size=14, or foc_clusters=18" in get_training_error(data, "--method", "foc", foc_clusters=40)
    assert "use fixmatch_foc" in get_training_error(data, algorithm="foc", imb_algorithm="simis")
    assert "add up to more than 1" in get_training_error(data, "--method", "foc", foc_warmup=0.95)
    write_images(tmp_path / "one", (5,), 0)
    assert "Label another class, or give no labels" in get_training_error(tmp_path / "one", "--method", "foc")
    assert "use --method foc" in get_training_error(tmp_path / "one/amber", "--method", "fixmatch_foc")


def test_cluster_collapse_and_classes_without_a_cluster_are_reported(data, monkeypatch):
    def collapse_clusters(algorithm, items, is_final):
        algorithm.get_net(algorithm.ema_model).foc.overclustering.bias.data[::18] = 1e4

    monkeypatch.setattr(FOC, "fit_heads", collapse_clusters)
    run = train_run(data, "--method", "foc", ema_warmup=False)
    assert (run.read_metric("clusters/in_use")[-1], run.read_metric("clusters/largest_share")[-1]) == (1, 1)
    for text in (run.log, (run.path / "report.html").read_text(), " ".join(run.results["clusters"]["warnings"])):
        assert "collapsed: 1 of 18 are in use, and the largest has 100% of the images. Raise batch_size" in text
        assert "No cluster belongs to blue, clover" in text


@pytest.mark.parametrize(("method", "expected_method"), [("foc", "foc"), ("fixmatch_foc", "supervised_la_foc")])
def test_overclustering_converges_without_unlabeled_images(tmp_path, method, expected_method):
    run = train_run(write_dataset(tmp_path / "data", unlabeled=()), "--method", method, **CONVERGING_RUN)
    assert run.results["method"] == expected_method
    assert run.results["test"]["clusters"]["accuracy"] > 0.9


@pytest.mark.parametrize("method", ["foc", "fixmatch_foc"])
def test_overclustering_converges_on_custom_loaders(method):
    config = get_config(CONVERGING_RUN | CUSTOM_DATASET_SETTINGS | {"algorithm": method, "optim": "AdamW", "lr": 3e-3})
    datasets = [
        BasicDataset(
            method, *generate_images(counts, seed), 3, ToTensor(), is_ulb=seed == 1, strong_transform=ToTensor()
        )
        for seed, counts in enumerate([(18, 6, 3), (12, 12, 12), (5, 5, 5)])
    ]
    algorithm = get_algorithm(config, get_net_builder(config.net, False), None, None)
    Trainer(config, algorithm).fit(*(DataLoader(dataset, 4, shuffle=True) for dataset in datasets))
    metrics = Run(algorithm.run_directory.path).results["test"]
    assert min(metrics["accuracy"], metrics["clusters"]["accuracy"]) > 0.9


def test_wrapper_rejects_an_empty_labeled_loader():
    config = get_config(SHORT_RUN | CUSTOM_DATASET_SETTINGS | {"algorithm": "fixmatch_foc"})
    trainer = Trainer(config, get_algorithm(config, get_net_builder(config.net, False), None, None))
    with pytest.raises(InputError, match="the labeled set is empty"):
        trainer.fit(DataLoader([]), None, None)


@pytest.mark.parametrize("base", WRAPPED_BASES)
def test_wrapper_trains_and_saves_clusters_for_every_base(data, base):
    settings = {"num_train_iter": 2, "epoch": 1, "foc_detach": False, "foc_damping": 1}
    settings |= {"net": "wrn_28_2", "img_size": 32} if base == "crmatch" else {}
    run = train_run(data, "--method", f"{base}_foc", **settings)
    prefix = "backbone." if base in ("comatch", "crmatch", "remixmatch", "simmatch") else ""
    assert f"{prefix}foc.centres" in run.checkpoint["model"]
    assert bool(run.read_metric("train/ambiguity_loss")) == ("supervised" not in base)
    assert evaluate_run(run, data)["clusters"] == run.results["test"]["clusters"]


@pytest.mark.parametrize("method", ["simis_la", "abc_simis", "daso_simis", "cossl_simis"])
def test_wrapper_combines_with_simis(data, method):
    run = train_run(data, "--method", method, algorithm="fixmatch_foc", **CONVERGING_RUN)
    assert run.read_metric("simis/added")[-1] > 0
    assert run.results["test"]["clusters"]["accuracy"] > 0.9


def test_wrapper_is_created_for_an_algorithm_registered_later(data, monkeypatch):
    class CustomAlgorithm(AlgorithmBase):
        def train_step(self, x_lb, y_lb, x_ulb_w):
            loss = self.ce_loss(self.model(x_lb)["logits"], y_lb, reduction="mean")
            return {"loss": loss}, {"train/sup_loss": loss.item()}

    monkeypatch.setattr(ALGORITHMS, "_dict", dict(ALGORITHMS._dict))
    ALGORITHMS.register("custom")(CustomAlgorithm)
    run = train_run(data, "--method", "custom_foc", **CONVERGING_RUN)
    assert run.results["test"]["clusters"]["accuracy"] > 0.9
    assert run.read_metric("train/ambiguity_loss")


def test_foc_damping_scales_the_unlabeled_loss_in_one_forward_pass(data):
    losses, forward_calls = [], []
    for damping in (0, 1):
        algorithm = create_algorithm(data, "fixmatch_foc", foc_damping=damping, foc_detach=False, p_cutoff=0)
        algorithm.model.foc.ambiguous.bias.data.fill_(np.log(3))  # An ambiguity of 3/4.
        forward_calls.clear()
        algorithm.model.features.register_forward_hook(lambda *_: forward_calls.append(None))
        labeled, unlabeled = load_first_batches(algorithm)
        _, metrics = algorithm.train_step(**algorithm.process_batch(**labeled, **unlabeled))
        losses.append(metrics["train/unsup_loss"])
        assert len(forward_calls) == 1
    assert losses[1] == pytest.approx(losses[0] / 4)


def test_wrapper_changes_the_backbone_only_without_foc_detach(data):
    def train_backbone(method, **settings):
        return train_run(data, "--method", method, "--overwrite", **settings).checkpoint["model"][BACKBONE_WEIGHT]

    assert torch.equal(train_backbone("fixmatch_foc"), train_backbone("fixmatch"))
    assert not torch.equal(
        train_backbone("fixmatch_foc", foc_detach=False), train_backbone("fixmatch", detach_weak=False)
    )


def test_frozen_backbone_is_the_default_with_the_data_flag_and_rejects_sobel(data, stub_hub):
    result = run_command("train", "--data", data, "--method", "fixmatch_foc", "num_train_iter=20", "--out", "run")
    assert result.status == 0, result.stderr
    assert "freeze_backbone: true" in Path("run/config.yaml").read_text()
    shutil.rmtree("run")
    result = attempt_training(data, "frozen", "--method", "foc", foc_input="sobel", img_size=28)
    assert "Sobel needs a net that is trained on pixels" in result.stderr


@pytest.mark.parametrize("method", ["foc", "fixmatch_foc"])
def test_overclustering_trains_in_an_ensemble_with_a_frozen_model(data, stub_hub, method):
    run = train_run(data, "pretrained", "--method", method, img_size=32, foc_clusters=12)
    assert evaluate_run(run, data) == {"split": "test", **run.results["test"]}


def test_demo_foc_writes_a_gallery():
    run = train_run(None, "demo_foc")
    assert run.results["test"].keys() >= {"kl", "ambiguity_auroc", "clusters"}
    assert 'id="ring"' in Path("run/clusters/index.html").read_text()
