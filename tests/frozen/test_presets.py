"""The frozen and pretrained presets, on backbones with random weights."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from semilearn import Trainer, get_algorithm, get_config, get_dataset, get_net_builder
from semilearn.core.utils import IMB_ALGORITHMS
from support import Run, attempt_training, get_training_error, have_equal_weights, read_csv, run_command, train_run
from torch.utils.data import DataLoader

import usb_simis
from usb_simis.frozen.backbone import Backbone
from usb_simis.functional import block_selection
from usb_simis.settings.yaml_files import list_presets, merge_settings, read_settings_sources, read_yaml
from usb_simis.testing.toy_runs import SHORT_RUN, stop_at_step, write_dataset
from usb_simis.training import auto_values
from usb_simis.training.launch import configure_run

SIZE_SETTINGS = {"frozen": {"img_size": 28}, "pretrained": {"img_size": 16}}


@pytest.fixture(params=SIZE_SETTINGS)
def preset(request, stub_hub):
    return request.param


@pytest.fixture
def embedded_counts(monkeypatch):
    """The size of each batch that the backbone has embedded."""
    counts, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, x, *settings: counts.append(len(x)) or forward(self, x, *settings)
    )
    return counts


def test_evaluate_and_predict_reproduce_the_logged_results(data, preset, monkeypatch, tmp_path):
    run = train_run(data, preset, **SIZE_SETTINGS[preset])
    assert run.results["test"]["balanced_accuracy"] == run.read_metric("eval/balanced_acc")[-1] > 0.9
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    model_path = (run.path / "model.safetensors").rename("moved.safetensors")
    assert json.loads(run_command("evaluate", model_path, data, "--json").stdout) == {
        "split": "test",
        **run.results["test"],
    }
    logged = {row["image"]: row for row in read_csv(run.path / "predictions.csv")}
    predictions = usb_simis.predict(model_path, data)
    assert sorted(logged) == [prediction.image for prediction in predictions]
    for prediction in predictions:
        assert prediction.label == logged[prediction.image]["label"]
        assert prediction.confidence == pytest.approx(float(logged[prediction.image]["confidence"]), abs=0.02)


def test_resumed_and_repeated_runs_equal_the_uninterrupted_run(data, preset):
    settings = SIZE_SETTINGS[preset] | {"num_train_iter": 9, "epoch": 3}
    uninterrupted = train_run(data, preset, out="uninterrupted", **settings)
    with stop_at_step(5):
        assert attempt_training(data, preset, **settings).status == 1
    assert run_command("train", "--out", "run", "--resume").status == 0
    assert run_command("train", "uninterrupted/config.yaml", "--out", "repeated").status == 0
    assert all(
        have_equal_weights(Run(name).checkpoint["model"], uninterrupted.checkpoint["model"])
        for name in ("run", "repeated")
    )


@pytest.mark.parametrize(
    "method", [*IMB_ALGORITHMS.keys(), "fixmatch", "flexmatch", "remixmatch", "simmatch", "supervised"]
)
def test_any_method_trains_on_cached_features(data, stub_hub, method):
    run = train_run(data, "frozen", "--method", method, img_size=28, num_train_iter=60, num_eval_iter=60, batch_size=12)
    assert run.results["test"]["balanced_accuracy"] > 0.6


@pytest.mark.parametrize("method", ["abc", "tras"])
def test_auxiliary_head_is_initialized_from_the_frozen_model(data, stub_hub, method):
    weights = train_run(data, "frozen", "--method", method, img_size=28, lr=1e-9).checkpoint["ema_model"]
    torch.testing.assert_close(weights["aux_classifier.weight"], weights["backbone.classifier.weight"])


def test_only_new_images_are_embedded_again(tmp_path, stub_hub, embedded_counts, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = write_dataset(tmp_path / "data")
    train_run(root, "frozen", img_size=28, symmetry="none")
    assert sum(embedded_counts) == 27 + 36 + 15
    embedded_counts.clear()
    (root / "unlabeled/000.png").rename(root / "train/amber/new.png")
    (root / "unlabeled/001.png").write_bytes((root / "unlabeled/001.png").read_bytes() + b"changed")
    train_run(root, "frozen", "--method", "fixmatch", out="second", img_size=28, symmetry="none")
    assert run_command("predict", "second", root).status == 0
    assert sum(embedded_counts) == 1
    train_run(root, "frozen", out="third", img_size=28, symmetry="none", margin=1)
    assert sum(embedded_counts) == 1 + 27 + 36 + 15


def test_run_without_held_out_split_cross_validates_and_trains_on_every_label(tmp_path, preset):
    root = write_dataset(tmp_path / "data", train=(12, 6, 1), test=())
    result = attempt_training(root, preset, **SIZE_SETTINGS[preset])
    run = Run("run")
    assert "the frozen model, cross-validated, 18 items" in result.stdout
    assert run.results.keys().isdisjoint({"val", "test"})
    assert run.results["cross_validated"]["recall"] == {"amber": 1, "blue": 1, "clover": None}
    assert run.read_json("split.json")["labeled_counts"] == [12, 6, 1]
    assert "cross-validated scores" in (run.path / "report.html").read_text()


def test_training_ignores_test_images(tmp_path, preset):
    runs = [
        train_run(write_dataset(tmp_path / name, test=counts), preset, out=f"{name}_run", **SIZE_SETTINGS[preset])
        for name, counts in (("with", (5, 5, 5)), ("without", ()))
    ]
    assert have_equal_weights(*(run.checkpoint["model"] for run in runs))
    assert runs[0].read_metric("simis/added") == runs[1].read_metric("simis/added")


def test_frozen_model_selects_the_pseudo_labels(data, stub_hub):
    settings = {"lr": 0, "labeled_fraction": 0.5}
    frozen_only, net_only = (
        train_run(data, "pretrained", out=f"w{weight}", frozen_weight=weight, **settings) for weight in (1, 0)
    )
    assert frozen_only.read_metric("simis/precision")[0] == 1
    assert net_only.results["test"]["balanced_accuracy"] < frozen_only.results["test"]["balanced_accuracy"]


def test_wrong_label_is_reported(tmp_path, stub_hub):
    root = write_dataset(tmp_path / "data", train=(40, 40, 40), test=())
    (root / "train/amber/000.png").rename(root / "train/blue/wrong.png")
    (issue,) = train_run(root, "frozen", img_size=28).read_json("review.json")["suspects"]
    assert (issue["image"], issue["given"], issue["label"]) == ("train/blue/wrong.png", "blue", "amber")


def test_offline_error_suggests_the_scratch_preset(data):
    result = run_command("train", "--data", data, "--out", "run")
    assert (result.status, Path("run").exists()) == (2, False)
    assert all(text in result.stderr for text in ("huggingface.co", "network", "scratch preset"))


def test_weights_load_from_a_local_file(data):
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, "weights.safetensors")
    settings = {"net": "timm/test_resnet@2", "pretrain_path": "weights.safetensors"}
    run = train_run(
        data, "pretrained", frozen_net="timm/test_resnet", frozen_path="weights.safetensors", frozen_size=32, **settings
    )
    backbone = usb_simis.load(run.path).network.frozen.backbone.net
    torch.testing.assert_close(backbone.conv1[0].weight.float().cpu(), weights["conv1.0.weight"], rtol=0.01, atol=0)


def test_preset_trains_under_usb_trainer(data, preset):
    settings = merge_settings(read_settings_sources(list_presets()[preset])) | SHORT_RUN | SIZE_SETTINGS[preset]
    config = get_config(settings | {"dataset": "folder", "data_dir": str(data)})
    trainer = Trainer(config, get_algorithm(config, get_net_builder(config.net, from_name=False), None, None))
    datasets = get_dataset(
        config, config.algorithm, config.dataset, config.num_labels, config.num_classes, config.data_dir
    )
    labeled, unlabeled, test = (DataLoader(datasets[name], 6) for name in ("train_lb", "train_ulb", "eval"))
    trainer.fit(labeled, unlabeled, test)
    saved = usb_simis.load(Path(config.save_dir, config.save_name)).evaluate(data)
    assert trainer.evaluate(test, use_ema_model=True)["acc"] == saved["accuracy"] > 0.9


def test_run_with_version_1_features_keeps_them_and_its_automatic_values(data, stub_hub, monkeypatch):
    arguments = ["train", "pretrained", "img_size=16", f"--data={data}"]
    assert run_command(*arguments, "feature_version=1", "--out=uninterrupted").status == 0
    with stop_at_step(5):
        assert run_command(*arguments, "feature_version=1", "--out=run").status == 1
    config_path = Path("run/config.yaml")
    config_path.write_text(config_path.read_text().replace("feature_version: 1\n", ""))
    monkeypatch.setattr(auto_values, "_MIN_STEPS", 20)
    assert run_command(*arguments, "--out=run", "--resume").status == 0
    assert have_equal_weights(Run("run").checkpoint["model"], Run("uninterrupted").checkpoint["model"])
    backbone, pixels = usb_simis.load("run").network.frozen.backbone.float().cpu(), torch.zeros(1, 28, 28, 3)
    torch.testing.assert_close(backbone(pixels), backbone.net(backbone.view.normalize_only(pixels)))


def test_combined_blocks_reach_the_model_file_and_onnx(data, stub_hub, monkeypatch, tmp_path):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=2))
    monkeypatch.setattr(block_selection, "is_significantly_better", lambda *_: True)
    run = train_run(data, "frozen", img_size=28, amp=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    model, logged = usb_simis.load(run.path), {row["image"]: row for row in read_csv(run.path / "predictions.csv")}
    assert model.network.frozen.projection.shape == (768, 384)
    for prediction in model.predict(data):
        assert prediction.confidence == pytest.approx(float(logged[prediction.image]["confidence"]), abs=0.02)
    assert model.export("model.onnx") < 2e-3


@pytest.mark.parametrize(("width", "expected"), [(40, 112), (10, 140)])
def test_auto_size_is_larger_if_most_patches_are_padding(tmp_path, monkeypatch, width, expected):
    for index, name in enumerate("abab"):
        pixels = np.random.default_rng(index).integers(0, 256, (40, width), dtype=np.uint8)
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / name / f"{index}.png")
    monkeypatch.setattr(auto_values, "_count_training_images", lambda *_: 24_269)
    assert configure_run(keys={"amp": False, "device": "cpu"}, data=tmp_path / "data").settings.frozen_size == expected


def test_auto_symmetry_requires_a_backbone(data):
    assert "needs a frozen backbone" in get_training_error(data, symmetry="auto")


@pytest.mark.parametrize(
    ("image_count", "has_bfloat16", "expected"),
    [(500, True, (100, 224)), (24_269, True, (1500, 168)), (24_269, False, (900, 112)), (300_000, True, (1500, 84))],
)
def test_auto_steps_and_size_depend_on_the_data_and_the_device(data, monkeypatch, image_count, has_bfloat16, expected):
    monkeypatch.setattr(auto_values, "_count_training_images", lambda *_: image_count)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    settings = configure_run(data=data).settings
    assert (settings.num_train_iter, settings.frozen_size) == expected
    settings = configure_run(keys={"num_train_iter": 40, "frozen_size": 56}, data=data).settings
    assert (settings.num_train_iter, settings.num_warmup_iter, settings.frozen_size) == (40, 2, 56)


def test_default_preset_depends_on_the_settings(data, stub_hub):
    assert configure_run(data=data).settings.frozen_net.endswith("dinov2.lvd142m")
    assert configure_run(keys={"net": "small_cnn"}, data=data).settings.frozen_net is None
    assert configure_run(keys={"freeze_backbone": "True"}, data=data).settings.net.endswith("dinov2.lvd142m")
    assert configure_run(data=data, method="abc").settings.algorithm == "fixmatch"
    usb_simis.train(data=data, out="run", img_size=16)
    assert "auto" not in read_yaml(Path("run/config.yaml")).values()
