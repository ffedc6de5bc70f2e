"""Job handling in `compare`, mostly with `--cluster slurm`, on mocks of the jobs."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import format_assignments, run_command

from usb_simis.comparison import executors, runner
from usb_simis.frozen.backbone import Backbone
from usb_simis.runs.directory import RunDirectory
from usb_simis.testing.toy_runs import SHORT_RUN

CHILD_SCRIPT = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print(flush=True)
time.sleep(10)
"""


def test_job_forwards_sigterm_to_its_run():
    def start_child():
        process = subprocess.Popen([sys.executable, "-c", CHILD_SCRIPT], stdout=subprocess.PIPE)
        process.stdout.readline()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        return process

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)  # As submitit does.
    try:
        assert executors.RemoteCommand(SimpleNamespace(start=start_child))() == 7
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.parametrize(("state", "expected"), [("SUSPENDED", None), ("REQUEUE_HOLD", None), ("NODE_FAIL", 1)])
def test_suspended_job_is_not_a_failure(state, expected):
    paths = SimpleNamespace(result_pickle=Path("missing.pkl"), stderr="stderr.txt")
    job = SimpleNamespace(done=lambda: True, exception=RuntimeError, state=state, job_id="1", paths=paths)
    assert executors.SubmititJob(job, Path("output.txt")).poll() == expected


def test_login_node_loads_no_backbone_and_polls_at_long_intervals(data, stub_hub, monkeypatch):
    delays, finished_job = [], SimpleNamespace(poll=lambda: -signal.SIGKILL)
    monkeypatch.setattr("submitit.AutoExecutor", lambda *_, **__: SimpleNamespace(update_parameters=dict))
    monkeypatch.setattr(executors.SubmititExecutor, "start", lambda *_: finished_job)
    monkeypatch.setattr(Backbone, "__init__", lambda *_: pytest.fail("the backbone was loaded"))
    monkeypatch.setattr(runner.time, "sleep", delays.append)
    arguments = ["frozen", *format_assignments(SHORT_RUN), f"--data={data}", "--methods=abc", "--seeds=0", "--out=out"]
    assert "killed by SIGKILL" in run_command("compare", *arguments, "--cluster=slurm").stderr
    assert max(delays) >= 5


def test_remaining_time_counts_runs_in_progress(data, monkeypatch):
    """After 100 s, one run has failed, and the other two have completed 3 of their 6 steps."""

    def start_job(_, command, slot):
        RunDirectory(command.output_path.parent).append_metrics({"step": 3})
        return SimpleNamespace(poll=iter([None] * slot + [-signal.SIGKILL]).__next__)

    clock = iter([0, 100, 100, 100])
    monkeypatch.setattr(executors.LocalExecutor, "start", start_job)
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=clock.__next__, sleep=lambda _: None))
    arguments = ["scratch", *format_assignments(SHORT_RUN), f"--data={data}", "--methods=abc", "--out=out", "--jobs=3"]
    expected = "1/3 abc_seed0 failed: the process was killed by SIGKILL; 0:00:50 left"
    assert expected in run_command("compare", *arguments).stderr


def test_run_added_to_a_comparison_of_release_0_1_0_gets_version_1_features(data, monkeypatch):
    commands, failed_job = [], SimpleNamespace(poll=lambda: 1)
    monkeypatch.setattr(
        executors.LocalExecutor, "start", lambda _, command, slot: commands.append(command) or failed_job
    )
    arguments = ["compare", "scratch", *format_assignments(SHORT_RUN), f"--data={data}", "--seeds=0", "--out=out"]
    run_command(*arguments, "--methods=abc")
    record = json.loads((path := Path("out/comparison.json")).read_text())
    assert record["settings"]["abc_seed0"].pop("feature_version") == 2
    path.write_text(json.dumps(record))
    run_command(*arguments, "--methods=simis")
    assert ["feature_version=1" in command.arguments for command in commands] == [False, True]
