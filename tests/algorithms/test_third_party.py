"""Methods of other packages, in plain USB style and through `usb_simis.extension`."""

import copy
import re
from collections import deque

import numpy as np
import pytest
import torch
from algorithm_support import create_algorithm, train_algorithm
from semilearn.algorithms.fixmatch import FixMatch
from semilearn.algorithms.fullysupervised import FullySupervised
from semilearn.core import AlgorithmBase, ImbAlgorithmBase
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS
from support import ROOT, Run, attempt_training, have_equal_weights, read_csv, run_command, train_run
from torch import nn

import usb_simis
from usb_simis.algorithms.hooks import LogitAdjustmentHook
from usb_simis.extension import AlgorithmTraits, Method, MethodSettings, StatefulHook
from usb_simis.testing.toy_runs import stop_at_step, write_dataset
from usb_simis.training.class_traits import get_class_traits

PRETRAINED_SETTINGS = {"frozen_net": "timm/vit_small_patch14_dinov2.lvd142m", "frozen_size": 28, "frozen_weight": 0.5}


@pytest.fixture(autouse=True)
def _isolate_registries(monkeypatch):
    for registry in (ALGORITHMS, IMB_ALGORITHMS):
        monkeypatch.setattr(registry, "_dict", dict(registry._dict))


def assert_model_file_gives_the_logged_loss(run, data):
    """The loss depends on every logit, so this fails if the file has another head or offset than the run had."""
    predictions = usb_simis.load(run.path / "model.safetensors").predict(data / "test", probabilities=True)
    loss = -np.log([prediction.probabilities[prediction.image.split("/")[0]] for prediction in predictions]).mean()
    assert loss == pytest.approx(run.read_metric("eval/loss")[-1], rel=1e-3)


class TwoHeadNet(nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, x, **options):
        outputs = self.backbone(x, **options)
        return outputs | {"second": self.head(outputs["feat"])}


class TwoHeadFixMatch(FixMatch):
    def build_head(self):
        return nn.Linear(128, self.num_classes)

    def set_model(self):
        return TwoHeadNet(super().set_model(), self.build_head())

    def set_ema_model(self):
        return copy.deepcopy(self.model)

    def evaluate(self, eval_dest="eval", out_key="logits", return_logits=False):
        return super().evaluate(eval_dest, "second", return_logits)


class WeakViewLossFixMatch(FixMatch):
    def train_step(self, x_lb, y_lb, x_ulb_w, x_ulb_s):
        out_dict, log_dict = super().train_step(x_lb, y_lb, x_ulb_w, x_ulb_s)
        out_dict["loss"] += self.weak_loss_weight * out_dict["feat"]["x_ulb_w"].square().mean()
        return out_dict, log_dict


@pytest.mark.parametrize(
    ("registry", "bases"),
    [
        (IMB_ALGORITHMS, (ImbAlgorithmBase,)),
        (IMB_ALGORITHMS, (Method,)),
        (ALGORITHMS, (FixMatch,)),
        (ALGORITHMS, (Method, FixMatch)),
    ],
    ids=["plain imbalanced", "Method imbalanced", "plain base", "Method base"],
)
def test_empty_method_trains_to_the_weights_of_fixmatch(data, registry, bases):
    registry.register("empty")(type("Empty", bases, {}))
    actual, expected = (train_run(data, "--method", name, out=name, p_cutoff=0.4) for name in ("empty", "fixmatch"))
    assert have_equal_weights(actual.checkpoint["model"], expected.checkpoint["model"])
    assert actual.read_json("review.json") == expected.read_json("review.json")


def test_simis_plus_treats_a_base_algorithm_by_its_traits_and_not_its_name(data):
    ALGORITHMS.register("semi_supervised_match")(type("Match", (FixMatch,), {}))
    actual, expected = (train_run(data, algorithm=name, out=name) for name in ("semi_supervised_match", "fixmatch"))
    assert have_equal_weights(actual.checkpoint["model"], expected.checkpoint["model"])


def test_step_traits_are_not_inherited_by_a_class_that_defines_the_step():
    empty, with_step = get_class_traits(type("Empty", (FixMatch,), {})), get_class_traits(WeakViewLossFixMatch)
    assert (empty.supports_detached_weak_view, empty.supports_cuda_graphs, empty.has_fixmatch_step) == (True,) * 3
    assert (with_step.supports_detached_weak_view, with_step.supports_cuda_graphs) == (None, False)
    assert not with_step.has_fixmatch_step
    assert not get_class_traits(TwoHeadFixMatch).supports_cuda_graphs
    declared = type("Declared", (WeakViewLossFixMatch,), {"traits": AlgorithmTraits(supports_cuda_graphs=True)})
    assert get_class_traits(declared).supports_cuda_graphs


