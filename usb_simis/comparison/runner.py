"""Runs a comparison. Each run is a separate `usb-simis train` process, so a failure does not affect the other runs."""

import contextlib
import hashlib
import json
import logging
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..atomic import check_writable
from ..errors import InputError
from ..progress import estimate_remaining_time
from ..runs.directory import COMPARISON, REPORT, RunDirectory
from ..settings.yaml_files import SettingsDict, parse_assignments
from ..training.data.sources import SourceReader
from .configuration import RunConfiguration
from .executors import Command, Executor, Job
from .grid import Case, list_cases
from .records import ComparisonRecord, RunIdentity, RunRecord, read_comparison_record, write_comparison_record
from .report import write_comparison
from .summary import ComparisonSummary

logger = logging.getLogger(__name__)

CONSOLE_OUTPUT = "output.txt"  # In each run directory.


@dataclass(frozen=True)
class Comparison:
    """The inputs that all runs of a comparison have in common.

    Attributes:
        config: A YAML file or a preset.
        assignments: KEY=VALUE arguments, which override `config`.
        data_path: The value of `--data`.
        directory: The output directory, which has a subdirectory for each run.
    """

    config: str | None
    assignments: Sequence[str]
    data_path: Path | None
    directory: RunDirectory

    def run(self, methods: str, seeds: str, sweeps: Sequence[str], executor: Executor) -> ComparisonSummary:
        """Train each unfinished case on `executor`, write the summary files, and return the summary.

        `methods`, `seeds` and `sweeps` are as in `list_cases`. Invalid settings or data raise `InputError` before any
        run starts. A failed run raises nothing, and is listed in the summary.
        """
        cases = list_cases(methods, seeds, sweeps, parse_assignments(self.assignments))
        if self.config and cases[0].config:
            raise InputError(f"config is swept, and is also provided as the argument '{self.config}'")
        self._validate_directory()
        source_reader = SourceReader()
        configurations = {case.name: self._configure_case(case, source_reader) for case in cases}
        record = ComparisonRecord(
            settings=self._merge_saved_settings(configurations), sweeps=list(cases[0].grid_point), runs=[]
        )
        finished = {name: run for name, run in configurations.items() if (run.directory / REPORT).exists()}
        logger.info("%d runs, of which %d are finished", len(cases), len(finished))
        # One finished run for each data source detects changed data. With none, the first run detects invalid data.
        finished_by_source = {run.data_source: run for run in finished.values()}
        for run in finished_by_source.values() or [configurations[cases[0].name]]:
            run.validate_data(is_finished=bool(finished), runs_backbone=not executor.is_remote)
        with self.directory.acquire_lock():
            write_comparison_record(self.directory, record)
            pending_cases = [case for case in cases if case.name not in finished]
            failures = self._train_cases(pending_cases, configurations, executor)
            record["runs"] = [
                _build_run_record(case, configurations[case.name].directory, failures.get(case.name)) for case in cases
            ]
            write_comparison_record(self.directory, record)
            write_comparison(self.directory)
        return ComparisonSummary(record)

    def _validate_directory(self) -> None:
        check_writable(self.directory.path, is_directory=True)
        self.directory.reject_if_locked()
        has_run_files = self.directory.contains_run() or self.directory.list_foreign_files()
        if has_run_files and not (self.directory / COMPARISON).exists():
            raise InputError(
                f"{self.directory.path} contains a run or files that are not part of a comparison. Choose another --out"
            )

    def _list_assignments(self, case: Case) -> list[str]:
        """A run that is added to a comparison gets the `feature_version` of the existing ones, unless it is set."""
        assignments = [*self.assignments, *case.assignments]
        is_version_1 = any(run.get("feature_version", 1) == 1 for run in self._read_saved_settings().values())
        if is_version_1 and "feature_version" not in parse_assignments(assignments):
            return ["feature_version=1", *assignments]
        return assignments

    def _read_saved_settings(self) -> dict[str, SettingsDict]:
        is_resumed = (self.directory / COMPARISON).exists()
        return read_comparison_record(self.directory).get("settings", {}) if is_resumed else {}

    def _configure_case(self, case: Case, source_reader: SourceReader) -> RunConfiguration:
        overrides = parse_assignments(self._list_assignments(case))
        run_directory = RunDirectory(self.directory / case.name)
        return RunConfiguration(
            case.config or self.config, overrides, self.data_path, case.method, run_directory, source_reader
        )

    def _merge_saved_settings(self, configurations: Mapping[str, RunConfiguration]) -> dict[str, SettingsDict]:
        """Return the settings in comparison.json, updated with `configurations`. Existing runs must match theirs."""
        saved_settings = self._read_saved_settings()
        for name, configuration in configurations.items():
            configuration.validate_existing_run(saved_settings.get(name))
        return saved_settings | {name: configuration.settings for name, configuration in configurations.items()}

    def _train_cases(
        self, cases: Sequence[Case], configurations: Mapping[str, RunConfiguration], executor: Executor
    ) -> dict[str, str]:
        """Train `cases` on `executor`, and return the cause of each failure by run name."""
        pending_cases, failures, start_time = deque(cases), {}, time.monotonic()
        slot_count = executor.count_slots([configurations[case.name].run_settings for case in cases])
        active_jobs: dict[int, tuple[Case, Job]] = {}  # By slot.
        with _terminate_jobs_on_exit(active_jobs):
            while pending_cases or active_jobs:
                for slot in range(slot_count):
                    if slot not in active_jobs and pending_cases:
                        case = pending_cases.popleft()
                        active_jobs[slot] = case, executor.start(self._prepare_command(case), slot)
                time.sleep(executor.poll_seconds)
                for slot, (case, job) in list(active_jobs.items()):
                    if (status := job.poll()) is None:
                        continue
                    del active_jobs[slot]
                    if status:
                        failures[case.name] = _describe_failure(self.directory / case.name / CONSOLE_OUTPUT, status)
                    ended_count = len(cases) - len(pending_cases) - len(active_jobs)
                    fractions = [_read_progress(configurations[active.name]) for active, _ in active_jobs.values()]
                    elapsed_seconds = time.monotonic() - start_time
                    remaining_time = estimate_remaining_time(elapsed_seconds, ended_count + sum(fractions), len(cases))
                    outcome = f"failed: {failures[case.name]}" if status else "finished"
                    level = logging.WARNING if status else logging.INFO
                    logger.log(level, f"{ended_count}/{len(cases)} {case.name} {outcome}; {remaining_time} left")
        return failures

    def _prepare_command(self, case: Case) -> Command:
        """Create the run directory of `case`, and return the command that starts or resumes its run."""
        run_path, config = self.directory / case.name, case.config or self.config
        run_path.mkdir(parents=True, exist_ok=True)
        arguments = ["train", *([config] if config else []), *self._list_assignments(case)]
        arguments += [f"--method={case.method}", f"--out={run_path}", "--resume"]
        if self.data_path:
            arguments.append(f"--data={self.data_path}")
        return Command(arguments, run_path / CONSOLE_OUTPUT)


