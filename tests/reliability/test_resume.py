"""An interrupted run resumes to the same weights as an uninterrupted run, whatever the cause."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from algorithm_support import BASE_ALGORITHMS, get_net_settings
from support import (
    ROOT,
    Run,
    attempt_training,
    format_assignments,
    have_equal_weights,
    run_command,
    run_python,
    train_run,
)

from usb_simis.runs.directory import RunDirectory
from usb_simis.testing.toy_runs import SHORT_RUN, run_before_step, stop_at_step, write_dataset

NINE_STEP_RUN = {"num_train_iter": 9, "num_eval_iter": 4}


def resume_run(expected_step):
    """Resume the run in the directory `run`, assert that it starts at `expected_step`, and return it."""
    result = run_command("train", "--out", "run", "--resume")
    assert result.status == 0, result.stderr
    assert f"Resumed at step {expected_step} " in result.stderr
    return Run("run")


def assert_equal_checkpoints(actual_run, expected_run):
    keys = ("model", "ema_model", "SimiSHook", "PlateauHook")
    actual, expected = ({key: run.checkpoint.get(key) for key in keys} for run in (actual_run, expected_run))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1000])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("method", ["simis_la", "simis_plus", "foc"])
def test_resume_is_exact_after_sigint(data, method):
    settings = {"num_train_iter": 20, "epoch": 3, "num_eval_iter": 4}
    with run_before_step(9, lambda _: signal.raise_signal(signal.SIGINT)):
        result = attempt_training(data, "--method", method, **settings)
    assert result.status == 130
    assert "Stopped and saved at step 10" in result.stderr
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_equal_checkpoints(resume_run(10), train_run(data, "--method", method, out="uninterrupted", **settings))


@pytest.mark.parametrize("base", BASE_ALGORITHMS)
def test_resume_is_exact_for_every_base(data, base):
    settings = NINE_STEP_RUN | {"algorithm": base} | get_net_settings(base)
    with stop_at_step(5):
        attempt_training(data, **settings)
    assert_equal_checkpoints(resume_run(4), train_run(data, out="uninterrupted", **settings))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_resume_is_exact_with_per_item_augmentation(data, num_workers):
    settings = NINE_STEP_RUN | {"fast": False, "num_workers": num_workers}
    with stop_at_step(5):
        attempt_training(data, **settings)
    assert_equal_checkpoints(resume_run(4), train_run(data, out="uninterrupted", **settings))


@pytest.mark.parametrize("preset", ["frozen", "pretrained"])
def test_resume_is_exact_with_a_frozen_backbone(data, stub_hub, preset):
    settings = NINE_STEP_RUN | {"img_size": 28}
    with stop_at_step(5):
        attempt_training(data, preset, **settings)
    uninterrupted = train_run(data, preset, out="uninterrupted", **settings)
    assert_equal_checkpoints(resume_run(4), uninterrupted)
    assert Path("run/predictions.csv").read_text() == Path("uninterrupted/predictions.csv").read_text()


def test_resume_is_exact_after_the_process_is_killed():
    assert "3 kills" in run_python(ROOT / "benchmarks/kills.py", "kills", "--kills=3", "--steps=20").stdout


def test_running_process_locks_the_directory_and_saves_on_process_group_sigterm(data):
    settings = SHORT_RUN | {"fast": False, "num_workers": 1, "num_train_iter": 10**6, "num_eval_iter": 10**6}
    arguments = ["train", "scratch", *format_assignments(settings), f"--data={data}", "--out=run"]
    argv = [sys.executable, "-m", "usb_simis", *arguments]
    process = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        next(line for line in process.stderr if line.startswith("step 4/"))
        concurrent_result = attempt_training(data, "--overwrite")
        os.killpg(process.pid, signal.SIGTERM)
        _, stderr = process.communicate(timeout=60)
    finally:
        process.kill()
    assert concurrent_result.status == 2
    assert "another process is using" in concurrent_result.stderr
    assert process.returncode == -signal.SIGTERM, stderr
    assert "Traceback" not in stderr
    assert f"Stopped and saved at step {Run('run').checkpoint['it']}." in stderr
    time.sleep(0.2)
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    RunDirectory(Path("run")).reject_if_locked()


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, Path.unlink])
def test_resume_falls_back_to_the_previous_checkpoint_if_the_latest_is_corrupt(data, corrupt_file):
    with stop_at_step(5):
        attempt_training(data)
    corrupt_file(Path("run/latest_model.pth"))
    resumed = resume_run(2)
    assert "Falling back to an earlier checkpoint, because" in resumed.log
    uninterrupted = train_run(data, out="uninterrupted")
    assert_equal_checkpoints(resumed, uninterrupted)
    assert resumed.read_metric("eval/loss") == uninterrupted.read_metric("eval/loss")


def test_resume_without_a_valid_checkpoint_fails_and_changes_no_file(data):
    with stop_at_step(5):
        attempt_training(data)
    for path in Path("run").glob("*.pth"):
        truncate_file(path)
    original_files = {path: path.read_bytes() for path in Path("run").iterdir()}
    result = attempt_training(data, "--resume", "--overwrite")
    assert result.status == 2
    assert all(f"{name}_model.pth is corrupt" in result.stderr for name in ("latest", "previous"))
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == original_files


def test_failed_save_keeps_the_last_valid_checkpoint(data):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with run_before_step(3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard_limit))):
            result = attempt_training(data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    message = result.stderr.splitlines()[-1]
    assert result.status == 1
    assert "File too large" in message
    assert "The last good checkpoint is" in message
    assert not list(Path("run").glob(".*.tmp"))
    assert_equal_checkpoints(resume_run(2), train_run(data, out="uninterrupted"))


def test_image_deleted_during_training_is_logged_and_does_not_change_the_weights(tmp_path):
    root = write_dataset(tmp_path / "data")
    expected = train_run(root, out="expected")
    with run_before_step(1, lambda _: (root / "train/blue/018.png").unlink()):
        run = train_run(root)
    assert f"1 images have been removed since the run read them, such as {root}/train/blue/018.png" in run.log
    assert have_equal_weights(run.checkpoint["model"], expected.checkpoint["model"])


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        ("train/blue/018.png", "train/amber/018.png", "the labels have changed: {}/train/blue/018.png is no longer"),
        ("unlabeled/003.png", "../003.png", "the unlabeled images have changed: {}/unlabeled/003.png is no longer"),
        ("val/blue/002.png", "val/amber/002.png", "the validation labels have changed"),
    ],
)
def test_resume_rejects_changed_data_until_it_is_restored(tmp_path, source, destination, message):
    root = write_dataset(tmp_path / "data", val=(2, 2, 2))
    with stop_at_step(3):
        attempt_training(root)
    (root / source).rename(root / destination)
    result = attempt_training(root, "--resume")
    assert result.status == 2, result.stderr
    assert message.format(root) in result.stderr
    (root / destination).rename(root / source)
    assert "Resumed at step 2" in train_run(root.rename(tmp_path / "moved"), "--resume").log


@pytest.mark.parametrize("method", ["crest", "crest+"])
@pytest.mark.parametrize(("generation", "step"), [(0, 3), (1, 3), (1, 6)])
def test_resume_is_exact_in_any_crest_generation(data, method, generation, step):
    def interrupt_generation(algorithm):
        if algorithm.gen == generation:
            signal.raise_signal(signal.SIGINT)

    with run_before_step(step - 1, interrupt_generation):
        assert attempt_training(data, "--method", method, crest_num_gens=3).status == 130
    resumed = resume_run(step)
    assert_equal_checkpoints(resumed, train_run(data, "--method", method, crest_num_gens=3, out="uninterrupted"))
    assert resumed.results["steps"] == 18