def test_hidden_labels_are_never_inherited(data):
    for name, base in (("fullysupervised_plugin", FullySupervised), ("plugin_la", ALGORITHMS["fullysupervised_la"])):
        ALGORITHMS.register(name)(type("Plugin", (base,), {}))
        assert sum(create_algorithm(data, name, labeled_fraction=0.5).labeled_counts) == 13
    assert sum(create_algorithm(data, "fullysupervised_foc", labeled_fraction=0.5).labeled_counts) == 27


def test_detach_weak_is_off_for_an_undeclared_step_and_is_checked_when_set(data):
    for name, weight in (("needs_weak", 1), ("ignores_weak", 0)):
        ALGORITHMS.register(name)(type("Plugin", (WeakViewLossFixMatch,), {"weak_loss_weight": weight}))
    assert not create_algorithm(data, "needs_weak").run_settings.detach_weak
    result = attempt_training(data, "--method", "needs_weak", detach_weak=True)
    assert (result.status, "needs gradients through x_ulb_w" in result.stderr) == (2, True)
    actual = train_run(data, "--method", "ignores_weak", detach_weak=True, out="plugin")
    expected = train_run(data, "--method", "fixmatch", out="fixmatch")
    assert have_equal_weights(actual.checkpoint["model"], expected.checkpoint["model"])


def test_report_does_not_correct_the_prior_again_after_logit_adjustment_hook(data):
    @ALGORITHMS.register("adjusted")
    class Adjusted(FullySupervised):
        def set_hooks(self):
            super().set_hooks()
            self.register_hook(LogitAdjustmentHook())

    actual, expected = (train_run(data, "--method", name, out=name) for name in ("adjusted", "supervised_la"))
    assert actual.read_json("review.json")["estimated_shares"] == expected.read_json("review.json")["estimated_shares"]


def test_get_logits_override_is_scored_and_saved(data):
    @ALGORITHMS.register("mean_of_heads")
    class MeanOfHeads(TwoHeadFixMatch):
        def get_logits(self, data, out_key):
            outputs = self.model(data["x_lb"].cuda(self.gpu))
            return (outputs["logits"] + outputs["second"]) / 2 + torch.tensor([0, 0, 50]).cuda(self.gpu)

    run = train_run(data, "--method", "mean_of_heads")
    assert run.results["test"]["recall"] == {"amber": 0, "blue": 0, "clover": 1}
    assert_model_file_gives_the_logged_loss(run, data)


@pytest.mark.parametrize("settings", [{}, PRETRAINED_SETTINGS], ids=["net alone", "with a frozen net"])
def test_evaluate_in_usb_style_is_scored_on_the_ema_model(data, stub_hub, settings):
    @ALGORITHMS.register("own_evaluate")
    class OwnEvaluate(FixMatch):
        def evaluate(self, eval_dest="eval", out_key="logits", return_logits=False):
            return AlgorithmBase.evaluate(self, eval_dest, out_key, return_logits) | {f"{eval_dest}/own": 7}

    actual, expected = (
        train_run(data, "--method", name, out=name, **settings) for name in ("own_evaluate", "fixmatch")
    )
    assert actual.read_metric("eval/own") == [7, 7, 7]
    assert all(actual.read_metric(key) == expected.read_metric(key) for key in ("eval/loss", "eval/tail_acc"))
    assert read_csv(actual.path / "predictions.csv") == read_csv(expected.path / "predictions.csv")


def test_evaluate_without_logits_is_rejected_before_training(data):
    ALGORITHMS.register("no_logits")(type("NoLogits", (FixMatch,), {"evaluate": lambda *_, **__: {}}))
    result = attempt_training(data, "--method", "no_logits")
    assert (result.status, "must score self.loader_dict[eval_dest]" in result.stderr) == (2, True)


def test_second_head_in_usb_style_is_saved(data):
    ALGORITHMS.register("two_heads")(TwoHeadFixMatch)
    assert_model_file_gives_the_logged_loss(train_run(data, "--method", "two_heads"), data)


