"""The shipped configs: their values, and training steps on small stubs of their datasets and weights."""

import io
import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from support import Run, format_assignments, run_command

from usb_simis.data.dataset import ImageDataset
from usb_simis.frozen.backbone import Backbone
from usb_simis.frozen.prototype_model import load_backbone
from usb_simis.nets.factory import build_net
from usb_simis.settings.schema import Settings
from usb_simis.settings.yaml_files import list_presets
from usb_simis.testing.toy_runs import SHORT_RUN, generate_images
from usb_simis.training.builder import build_algorithm
from usb_simis.training.fingerprints import compute_fingerprints
from usb_simis.training.launch import configure_run

# Tables 7 to 9 of the SimiS paper, by preset name prefix: net, image size, labeled and unlabeled batch size, optimizer,
# learning rate, layer decay, schedule, epochs, steps per epoch and EMA decay.
PAPER_HYPERPARAMETERS = {
    "cifar": ("wrn_28_2", 32, 64, 128, "SGD", 0.03, 1, "constant", 256, 1024, 0.999),
    "stl10": ("wrn_28_2", 32, 64, 128, "SGD", 0.03, 1, "constant", 256, 1024, 0.999),
    "vit_cifar100": ("vit_small_patch2_32", 32, 16, 16, "AdamW", 5e-4, 0.5, "cosine", 200, 1024, 0),
    "vit_food101": ("vit_small_patch16_224", 224, 16, 16, "AdamW", 1e-3, 0.5, "cosine", 200, 1024, 0),
    "imagenet127": ("resnet50", 112, 256, 512, "SGD", 0.1, 1, "cosine", 200, 2500, 0.999),
}
PAPER_PRESETS = [name for name in list_presets() if name.startswith("paper/") and "foc" not in name]
TINY_RUN = {"num_train_iter": 2, "epoch": 2, "batch_size": 2, "num_warmup_iter": 0, "num_workers": 0}
TINY_RUN |= {"num_classes": 3, "num_labels": 4, "lb_imb_ratio": 4, "simis_marginal": "[1, 0, 0]", "simis_beta": 2}
TINY_PAPER_RUN = TINY_RUN | {"ulb_num_labels": 3, "ulb_imb_ratio": 1}
SMALL_TRANSFORMER = {"hidden_size": 768, "num_hidden_layers": 1, "intermediate_size": 8}


@pytest.mark.parametrize("preset", PAPER_PRESETS)
def test_paper_preset_has_the_published_hyperparameters(preset):
    args = configure_run(preset).settings
    actual = (args.net, args.img_size, args.batch_size, args.batch_size * args.uratio, args.optim, args.lr)
    actual += (args.layer_decay, args.lr_schedule, args.epoch, args.num_train_iter / args.epoch, args.ema_m)
    (expected,) = (row for prefix, row in PAPER_HYPERPARAMETERS.items() if preset.startswith(f"paper/{prefix}"))
    assert actual == expected
    assert (args.weight_decay, args.imb_algorithm) == (5e-4, "simis")
    assert (args.ulb_imb_ratio < 0) == preset.endswith("reversed")
    assert configure_run(preset, {"algorithm": "remixmatch"}).settings.uratio == (2 if "imagenet" in preset else 1)


def test_save_name_is_unique_for_each_paper_preset_and_base():
    save_names = {
        configure_run(preset, {"algorithm": base}).settings.save_name
        for preset in PAPER_PRESETS
        for base in ("fixmatch", "remixmatch")
    }
    assert len(save_names) == 2 * len(PAPER_PRESETS) == 38


def test_lr_schedule_depends_on_the_config_and_not_on_the_method():
    Path("usb.yaml").write_text("imb_algorithm: simis\n")
    Path("base.yaml").write_text("algorithm: fixmatch\n")
    assert {configure_run("usb.yaml", method=method).settings.lr_schedule for method in ("fixmatch", "abc")} == {
        "constant"
    }
    assert {configure_run("base.yaml", method=method).settings.lr_schedule for method in ("fixmatch", "abc")} == {
        "cosine"
    }


def attempt_preset(preset, settings):
    return run_command("train", preset, *format_assignments(settings), "--out", "run")


def train_preset(preset, settings):
    """Train `preset`, assert that it takes two steps, expands twice and saves a model, and return the run."""
    result = attempt_preset(preset, settings)
    assert result.status == 0, result.stderr
    run = Run("run")
    assert (run.results["steps"], len(run.read_metric("simis/added"))) == (2, 2)
    assert run.checkpoint["optimizer"]["state"]
    assert np.isfinite(run.read_metric("eval/loss")).all()
    assert (run.path / "model.safetensors").exists()
    assert not Path("data_statistics").exists()
    return run


