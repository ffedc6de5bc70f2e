"""The compare command: its grid, resumption, summary tables, warnings and report."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, Run, format_assignments, have_equal_weights, read_csv, run_command, train_run

from usb_simis.comparison.report import write_comparison
from usb_simis.comparison.runner import Comparison
from usb_simis.comparison.summary import ComparisonSummary
from usb_simis.functional.statistics import SummaryStatistics, compute_accuracy_at_ratio
from usb_simis.runs.directory import RunDirectory
from usb_simis.testing.toy_runs import SHORT_RUN, write_dataset

SETTINGS = SHORT_RUN | {"labeled_fraction": 0.5}
DETACHED = {"algorithm": "fixmatch", "detach_weak": True}
ATTACHED = {"algorithm": "fixmatch", "detach_weak": False}


def build_arguments(data, *options, **settings):
    return ["compare", "scratch", *format_assignments(SETTINGS | settings), "--data", data, "--out", "out", *options]


def build_run_record(method, **fields):
    """Return the record of a completed run of `method`, with `fields` in place of the defaults."""
    identity = {"name": method, "method": method, "trained": method, "seed": 0, "point": {}, "split": "digest"}
    metrics = {"role": "test", "balanced_accuracy": 0.5, "recall": [1.0, 0.0], "labeled_counts": [9, 1]}
    return identity | metrics | {"seconds": 2.0, "steps": 6} | fields


def list_warnings(other_settings, **other_fields):
    """Return the warnings for a run with `detach_weak` on, and a run of the method `other` with these values."""
    runs = [build_run_record("fixmatch"), build_run_record("other", **other_fields)]
    settings = {"fixmatch": DETACHED, "other": other_settings}
    return ComparisonSummary({"settings": settings, "sweeps": [], "runs": runs}).list_warnings()


def test_compare_continues_after_a_failure_resumes_and_rejects_changed_settings(data):
    options = ["--methods", "fixmatch,simis_la", "--seeds", "0", "--sweep", "lr=0.03,1e30"]
    result = run_command(*build_arguments(data, *options))
    assert result.status == 1
    assert "2 runs failed" in result.stderr
    assert "NaN or infinite" in result.stderr
    rows = read_csv("out/summary.csv")
    assert list(rows[0]) == ["method", "n", "balanced_accuracy_mean", "balanced_accuracy_std", "seconds_mean", "lr"]
    assert [(row["method"], row["n"], row["lr"]) for row in rows] == [
        (method, n, lr) for n, lr in (("1", "0.03"), ("0", "1e30")) for method in ("fixmatch", "simis_la")
    ]
    expected, actual = train_run(data, "--method", "simis_la", seed=0, **SETTINGS), Run("out/simis_la_lr=0.03_seed0")
    assert have_equal_weights(expected.checkpoint["model"], actual.checkpoint["model"])
    expected_accuracy = expected.results["test"]["balanced_accuracy"]
    assert float(rows[1]["balanced_accuracy_mean"]) == pytest.approx(expected_accuracy, 1e-5)
    assert "NaN or infinite" in Path("out/report.html").read_text()

    result = run_command(*build_arguments(data, *options[:-1], "lr=0.03"))
    assert result.status == 0
    assert "2 runs, of which 2 are finished" in result.stderr
    assert result.stdout.startswith(Path("out/summary.md").read_text())
    assert "Not every method" not in result.stdout
    assert "num_train_iter was 6 and is now 9" in run_command(*build_arguments(data, *options, num_train_iter=9)).stderr


def test_compare_terminates_its_runs_on_sigterm(data):
    arguments = build_arguments(data, "--methods", "fixmatch", "--seeds", "0", num_train_iter=10**6)
    process = subprocess.Popen([sys.executable, "-m", "usb_simis", *map(str, arguments)])
    while not Path("out/fixmatch_seed0/log.txt").exists() and process.poll() is None:
        time.sleep(0.1)
    (child_pid,) = map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(child_pid, 0)
    assert "has not finished" in run_command("report", "out").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "fixmatch,simsi"], "did you mean 'simis'"),
        (["--methods", "fixmatch,fixmatch"], "--methods requires distinct"),
        (["--methods", "fixmatch", "--seeds", "1-3"], "non-negative integers"),
        (["--methods", "fixmatch", "--sweep", "lr"], "KEY=A,B"),
        (["--methods", "fixmatch", "--sweep", "lr=0.1,fast"], "lr is 'fast'"),
        (["--methods", "fixmatch", "--sweep", "epoch=1,2"], "epoch is swept, and is also set"),
        (["--methods", "fixmatch", "--sweep", "config=demo,frozen"], "config is swept"),
        (["--methods", "fixmatch", "seed=3"], "from --seeds"),
        (["--methods", "fixmatch", "--job", "gpus_per_node=1"], "--job requires --cluster"),
        (["--methods", "fixmatch", "--seeds", ",".join(map(str, range(10_001)))], "10,001 runs"),
    ],
)
def test_compare_rejects_invalid_options_before_any_run(data, options, message):
    result = run_command(*build_arguments(data, *options))
    assert result.status == 2
    assert message in result.stderr
    assert not Path("out").exists()


def test_compare_requires_test_or_validation_images(tmp_path):
    arguments = build_arguments(write_dataset(tmp_path / "data", test=()), "--methods", "abc")
    assert "requires test or validation images" in run_command(*arguments).stderr


def test_documented_compare_commands_have_valid_settings(monkeypatch):
    def stop_after_configuration(_, configurations):
        raise OSError(f"{len(configurations)} runs")

    monkeypatch.setattr(Comparison, "_merge_saved_settings", stop_after_configuration)
    text = (ROOT / "docs/comparing.md").read_text().partition("## The paper's tables")[2].replace("\\\n", " ")
    commands = re.findall(r"^usb-simis (compare .*)", text, re.MULTILINE)
    assert len(commands) >= 8
    for command in commands:
        assert re.fullmatch(r"error: \d+ runs\n", run_command(*command.split(), "--seeds", "0").stderr), command


def test_compare_warns_if_detach_weak_differs_between_methods(data):
    result = run_command(*build_arguments(data, "--methods=supervised,fixmatch,pseudolabel", "--seeds=0"))
    assert result.status == 0, result.stderr
    expected = "Not every method has the same training step: detach_weak is off for pseudolabel and on for"
    assert expected in result.stdout
    Path("out/report.html").unlink()
    assert run_command("report", "out").status == 0
    assert expected in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "fields", "expects_warning"),
    [
        pytest.param(ATTACHED, {}, True, id="off"),
        pytest.param(ATTACHED | {"algorithm": "plugin_match"}, {}, True, id="plugin"),
        pytest.param(DETACHED, {}, False, id="on"),
        pytest.param(ATTACHED | {"algorithm": "supervised"}, {}, False, id="supervised"),
        pytest.param(ATTACHED, {"trained": "supervised_la"}, False, id="supervised_fallback"),
        pytest.param(ATTACHED, {"seed": 1}, False, id="other_seed"),
        pytest.param(ATTACHED, {"point": {"detach_weak": "False"}}, False, id="other_grid_point"),
        pytest.param(ATTACHED, {"failure": "out of memory"}, False, id="failed"),
        pytest.param({"algorithm": "fixmatch"}, {}, False, id="not_saved"),
    ],
)
def test_training_step_warning_compares_semi_supervised_runs_of_one_seed_and_point(settings, fields, expects_warning):
    warnings = list_warnings(settings, **fields)
    assert any("detach_weak is off for other and" in warning for warning in warnings) == expects_warning


def test_no_warning_if_every_method_has_detach_weak_off():
    runs = [build_run_record(method) for method in ("fixmatch", "other")]
    record = {"settings": {"fixmatch": ATTACHED, "other": ATTACHED}, "sweeps": [], "runs": runs}
    assert ComparisonSummary(record).list_warnings() == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": 12}, "the same number of steps: it differs for other"),
        ({"role": "val"}, "There is no test set"),
        ({"trained": "supervised_la"}, "other ran as supervised_la"),
    ],
)
def test_summary_warns_about_runs_that_are_not_comparable(fields, message):
    (warning,) = list_warnings(DETACHED, **fields)
    assert message in warning


def test_report_reads_a_comparison_record_without_settings():
    runs = [build_run_record(method) for method in ("fixmatch", "other")]
    RunDirectory(Path("out")).write_json("comparison.json", {"sweeps": [], "runs": runs})
    assert run_command("report", "out").status == 0
    assert 'class="warning"' not in Path("out/report.html").read_text()


def test_statistics_match_known_values():
    statistics = SummaryStatistics.from_values([0.1, 0.2, 0.3])
    assert (*statistics, statistics.interval) == pytest.approx((3, 0.2, 0.1, 4.3027 * 0.1 / 3**0.5), abs=1e-5)
    recalls, labeled_counts = [0.0, 1.0, None, 0.5], [1, 9, 8, 5]
    accuracies = [compute_accuracy_at_ratio(recalls, labeled_counts, ratio) for ratio in (4, 1, -4)]
    assert accuracies == pytest.approx([5 / 7, 0.5, 2 / 7])


def test_report_has_the_tables_and_charts_of_two_sweeps(browser):
    runs = [
        build_run_record(
            method,
            seed=seed,
            point={"lb_imb_ratio": labeled_ratio, "ulb_imb_ratio": unlabeled_ratio},
            balanced_accuracy=0.5 + seed / 50 + improvement * (1 + seed),
            split=f"{seed}{improvement * seed}",
        )
        for seed in (0, 1)
        for labeled_ratio in ("100", "10")
        for unlabeled_ratio in ("100", "-100", "1")
        for method, improvement in (("a_b", 0), ("<i>&", 0.1))
    ]
    directory = RunDirectory(Path("out"))
    directory.write_json("comparison.json", {"sweeps": ["lb_imb_ratio", "ulb_imb_ratio"], "runs": runs})
    page = browser.new_page(viewport={"width": 420, "height": 800})
    page.goto(write_comparison(directory).absolute().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert page.locator("#scores .best").all_inner_texts() == ["66.0 ± 8.5"] * 6
    paired_cells = page.locator(".paired tr").nth(2).locator("td").all_inner_texts()
    assert paired_cells[:4] == ["<i>&", "+15.0", "-48.5 to +78.5", "2 of 2"]
    assert page.locator(".warning").all_inner_texts() == ["Not every method has the same split: it differs for <i>&."]
    assert page.locator(".heat").first.locator("th").all_inner_texts()[3:] == ["-100", "1", "100", "10", "100"]
    assert page.locator(".chart").count() == 3 + 2 + 6
    assert "a_b at -100: 1.0%" in page.locator(".chart title").all_text_contents()
    assert r"$<$i$>$\& & \textbf{66.0 $\pm$ 8.5}" in Path("out/summary.tex").read_text()
    assert r"| \<i\>\& | **66.0 ± 8.5** |" in Path("out/summary.md").read_text()
    assert json.loads(Path("out/comparison.json").read_text())["format"] == 1