def test_nonlinear_second_head_gets_a_warning_and_no_model_file(data):
    @ALGORITHMS.register("nonlinear")
    class Nonlinear(TwoHeadFixMatch):
        def build_head(self):
            return nn.Sequential(nn.Linear(128, 16), nn.Tanh(), nn.Linear(16, self.num_classes))

    run = train_run(data, "--method", "nonlinear")
    assert "not a linear function of the net's features" in run.log
    assert not (run.path / "model.safetensors").exists()


def register_method_with_state(initial_state):
    @ALGORITHMS.register("stateful")
    class Stateful(FixMatch):
        state = initial_state

        def get_save_dict(self):
            return super().get_save_dict() | {"state": self.state}

        def load_model(self, load_path):
            checkpoint = super().load_model(load_path)
            self.loaded_state = checkpoint["state"]
            return checkpoint


def test_numpy_state_is_resumed(data):
    register_method_with_state([np.arange(3.0), np.int64(4), np.array([True])])
    with stop_at_step(3):
        assert attempt_training(data, "--method", "stateful").status == 1
    array, scalar, mask = train_algorithm(
        data, method="stateful", save_dir=".", save_name="run", resume=True
    ).loaded_state
    assert (array.tolist(), scalar, mask.tolist()) == ([0, 1, 2], 4, [True])


def test_unloadable_state_gets_a_warning_at_the_first_checkpoint(data):
    register_method_with_state(deque())
    assert "cannot be resumed: its checkpoint contains collections.deque" in train_run(data, "--method", "stateful").log


def test_log_dict_sequences_are_logged_by_element(data):
    @ALGORITHMS.register("verbose")
    class Verbose(FixMatch):
        def process_log_dict(self, **values):
            return super().process_log_dict(**values, class_losses=[1, 2.5], sizes=torch.arange(2), phase="warm-up")

    run = train_run(data, "--method", "verbose")
    assert [run.read_metric(f"train/{key}")[-1] for key in ("class_losses/0", "class_losses/1", "sizes/1")] == [
        1,
        2.5,
        1,
    ]
    assert run.read_metric("train/phase") == []


class EpochCounterHook(StatefulHook):
    count = 0

    def state_dict(self, algorithm):
        return {"count": self.count}

    def load_state_dict(self, algorithm, state):
        self.count = state["count"]

    def after_train_epoch(self, algorithm):
        self.count += 1


def register_counting_method(hook_name):
    class CounterSettings(MethodSettings):
        counter_scale: float = 1

    @IMB_ALGORITHMS.register("counter")
    class Counter(Method[CounterSettings]):
        def set_hooks(self):
            super().set_hooks()
            self.counter = EpochCounterHook()
            self.register_hook(self.counter, hook_name)

        def get_logit_offset(self):
            return torch.tensor([self.settings.counter_scale * self.counter.count, 0, 0])


@pytest.mark.parametrize("step", [3, 4, 5])
def test_resume_calls_after_train_epoch_once_per_epoch(data, step):
    register_counting_method("counter")
    with stop_at_step(step):
        assert attempt_training(data, "--method", "counter", num_eval_iter=1).status == 1
    assert run_command("train", "--out", "run", "--resume").status == 0
    assert Run("run").checkpoint["counter"] == {"count": 3}


def test_resume_rejects_a_checkpoint_without_a_hooks_state(data):
    register_counting_method("earlier_name")
    with stop_at_step(3):
        attempt_training(data, "--method", "counter")
    register_counting_method("later_name")
    result = run_command("train", "--out", "run", "--resume")
    assert (result.status, "no state for the hook 'later_name'" in result.stderr) == (2, True)


def test_model_file_has_the_hook_state_of_the_best_checkpoint(tmp_path):
    register_counting_method("counter")
    run = train_run(write_dataset(tmp_path / "data", val=(3, 3, 3)), "--method", "counter", counter_scale=100)
    assert run.results["model_step"] == 2
    assert usb_simis.load(run.path).network.predictor.offset.tolist() == [0, 0, 0]


def test_method_settings_are_validated_and_saved(data):
    register_counting_method("counter")
    assert "counter_scale is 'large'" in attempt_training(data, "--method", "counter", counter_scale="large").stderr
    assert (
        "counter_scale: 0.5"
        in (train_run(data, "--method", "counter", counter_scale=0.5).path / "config.yaml").read_text()
    )


def test_documented_method_trains_to_the_model_of_posthoc_la(data):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    exec(example, {"__name__": "example"})
    actual, expected = (train_run(data, "--method", name, out=name) for name in ("prior_offset", "posthoc_la"))
    assert actual.read_metric("eval/loss") == pytest.approx(expected.read_metric("eval/loss"), rel=1e-4)