@pytest.fixture
def stub_datasets(monkeypatch):
    """Replace torchvision's datasets, which would download, with three-class stubs."""

    class StubDataset:
        def __init__(self, root, train=True, split=None, download=False):
            size = 40 if split else 32
            seed = [None, "train", "test", "unlabeled"].index(split) + train
            images, self.targets = generate_images([6, 6, 6] if train else [1, 1, 1], seed, size)
            self.data = images.transpose(0, 3, 1, 2) if split else images
            self.labels = self._labels = self.targets
            self._image_files = [Path(root, f"{split}{index}.png") for index in range(len(images))]
            Path(root).mkdir(parents=True, exist_ok=True)
            for image, path in zip(images, self._image_files, strict=True):
                Image.fromarray(image).save(path)

    for name in ("CIFAR10", "CIFAR100", "STL10", "Food101"):
        monkeypatch.setattr(torchvision.datasets, name, StubDataset)


@pytest.mark.usefixtures("stub_datasets")
class TestImageDatasets:
    @pytest.mark.parametrize("preset", ["frozen", "pretrained"])
    def test_frozen_backbone_trains_on_cifar(self, preset, stub_hub):
        run = train_preset(preset, TINY_PAPER_RUN | {"dataset": "cifar10", "img_size": 28})
        assert run.results["test"]["balanced_accuracy"] == 1

    @pytest.mark.parametrize("base", ["fixmatch", "remixmatch", "adamatch", "flexmatch", "freematch", "softmatch"])
    def test_wrn_trains_on_cifar(self, base):
        run = train_preset("paper/cifar10_1500_100", TINY_PAPER_RUN | {"algorithm": base})
        split = run.read_json("split.json")
        assert split["labeled_counts"] == [4, 2, 1]
        assert len({*split["labeled"], *split["unlabeled"]}) == 7 + 3
        assert "val" not in run.results

    def test_wrn_trains_on_stl10(self):
        assert train_preset("paper/stl10_150_10", TINY_RUN).read_metric("simis/precision") == []

    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"net": "wrn_28_2", "fast": False},
            {"net": "vit_tiny_patch2_32", "foc_input": "both", "layer_decay": 0.5, "foc_repeat": 1},
        ],
        ids=["resnet50v2", "wrn with USB's views", "vit with edges"],
    )
    def test_foc_trains_on_stl10(self, settings):
        overrides = {"use_pretrain": False, "foc_clusters": 4, "batch_size": 2, "uratio": 1, "img_size": 32}
        result = attempt_preset("paper/foc_stl10", TINY_RUN | overrides | settings)
        assert result.status == 0, result.stderr
        assert Run("run").results["clusters"]["count"] == 4
        assert (Path("run") / "model.safetensors").exists()

    @pytest.mark.parametrize("preset", ["vit_cifar100_50_10", "vit_food101_250_25"])
    def test_vit_loads_pretrain_path(self, preset):
        weights = build_net(configure_run(f"paper/{preset}").settings.net, 5).state_dict()
        torch.save({"model": weights}, "weights.pth")
        settings = TINY_PAPER_RUN | {"pretrain_path": "weights.pth", "batch_size": 1, "num_eval_iter": 2}
        run = train_preset(f"paper/{preset}", settings)
        name = "blocks.0.attn.qkv.weight"
        torch.testing.assert_close(run.checkpoint["model"][name].cpu(), weights[name], atol=1e-4, rtol=0)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"pretrain_path": "missing.pth"}, "there is no file"),
            ({"pretrain_path": "other.pth"}, "lacks 49 layers"),
            ({"pretrain_path": "None"}, "needs pretrain_path"),
            ({"pretrain_path": "None", "net": "timm/resnet10t"}, "did not load from huggingface.co"),
            ({"num_labels": 8}, "ask for 14 items"),
            ({"num_labels": 40}, "no unlabeled items"),
            ({"lb_imb_ratio": 9}, "leaves class 2 no label"),
        ],
    )
    def test_missing_weights_and_infeasible_splits_are_rejected(self, settings, message, monkeypatch):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
        torch.save({"model": {"other.weight": torch.ones(1)}}, "other.pth")
        result = attempt_preset("paper/vit_cifar100_50_10", TINY_PAPER_RUN | settings)
        assert result.status == 2, result.stderr
        assert message in result.stderr


