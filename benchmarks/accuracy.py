"""Runs the long-tailed suite of docs/accuracy.md through the usb-simis command. Repeating the command resumes it."""

import json
import os
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from measurement import USB_SIMIS, measure_command
from tables import format_mean, print_table

import usb_simis
from usb_simis.functional.metrics import ClassificationMetrics
from usb_simis.functional.priors import compute_log_prior

type Results = dict[str, Any]  # A run's results.json, and the `wall`, `cpu` and `gigabytes` of its command.

Assignments = Annotated[list[str] | None, typer.Argument(help="KEY=VALUE settings for every run.")]
JobCount = Annotated[int, typer.Option("--jobs", help="The number of concurrent runs, which divide the cores.")]
CASES_OPTION = typer.Option("--cells", help="Comma-separated benchmark cases.")

SMALL_CNN = "scratch num_train_iter=2000 num_eval_iter=2000"
FASHION = f"{SMALL_CNN} num_labels=500 lb_imb_ratio=100"
CIFAR10 = f"{SMALL_CNN} num_labels=1500 lb_imb_ratio=100 ulb_num_labels=3000"
FROZEN = "frozen img_size=112 feature_version=1"  # With `auto`, the size would depend on the machine.
CIFAR100 = f"{FROZEN} num_labels=50 lb_imb_ratio=10 ulb_num_labels=400"
DEFAULT_CASES = {
    "fashion_consistent": f"{FASHION} ulb_num_labels=4000 ulb_imb_ratio=100",
    "fashion_uniform": f"{FASHION} ulb_num_labels=9920 ulb_imb_ratio=1",
    "fashion_reversed": f"{FASHION} ulb_num_labels=4000 ulb_imb_ratio=-100",
    "cifar10_consistent": f"{CIFAR10} ulb_imb_ratio=100",
    "cifar10_reversed": f"{CIFAR10} ulb_imb_ratio=-100",
    "cifar100_consistent": f"{CIFAR100} ulb_imb_ratio=10",
    "cifar100_reversed": f"{CIFAR100} ulb_imb_ratio=-10",
    "plankton": f"{FROZEN} labeled_fraction=0.1",
}
ALL_CASES = DEFAULT_CASES | {
    "plankton_pretrained": "pretrained labeled_fraction=0.1 feature_version=1 num_train_iter=1500"
}
ALL_CASES |= dict.fromkeys(("balanced", "onelabel", "missing", "strangers"), FROZEN)


class Trial(NamedTuple):
    """One run of `method` on the benchmark case `case_name`."""

    seed: str
    case_name: str
    method: str


def train_run(run_directory: Path, arguments: Sequence[object], job_count: int) -> Results:
    """Run `train` with `arguments` on 1/`job_count` of the cores, unless `run_directory` already has the results."""
    usage_path = run_directory / "cost.json"
    if not usage_path.exists():
        usage = measure_command(
            [*USB_SIMIS, "train", *arguments, "--out", run_directory, "--resume"],
            environment={"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // job_count))},
        )
        record = {"wall": usage.wall_seconds, "cpu": usage.cpu_seconds, "gigabytes": usage.peak_gigabytes}
        usage_path.write_text(json.dumps(record))
    return json.loads((run_directory / "results.json").read_text()) | json.loads(usage_path.read_text())


def evaluate_posthoc_adjustment(run_directory: Path) -> float:
    """Return the balanced accuracy of `posthoc_la`, from the `fixmatch` run in `run_directory`: both train the same."""
    cache_path = run_directory / "posthoc_la.json"
    if not cache_path.exists():
        split = json.loads((run_directory / "split.json").read_text())
        predictions = usb_simis.predict(run_directory, split["test"], probabilities=True)
        probabilities = np.array([list((prediction.probabilities or {}).values()) for prediction in predictions])
        labels = np.array([split["classes"].index(Path(image).parent.name) for image in split["test"]])
        predicted_labels = (probabilities / compute_log_prior(split["labeled_counts"]).exp().numpy()).argmax(1)
        metrics = ClassificationMetrics.from_predictions(labels, predicted_labels, len(split["classes"]))
        cache_path.write_text(json.dumps(metrics.balanced_accuracy))
    return json.loads(cache_path.read_text())


def format_method_row(method: str, case_names: Sequence[str], results: Mapping[Trial, Results]) -> list[str]:
    """Return the table row of `method`: its accuracy on each of `case_names`, their mean, and its resource usage."""
    runs = {trial: run for trial, run in results.items() if trial.method == method}
    accuracies = [
        [run["test"]["balanced_accuracy"] for trial, run in runs.items() if trial.case_name == case_name]
        for case_name in case_names
    ]
    return [
        f"`{method}`",
        *map(format_mean, accuracies),
        f"{100 * np.mean(accuracies):.1f}",
        f"{statistics.mean(run['cpu'] for run in runs.values()):.0f}",
        f"{max(run['gigabytes'] for run in runs.values()):.1f}",
    ]


def main(
    data_directory: Path,
    output_directory: Path,
    assignments: Assignments = None,
    methods: Annotated[str, typer.Option(help="Comma-separated. Append settings as in simpro:simpro_tau=2.")] = (
        "supervised_la,fixmatch,posthoc_la,abc,daso,simpro,simis_plus,fullysupervised_la"
    ),
    case_names: Annotated[str, CASES_OPTION] = ",".join(DEFAULT_CASES),
    seeds: str = "0,1,2",
    job_count: JobCount = 1,
) -> None:
    """Train each method on each benchmark case and seed, and print a table of balanced accuracies.

    A case's data is the subdirectory of DATA_DIRECTORY that is named as the case up to its first underscore. It
    contains train/<class> and test/<class>.
    """

    def get_run_directory(trial: Trial) -> Path:
        return output_directory / trial.case_name / f"{trial.method}_{trial.seed}"

    def run_trial(trial: Trial) -> Results:
        if trial.method == "posthoc_la":
            base_trial = trial._replace(method="fixmatch")
            base_results = run_trial(base_trial)
            accuracy = evaluate_posthoc_adjustment(get_run_directory(base_trial))
            return base_results | {"test": {"balanced_accuracy": accuracy}}
        method_name, *method_assignments = trial.method.split(":")
        arguments = [*ALL_CASES[trial.case_name].split(), "include_lb_to_ulb=False", f"seed={trial.seed}"]
        arguments += [*(assignments or []), *method_assignments, f"--method={method_name}"]
        arguments += [f"--data={data_directory / trial.case_name.split('_')[0]}"]
        return train_run(get_run_directory(trial), arguments, job_count)

    method_list, case_list = methods.split(","), case_names.split(",")
    trials = [Trial(*values) for values in product(seeds.split(","), case_list, method_list)]
    with ThreadPoolExecutor(job_count) as pool:  # `posthoc_la` would train in the directory of a concurrent `fixmatch`.
        list(pool.map(run_trial, [trial for trial in trials if trial.method != "posthoc_la"]))
    results = {trial: run_trial(trial) for trial in trials}
    rows = [format_method_row(method, case_list, results) for method in method_list]
    print_table(["Method", *case_list, "Mean", "CPU s", "Peak GB"], rows)


if __name__ == "__main__":
    typer.run(main)
