"""A command replaces only its unedited outputs, and a replaced run is recoverable."""

from pathlib import Path

import pytest
import wandb
from support import Run, attempt_training, read_csv, read_files, run_command, train_run, write_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from usb_simis.testing.toy_runs import stop_at_step


def edit_table(path):
    """Add a column to the CSV file at `path`, and return the new content."""
    write_csv(path, [row | {"notes": "checked"} for row in read_csv(path)])
    return Path(path).read_bytes()


def test_predict_replaces_only_its_unedited_output(trained_run, data):
    arguments = ["predict", trained_run.path, data, "--out", "predicted.csv"]
    assert (run_command(*arguments).status, run_command(*arguments, "--probabilities").status) == (0, 0)
    edited_content = edit_table("predicted.csv")
    result = run_command(*arguments)
    assert result.status == 2
    assert "has been edited" in result.stderr
    assert Path("predicted.csv").read_bytes() == edited_content


def test_export_does_not_overwrite_an_unrelated_file(trained_run):
    Path("model.onnx").write_text("another model")
    assert run_command("export", trained_run.path, "--out", "model.onnx").status == 2
    assert Path("model.onnx").read_text() == "another model"


def test_resume_keeps_every_edited_table(data):
    run = train_run(data, "--method=fixmatch_foc")
    names = ("predictions.csv", "label_next.csv", "clusters/clusters.csv")
    edited_contents = {edit_table(run.path / name) for name in names}
    assert run_command("train", "num_train_iter=12", "--out=run", "--resume").status == 0
    assert edited_contents <= {path.read_bytes() for path in run.path.rglob("*.csv")}


@pytest.mark.parametrize("name", ["config.yaml", "results.json", "log.txt", "model.safetensors"])
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_train_rejects_a_directory_with_user_files(data, name, flags):
    Path(name).write_text("seed: 4")
    result = attempt_training(data, *flags, out=".")
    assert result.status == 2
    assert "contains no run" in result.stderr
    assert name in result.stderr
    assert read_files(".") == {name: b"seed: 4"}


def test_overwrite_keeps_each_earlier_run(data):
    Path("usb_style.yaml").write_text("extends: scratch\noverwrite: True\nresume: True\n")
    first_files = read_files(train_run(data).path)
    second_files = read_files(train_run(data, "--overwrite", seed=2).path)
    Path("run/latest_model.pth").unlink()
    del second_files["latest_model.pth"]
    result = attempt_training(data, "usb_style.yaml", "--resume")
    assert result.status == 2
    assert "no checkpoint" in result.stderr
    assert read_files("run") == second_files
    assert "is now in" in attempt_training(data, "usb_style.yaml").stderr
    assert (read_files("run/replaced_1"), read_files("run/replaced_2")) == (first_files, second_files)
    assert run_command("predict", "run/replaced_1", data).status == 0


def test_overwrite_restores_the_run_if_the_new_one_takes_no_step(data):
    original_files = read_files(train_run(data).path)
    with stop_at_step(0):
        assert attempt_training(data, "--overwrite", seed=2).status == 1
    assert read_files("run") == original_files
    assert not Path("run/replaced_1").exists()


def test_wandb_failure_keeps_the_run(data, monkeypatch):
    def fail_login(**_):
        raise wandb.errors.UsageError("no API key is configured")

    original_files = read_files(train_run(data).path)
    monkeypatch.setattr(wandb, "init", fail_login)
    result = attempt_training(data, "--overwrite", use_wandb=True)
    assert result.status == 2
    assert "wandb login" in result.stderr
    assert read_files("run") == original_files


@pytest.mark.parametrize(("env_value", "expected"), [("", "exp_2"), ("plankton", "plankton")])
def test_wandb_project_is_valid_and_uses_the_environment_variable(data, monkeypatch, env_value, expected):
    def record_project(project, **_):
        projects.append(project)
        raise wandb.errors.UsageError("stopped by the test")

    projects = []
    monkeypatch.setenv("WANDB_PROJECT", env_value)
    monkeypatch.setattr(wandb, "init", record_project)
    attempt_training(data, use_wandb=True, out="exp#2/run")
    assert projects == [expected]


def test_resume_and_overwrite_assignments_act_as_the_flags(data):
    with stop_at_step(3):
        attempt_training(data)
    assert run_command("train", "resume=True", "--out=run").status == 0
    assert "Resumed at step 2" in Run("run").log
    Path("resuming.yaml").write_text("extends: scratch\nresume: True\n")
    assert train_run(data, "resuming.yaml", overwrite=True, seed=3).results["seed"] == 3


def test_tensorboard_has_each_step_once_after_a_resume(data):
    settings = {"use_tensorboard": True, "num_train_iter": 12, "num_eval_iter": 4, "num_log_iter": 1}
    with stop_at_step(7):
        attempt_training(data, **settings)
    train_run(data, "--resume", **settings)
    accumulator = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in accumulator.Scalars("train/sup_loss")] == list(range(1, 13))
    assert [event.step for event in accumulator.Scalars("simis/added")] == [4, 8, 12]