def test_resnet_trains_on_imagenet127():
    for split_name in ("train", "val"):
        for index, (image, label) in enumerate(zip(*generate_images([8, 4, 2]), strict=True)):
            Path(f"data/imagenet127/{split_name}/n{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"data/imagenet127/{split_name}/n{label}/{index}.png")
    run = train_preset("paper/imagenet127_1pct", TINY_RUN | {"num_labels": 7})
    assert len(run.read_json("split.json")["unlabeled"]) == 7
    settings = TINY_RUN | {"num_labels": 7, "net": "small_cnn", "algorithm": "remixmatch", "simis_marginal": "labeled"}
    usb, batched = (
        build_algorithm(configure_run("paper/imagenet127_1pct", settings | {"fast": fast})) for fast in (False, True)
    )
    assert isinstance(batched.dataset_dict["train_ulb"], ImageDataset)
    assert compute_fingerprints(batched.run_data) == compute_fingerprints(usb.run_data)
    for name in ("train_lb", "train_ulb", "eval"):
        expected, actual = (next(iter(algorithm.loader_dict[name])) for algorithm in (usb, batched))
        assert all(actual[key].shape == expected[key].shape for key in expected if key.startswith("x_"))
    torch.testing.assert_close(actual["x_lb"].cpu(), expected["x_lb"], atol=1e-5, rtol=0)


def test_timm_net_loads_pretrain_path(data):
    weights = build_net("timm/resnet10t", 3).features.state_dict()
    torch.save(weights, "weights.pth")
    settings = SHORT_RUN | {"net": "timm/resnet10t", "pretrain_path": "weights.pth", "lr": 0, "layer_decay": 0.5}
    assert attempt_preset("scratch", settings | {"dataset": "folder", "data_dir": data}).status == 0
    name = "layer1.0.conv1.weight"
    assert torch.equal(Run("run").checkpoint["model"][f"features.{name}"].cpu(), weights[name])
    assert run_command("evaluate", "run", data).status == 0


@pytest.fixture
def stub_text_task():
    """Write a small BERT model and a three-class AG News dataset to the paths that USB reads."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sun", "rain", "snow", "very"]
    config = transformers.BertConfig(vocab_size=len(tokens), **SMALL_TRANSFORMER)
    transformers.BertModel(config).save_pretrained("bert-base-uncased")
    Path("bert-base-uncased/vocab.txt").write_text("\n".join(tokens))
    Path("data/ag_news").mkdir(parents=True)
    texts = ["very " * (index // 3) + tokens[5 + index % 3] for index in range(18)]
    items = {index: {"ori": text, "aug_0": text, "aug_1": text, "label": index % 3} for index, text in enumerate(texts)}
    for split_name in ("train", "dev", "test"):
        Path(f"data/ag_news/{split_name}.json").write_text(json.dumps(items))


@pytest.mark.usefixtures("stub_text_task")
def test_bert_trains_on_text():
    assert train_preset("text", TINY_RUN).results.keys() >= {"val", "test"}


@pytest.mark.usefixtures("stub_text_task")
@pytest.mark.parametrize(("method", "loss_name"), [("fixmatch_foc", "ambiguity_loss"), ("foc", "mi_loss")])
def test_overclustering_trains_on_text(method, loss_name):
    settings = TINY_RUN | {"algorithm": method, "imb_algorithm": None, "foc_clusters": 4, "batch_size": 2}
    result = attempt_preset("text", settings)
    assert result.status == 0, result.stderr
    assert Run("run").read_metric(f"train/{loss_name}")
    assert Run("run").results["test"]["clusters"]["in_use"] > 0


def test_wav2vec_trains_on_audio():
    model_directory = "facebook/wav2vec2-base-960h"
    config = transformers.Wav2Vec2Config(
        conv_dim=[8] * 7, num_conv_pos_embeddings=2, mask_time_prob=0, layerdrop=0, **SMALL_TRANSFORMER
    )
    transformers.Wav2Vec2Model(config).save_pretrained(model_directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(model_directory)
    Path("data/urbansound8k").mkdir(parents=True)
    items = {}
    for index in range(18):
        np.save(buffer := io.BytesIO(), np.sin(np.arange(4000, dtype=np.float32) * (1 + index % 3) / 10 + index))
        items[index] = {"wav": buffer.getvalue(), "label": index % 3}
    for split_name in ("train", "dev", "test"):
        Path(f"data/urbansound8k/{split_name}.pkl").write_bytes(pickle.dumps(items))
    train_preset("audio", TINY_RUN | {"max_length_seconds": 0.25})


@pytest.mark.parametrize("method", ["simpro", "darp", "tras", "daso"])
def test_complete_config_keeps_its_hyperparameters_with_the_data_flag(data, method):
    cifar_args, directory_args = (
        configure_run("paper/cifar10_1500_100", data=path, method=method).saved_settings for path in (None, data)
    )
    changed_keys = {key for key in cifar_args if cifar_args[key] != directory_args[key]}
    assert changed_keys == {"dataset", "data_dir", "num_classes", "save_name"}


def test_scratch_preset_disables_flips(data):
    assert configure_run("scratch", {"optim": "AdamW"}, data).settings.symmetry == "none"


def test_load_backbone_uses_the_requested_gpu(stub_gpu, monkeypatch):
    monkeypatch.setattr(Backbone, "to", lambda _, device, dtype: device)
    settings = Settings(net="timm/test_resnet", freeze_backbone=True, gpu=1)
    with mock.patch("torch.manual_seed"):
        assert load_backbone(settings) == torch.device("cuda", 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="device_count is patched only without a GPU")
def test_device_count_is_patched_only_for_train_py():
    assert eval("torch.cuda.device_count()", {"torch": torch, "get_algorithm": None}) == 0
    assert eval("torch.cuda.device_count()", {"torch": torch, "get_algorithm": None, "main_worker": None}) == 1
