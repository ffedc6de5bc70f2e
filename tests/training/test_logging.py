"""Log messages and progress."""

import io
import logging
import re
import sys
from datetime import timedelta

import pytest
from support import run_python, train_run

from usb_simis import progress
from usb_simis.progress import Progress, estimate_remaining_time


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def quiet_logger():
    logging.getLogger("usb_simis").setLevel(logging.WARNING)
    yield
    logging.getLogger("usb_simis").setLevel(logging.INFO)


def test_quiet_logger_leaves_log_txt_complete(data, quiet_logger, capsys):
    import usb_simis

    run = usb_simis.train("scratch", data=data, out="run", num_train_iter=2, img_size=16)
    assert capsys.readouterr().err == ""
    assert "Training simis_plus" in (run.path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("setup", "expected"), [("pass", "hello\n"), ("logging.basicConfig()", "INFO:usb_simis.x:hello\n")]
)
def test_message_is_printed_once(setup, expected):
    script = f"import logging, usb_simis; {setup}; logging.getLogger('usb_simis.x').info('hello')"
    assert run_python("-c", script).stderr == expected


def test_expansion_is_logged_with_class_names(data):
    run = train_run(data, "--method", "simis", simis_share=0.5)
    logged = re.findall(r"'(\w+)' (\d+)", re.search(r"SimiS after epoch 3: .*", run.log)[0])
    counts = {name: run.read_metric(f"simis/added/{name}")[-1] for name in run.results["classes"]}
    assert logged
    assert {name: int(count) for name, count in logged} == {name: count for name, count in counts.items() if count}


def test_progress_draws_a_bar_in_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    with Progress("Reading images", 40):
        assert re.search(r"Reading images: +0%.* 0/40", terminal.getvalue())


def test_progress_logs_lines_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    with Progress("Reading images", 40) as task:
        task.advance(10)
        task.advance(10)
    assert capsys.readouterr().err == "Reading images: 10/40  0:00:00 left\n"


def test_estimate_remaining_time_is_proportional():
    assert estimate_remaining_time(30, 10, 40) == timedelta(seconds=90)