def _read_progress(configuration: RunConfiguration) -> float:
    """Return the fraction of its steps that the active run with `configuration` has logged."""
    rows = configuration.directory.read_metrics()
    return min(1, rows[-1]["step"] / configuration.step_count) if rows else 0


def _build_run_record(case: Case, directory: RunDirectory, failure: str | None) -> RunRecord:
    """Return the record of `case`, from the run in `directory` unless it ended with `failure`."""
    identity = RunIdentity(name=case.name, method=case.method, seed=case.seed, point=case.grid_point)
    if failure is not None:
        return {**identity, "failure": failure}
    results, split = directory.read_results(), directory.read_split()
    split_name: Literal["val", "test"] = "test" if "test" in results else "val"
    if split_name not in results:
        return {**identity, "failure": "the run has no test or validation images"}
    split_items = json.dumps([split.get(name) for name in ("labeled", "unlabeled", "val", "test")])
    return {
        **identity,
        "seconds": results["seconds"],
        "steps": results["steps"],
        "trained": results["method"],
        "role": split_name,
        "balanced_accuracy": results[split_name]["balanced_accuracy"],
        "recall": list(results[split_name]["recall"].values()),
        "labeled_counts": split["labeled_counts"],
        "split": hashlib.sha256(split_items.encode()).hexdigest()[:16],
    }


def _describe_failure(output_path: Path, status: int) -> str:
    """Return the cause of the nonzero exit `status`: the signal, or else the last line in `output_path`."""
    if status < 0:
        return f"the process was killed by {signal.Signals(-status).name}"
    lines = output_path.read_text(errors="replace").strip().splitlines()
    return lines[-1].removeprefix("error: ") if lines else f"the process exited with status {status}"


@contextlib.contextmanager
def _terminate_jobs_on_exit(active_jobs: Mapping[int, tuple[Case, Job]]) -> Iterator[None]:
    """On leaving the context, including on SIGTERM, terminate the jobs still in `active_jobs` and wait for them."""
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        for _, job in active_jobs.values():
            job.terminate()
        for _, job in active_jobs.values():
            job.wait()
