"""The train, evaluate and doctor commands, and the help."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import Run, attempt_training, evaluate_run, get_training_error, run_command, run_python, train_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from usb_simis.settings.yaml_files import read_yaml
from usb_simis.testing.toy_runs import (
    CLASSES,
    CONVERGING_RUN,
    run_before_step,
    stop_at_step,
    write_dataset,
    write_images,
)


def test_help_imports_neither_torch_nor_usb():
    import_log = run_python("-X", "importtime", "-m", "usb_simis", "--help").stderr
    assert "typer" in import_log
    assert "torch" not in import_log


def test_evaluate_reproduces_the_saved_metrics_without_importing_usb(data):
    run = train_run(data, "--method", "abc_simis")
    result = run_python(
        "-X", "importtime", "-m", "usb_simis", "evaluate", run.path / "model.safetensors", data, "--json"
    )
    assert json.loads(result.stdout) == {"split": "test", **run.results["test"]}
    assert "semilearn" not in result.stderr


@pytest.mark.parametrize(("method", "head"), [("abc", "aux_classifier"), ("cossl_simis", "teacher_classifier")])
def test_model_file_contains_the_method_specific_head(data, method, head):
    run = train_run(data, "--method", method)
    assert torch.equal(
        load_file(run.path / "model.safetensors")["head.weight"], run.checkpoint["ema_model"][f"{head}.weight"].cpu()
    )


def test_train_accepts_two_classes_without_held_out_images(tmp_path):
    write_images(tmp_path / "data", (8, 3), seed=0, classes=["10", "2"])
    write_images(tmp_path / "data/unlabeled", (6, 6), seed=1, classes=None)
    run = train_run(tmp_path / "data", **CONVERGING_RUN)
    assert not run.results.keys() & {"val", "test"}
    write_images(tmp_path / "new", (2, 2), seed=2, classes=["10", "2"])
    assert evaluate_run(run, "new")["recall"] == {"10": 1, "2": 1}


def test_train_falls_back_to_supervised_la_without_unlabeled_images(tmp_path):
    run = train_run(write_dataset(tmp_path / "data", unlabeled=()))
    assert run.results["method"] == "supervised_la"
    assert "no unlabeled images" in run.log


def test_results_use_the_weights_with_the_best_validation_accuracy(tmp_path):
    root = write_dataset(tmp_path / "data", val=(4, 4, 0))
    with run_before_step(59, lambda algorithm: algorithm.ema_model.classifier.weight.data.neg_()):
        run = train_run(root, **CONVERGING_RUN)
    best_accuracy, last_accuracy = run.read_metric("eval/balanced_acc")
    assert run.results["val"]["balanced_accuracy"] == best_accuracy > last_accuracy
    assert run.results["val"]["recall"]["clover"] is None
    assert (run.results["model_step"], run.results["steps"]) == (30, 60)
    assert evaluate_run(run, root) == {"split": "test", **run.results["test"]}


def test_command_line_settings_override_the_config_file(data):
    Path("custom.yaml").write_text("net: small_cnn\nalgorithm: flexmatch\nseed: 7\nlr: 5e-4\n")
    settings = read_yaml(train_run(data, "custom.yaml", seed=2).path / "config.yaml")
    assert [settings[key] for key in ("seed", "lr", "algorithm", "imb_algorithm")] == [2, 0.0005, "flexmatch", None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learning_rate=0.1"], "did you mean 'lr'"),
        (["simis_bet=N"], "did you mean 'simis_beta'"),
        (["simis_beta=-1", "--method=simis"], "simis_beta is '-1'"),
        (["lr=fast"], "lr is 'fast'"),
        (["p_cutoff=95"], "p_cutoff is '95'"),
        (["clip=1.0"], "clip_grad"),
        (["num_classes=10"], "num_classes is 10, and the data has 3"),
        (["algorithm=simis"], "'simis' is an imb_algorithm"),
        (["--method", "simsi"], "did you mean 'simis'"),
        (["--method", "adsh", "algorithm=remixmatch"], "adsh over remixmatch"),
        (["dataset=cifar01"], "did you mean 'cifar10'"),
        (["net=smal_cnn"], "did you mean 'small_cnn'"),
        (["net=timm/resnet1"], "did you mean 'resnet18'"),
        (["net=vit_tiny_patch2_32"], "img_size is 16"),
        (["data_dir=nowhere"], "no file or directory at"),
        (["missing.yaml"], "'missing.yaml' is neither a file nor a preset"),
    ],
)
def test_train_rejects_invalid_input_before_writing_any_file(data, arguments, message):
    assert message in get_training_error(data, *arguments)


def test_train_replaces_a_run_only_with_overwrite(data):
    run = train_run(data)
    (run.path / "notes.txt").write_text("user notes")
    original_files = {path: path.read_bytes() for path in run.path.iterdir()}
    assert "already contains a run" in attempt_training(data).stderr
    assert attempt_training(data, "--overwrite", num_classes=4).status == 2
    assert "lr was 0.03 and is now 0.5" in attempt_training(data, "--resume", lr=0.5).stderr
    assert {path: path.read_bytes() for path in run.path.iterdir()} == original_files
    assert train_run(data, "--overwrite", seed=3).results["seed"] == 3
    assert (len(run.read_metric("simis/added")), run.log.count("Training")) == (3, 1)
    assert (run.path / "notes.txt").read_text() == "user notes"


@pytest.mark.parametrize("name", ["log.txt", "split.json", "config.yaml", "metrics.jsonl", "latest_model.pth"])
def test_run_resumes_after_the_first_write_of_a_file_fails(data, name):
    original_open = open

    def open_or_fail(file, *args, **kwargs):
        if name in str(file):
            raise OSError("stopped by the test")
        return original_open(file, *args, **kwargs)

    with mock.patch("io.open", open_or_fail), mock.patch("builtins.open", open_or_fail):
        assert attempt_training(data).status == 1
    assert "starts at step 0" in train_run(data, "--resume").log


def test_resume_restarts_an_unsaved_run_and_preserves_user_files(data):
    with stop_at_step(1):
        attempt_training(data)
    assert "starts at step 0" in train_run(data, "--resume").log
    Path("project").mkdir()
    Path("project/config.yaml").write_text("seed: 4  # Written by the user.")
    assert attempt_training(data, "--resume", out="project").status == 2
    assert Path("project/config.yaml").read_text() == "seed: 4  # Written by the user."


def test_finished_run_resumes_from_a_checkpoint_with_a_module_prefix(data):
    checkpoint = train_run(data).checkpoint
    for name in ("model", "ema_model"):
        checkpoint[name] = {f"module.{key}": weight for key, weight in checkpoint[name].items()}
    torch.save(checkpoint, "run/latest_model.pth")
    assert run_command("train", "num_train_iter=12", "--out", "run", "--resume").status == 0
    assert "Resumed at step 6" in Run("run").log
    assert Run("run").results["steps"] == 12


def test_log_tensorboard_and_wandb_receive_the_same_metrics(tmp_path):
    root = write_dataset(tmp_path / "data", train=(30, 30, 30), unlabeled=())
    with mock.patch("wandb.init") as wandb_init:
        run = train_run(root, use_tensorboard=True, use_wandb=True, num_labels=18, lb_imb_ratio=6, **CONVERGING_RUN)
    wandb_records = [call.args[0] for call in wandb_init.return_value.__enter__.return_value.log.call_args_list]
    tensorboard_events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    class_keys = [f"simis/added/{name}" for name in CLASSES]
    for key in ["eval/balanced_acc", "eval/tail_acc", "simis/imbalance_ratio", "simis/precision", *class_keys]:
        assert run.read_metric(key) == [values[key] for values in wandb_records if key in values] != []
        assert np.allclose([event.value for event in tensorboard_events.Scalars(key)], run.read_metric(key))
    assert all(text in run.log for text in ("tail accuracy", "added ('", "imbalance ratio", "precision"))


def test_train_logs_the_remaining_time_early_and_prints_only_results_to_stdout(data):
    result = attempt_training(data, num_train_iter=30, num_log_iter=1000, num_eval_iter=1000)
    assert next(line for line in result.stderr.splitlines() if line.endswith(" left")).startswith("step 20/30")
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["test,", "Saved"]


def test_train_converges_with_fast_disabled(data):
    run = train_run(data, fast=False, **CONVERGING_RUN)
    settings = read_yaml(run.path / "config.yaml")
    assert [settings[key] for key in ("amp", "detach_weak", "use_cat")] == [False, False, True]
    assert run.results["test"]["balanced_accuracy"] > 0.9


def test_evaluate_reports_the_cause_of_invalid_input(data, tmp_path):
    train_run(data)
    write_images(tmp_path / "other", (1, 1), seed=9, classes=["amber", "zebra"])
    Path("corrupt.safetensors").write_text("not a model")
    for run_path, data_path, message in [
        ("run", "other", "zebra"),
        ("nowhere", data, "no model"),
        ("corrupt.safetensors", data, "is corrupt"),
    ]:
        result = run_command("evaluate", run_path, data_path)
        assert result.status == 2
        assert message in result.stderr


def test_evaluate_accepts_a_directory_with_only_a_test_split(data, tmp_path):
    run = train_run(data)
    write_dataset(tmp_path / "held_out", train=(), unlabeled=())
    assert evaluate_run(run, "held_out") == {"split": "test", **run.results["test"]}


def test_doctor_lists_names_and_patches():
    result = run_command("doctor")
    assert result.status == 0
    assert all(text in result.stdout for text in ("simis_la", "small_cnn", "over_write_args_from_file: ruamel"))
