"""Distributed training under torchrun, and comparisons through submitit."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import TORCHRUN, Run, format_assignments, have_equal_weights, read_csv, run_command, run_python, train_run

from usb_simis.comparison.executors import Command, SubmititExecutor
from usb_simis.testing.toy_runs import CONVERGING_RUN, SHORT_RUN

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks cannot share a GPU")

# Runs each argument as a command in one torchrun launch. Every rank saves its final state.
# Rank 1 receives SIGINT during the first attempt of a run whose name is "interrupted".
RANK_SCRIPT = """
import signal, sys, torch
import usb_simis.training.launch
from usb_simis.testing.toy_runs import run_before_step
from usb_simis.cli.app import main
from usb_simis.training.ema import EMAHook

def interrupt_second_rank(algorithm):
    if algorithm.rank == 1 and algorithm.args.save_name == "interrupted" and not algorithm.loaded_from:
        signal.raise_signal(signal.SIGINT)

def save_rank_state(_, algorithm):
    args, added_indices = algorithm.args, getattr(algorithm.hooks_dict.get("SimiSHook"), "added", None)
    state = {"model": algorithm.model.state_dict(), "ema": algorithm.ema_model.state_dict(), "added": added_indices}
    torch.save(state, f"{args.imb_algorithm or args.algorithm}_{args.save_name}_{algorithm.rank}.pth")

EMAHook.after_run = save_rank_state
torch.distributed.init_process_group("nccl")
for command in sys.argv[1:]:
    try:
        with run_before_step(6, interrupt_second_rank):
            main(command.split())
    except SystemExit as error:
        assert error.code in (0, 130)
    torch.distributed.barrier()
"""
METHODS = ("simis_plus", "abc_simis", "foc", "flexmatch")


def list_child_pids(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def test_two_ranks_have_equal_state_and_resume_exactly(data):
    Path("script.py").write_text(RANK_SCRIPT)
    settings = CONVERGING_RUN | {"num_train_iter": 24, "num_eval_iter": 12, "batch_size": 6, "p_cutoff": 0.6}
    assignments = " ".join(format_assignments(settings))
    commands = [
        f"train scratch {assignments} --data {data} --method {method} --out {method}/{name} --resume"
        for method in METHODS
        for name in ("uninterrupted", "interrupted", "interrupted")
    ]
    result = run_python(*TORCHRUN[1:], "script.py", *commands, timeout=600)
    assert result.stdout.count("Saved in") == 2 * len(METHODS)
    for method in METHODS:
        expected, *other_states = (
            torch.load(f"{method}_{name}_{rank}.pth") for name in ("uninterrupted", "interrupted") for rank in (0, 1)
        )
        for actual in other_states:
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert "Resumed at step 7" in Run(f"{method}/interrupted").log
        assert "simis" not in method or len(expected["added"]) > 0
    assert Run("simis_plus/uninterrupted").results["test"]["balanced_accuracy"] > 0.9


def test_killed_rank_stops_the_other_rank_and_leaves_a_checkpoint(data):
    assignments = format_assignments(SHORT_RUN | {"num_train_iter": 10**6})
    arguments = ["-m", "usb_simis", "train", "scratch", *assignments, f"--data={data}", "--out=run"]
    launcher = subprocess.Popen([*TORCHRUN, *arguments], stderr=subprocess.PIPE, text=True)
    try:
        next(line for line in launcher.stderr if line.startswith("step 6/"))
        rank_pids = list_child_pids(launcher.pid)
        os.kill(max(rank_pids), signal.SIGKILL)
        _, stderr = launcher.communicate(timeout=120)
    finally:
        launcher.terminate()
    assert "error: another process of this run has stopped" in stderr
    assert not any(Path(f"/proc/{pid}").exists() for pid in rank_pids)
    assert Run("run").checkpoint["it"] >= 4
    assert "the number of processes was 2 and is now 1" in run_command("train", "--out=run", "--resume").stderr


def test_compare_submits_runs_through_submitit(data):
    arguments = ["compare", "scratch", *format_assignments(SHORT_RUN), f"--data={data}", "--out=out"]
    arguments += ["--seeds=0", "--cluster=local", "--methods=fixmatch"]
    result = run_command(*arguments, "--job=hours=2")
    assert result.status == 2
    assert "hours" in result.stderr
    result = run_command(*arguments, "--sweep=lr=0.03,1e30", "--job=timeout_min=5")
    assert result.status == 1
    assert "NaN or infinite" in result.stderr
    assert [row["n"] for row in read_csv("out/summary.csv")] == ["1", "0"]
    submitted, local = Run("out/fixmatch_lr=0.03_seed0"), train_run(data, "--method=fixmatch", seed=0)
    assert have_equal_weights(submitted.checkpoint["model"], local.checkpoint["model"])


def test_submitit_job_saves_and_is_requeued_on_timeout(data):
    assignments = format_assignments(SHORT_RUN | {"num_train_iter": 10**6, "num_eval_iter": 10**6, "num_log_iter": 4})
    output_path = Path("output.txt").absolute()
    output_path.touch()
    arguments = ["train", "scratch", *assignments, f"--data={data}", "--out=run", "--resume"]
    job = SubmititExecutor("local", {}, Path("jobs"), 1).start(Command(arguments, output_path), 0)

    def wait_for_output(text):
        while text not in output_path.read_text():
            assert job.poll() is None, output_path.read_text()[-2000:]
            time.sleep(0.05)

    try:
        wait_for_output("step 4/")
        os.kill(*list_child_pids(job.job.job_id), signal.SIGUSR2)
        wait_for_output("Resumed at step")
    finally:
        job.terminate()
    output = output_path.read_text()
    resumed_step = output.split("Resumed at step ")[1].split()[0]
    assert f"Stopped and saved at step {resumed_step}." in output
    FileLock("run/.lock").acquire(timeout=60)  # The canceled job must release the lock.
