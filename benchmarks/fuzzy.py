"""Runs the fuzzy suite and FOC's ablations through the usb-simis command. Repeating a command resumes it.

    python benchmarks/fuzzy.py prepare OUTPUT_DIRECTORY Alexnet_Matlab/train CIFAR-10-dataset cifar10h-votes.csv
    python benchmarks/fuzzy.py suite OUTPUT_DIRECTORY
    python benchmarks/fuzzy.py ablations OUTPUT_DIRECTORY

With `prepare --tuning`, the test images are excluded, and `test` is sampled from the training images instead.
"""

import csv
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from accuracy import CASES_OPTION, Assignments, JobCount, Results, train_run
from folders import PLANKTON_TEST_SEED, list_class_directories, list_images, shuffle_paths
from tables import format_mean, print_table

from usb_simis.algorithms.foc.losses import count_unlabeled_in_batch
from usb_simis.functional.cluster_metrics import ClusterAssignments, compute_fuzzy_metrics
from usb_simis.settings.yaml_files import SettingsDict, dump_yaml

app = typer.Typer()

CASE_NAMES = ("syn_ce", "cifar10h", "plankton")
CROSS_ENTROPY_ONLY = ["foc_mi=0", "foc_inverse=0"]
ABLATIONS = {
    "Cross-entropy alone": ["foc_warmup=0", *CROSS_ENTROPY_ONLY],
    "Warm-up": CROSS_ENTROPY_ONLY,
    "Warm-up, inverse cross-entropy": ["foc_mi=0"],
    "Warm-up, mutual information, r = 0": ["foc_inverse=0", "foc_unlabeled=0"],
    "Warm-up, mutual information": ["foc_inverse=0"],
    "FOC, r = 0": ["foc_unlabeled=0"],
    "FOC": [],
    "FOC with no warm-up": ["foc_warmup=0"],
    "FOC with no same-class pairs": ["foc_class_pairs=False"],
    "FOC-Light": ["foc_warmup=0", "foc_mi=0", "foc_repeat=1"],
}
UNSUPERVISED_EPOCH_COUNT = 40
CLASS_BASELINE, KMEANS_BASELINE = "FixMatch's classes", "k-means"


class RunSpec(NamedTuple):
    """The run `directory` and the other `arguments` of one `train` command."""

    directory: Path
    arguments: list[object]


def assign_splits(image_count: int, tuning: bool) -> list[str | None]:
    """Return the split name of each image, or None to exclude it. With `tuning`, the second fifth is the test set."""
    test_count = round(image_count / 5)
    split_names: list[str | None] = [*[None] * (test_count if tuning else 0), *["test"] * test_count]
    return [*split_names, *["train"] * (image_count - len(split_names))]


def write_table(path: Path, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Write `rows` as CSV, except those whose last element, the split name, is None."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*header, "split"], *(row for row in rows if row[-1])])


@app.command("prepare")
def prepare_cases(
    output_directory: Path, plankton_directory: Path, cifar10_directory: Path, votes_path: Path, tuning: bool = False
) -> None:
    """Write the table and config of each benchmark case. The same 20% of each dataset is held out for every seed."""
    output_directory.mkdir(parents=True, exist_ok=True)
    header, *vote_rows = csv.reader(votes_path.read_text().splitlines())
    vote_rows = [vote_rows[index] for index in np.random.default_rng(2019).permutation(len(vote_rows))]
    cifar10_rows = [
        [cifar10_directory.resolve() / image, *votes, split_name]
        for (image, *votes), split_name in zip(vote_rows, assign_splits(len(vote_rows), tuning), strict=True)
    ]
    write_table(output_directory / "cifar10h.csv", header, cifar10_rows)

    plankton_rows, classes_by_prefix = [], defaultdict(list)
    for directory in list_class_directories(plankton_directory.resolve()):
        paths = shuffle_paths(list_images(directory), PLANKTON_TEST_SEED)
        for path, split_name in zip(paths, assign_splits(len(paths), tuning), strict=True):
            plankton_rows.append([path, directory.name, split_name])
        classes_by_prefix[directory.name.partition("_")[0]].append(directory.name)
    write_table(output_directory / "plankton.csv", ["image", "label"], plankton_rows)

    frozen: SettingsDict = {"extends": "frozen", "dataset": "folder", "feature_version": 1}
    class_merging = {"merge_classes": dict(classes_by_prefix), "keep_classes": 9}
    configs: dict[str, SettingsDict] = {
        "syn_ce": {"extends": "demo_foc", "num_train_iter": 2000, "num_eval_iter": 1000},
        "cifar10h": frozen | {"img_size": 224, "max_labels": 100},
        "plankton": frozen | {"img_size": 168, "labeled_fraction": 0.1} | class_merging,
    }
    for case_name, settings in configs.items():
        if case_name != "syn_ce":
            settings["data_dir"] = str(output_directory.resolve() / f"{case_name}.csv")
        (output_directory / f"{case_name}.yaml").write_text(dump_yaml(settings))


def compute_baseline_metrics(run_directory: Path) -> dict[str, object]:
    """Return the cluster metrics of a FixMatch run's predicted classes, and of k-means on its training features."""
    import torch
    from sklearn.cluster import KMeans

    from usb_simis.training.builder import build_algorithm
    from usb_simis.training.evaluation import build_stored_loader
    from usb_simis.training.launch import configure_run

    algorithm = build_algorithm(configure_run(keys={"resume": True}, out=run_directory))
    algorithm.load_model(str(run_directory / "latest_model.pth"))
    split, net = algorithm.run_data.split, algorithm.ema_model.eval()
    kmeans = KMeans(6 * algorithm.num_classes, n_init=3, random_state=algorithm.run_settings.seed)

    @torch.no_grad()
    def compute_outputs(indices: np.ndarray, key: str) -> np.ndarray:
        return torch.cat([net(batch["x_lb"])[key] for batch in build_stored_loader(algorithm, indices)]).cpu().numpy()

    kmeans.fit(compute_outputs(np.union1d(split.labeled, split.unlabeled), "feat"))
    logits, zeros = compute_outputs(split.test, "logits"), np.zeros(len(split.test))
    clusters_by_baseline = {
        CLASS_BASELINE: logits.argmax(1),
        KMEANS_BASELINE: kmeans.predict(compute_outputs(split.test, "feat")),
    }
    ground_truth, cluster_classes = split.get_ground_truth(split.test), np.zeros(kmeans.n_clusters)
    metrics_by_baseline = {
        name: compute_fuzzy_metrics(ground_truth, logits, ClusterAssignments(clusters, zeros, zeros), cluster_classes)
        for name, clusters in clusters_by_baseline.items()
    }
    return {name: metrics["clusters"] for name, metrics in metrics_by_baseline.items()}


def get_baseline_metrics(run_directory: Path, baseline: str) -> dict[str, float]:
    """Return the entry for `baseline` in the result of `compute_baseline_metrics`, cached in `run_directory`."""
    cache_path = run_directory / "peers.json"
    if not cache_path.exists():
        cache_path.write_text(json.dumps(compute_baseline_metrics(run_directory)))
    return json.loads(cache_path.read_text())[baseline]


def train_runs[KeyT](specs: Mapping[KeyT, RunSpec], job_count: int) -> dict[KeyT, Results]:
    """Train `specs`, `job_count` at a time, and return their results under the same keys."""
    with ThreadPoolExecutor(job_count) as pool:
        results = pool.map(lambda spec: train_run(spec.directory, spec.arguments, job_count), specs.values())
        return dict(zip(specs, results, strict=True))


def format_suite_rows(case_name: str, method: str, results_by_directory: Mapping[Path, Results]) -> list[list[str]]:
    """Return the table row of `method` over its seeds, followed by that of k-means if `method` is FixMatch."""
    cluster_metric = "purity" if case_name == "plankton" else "consistency"
    runs = results_by_directory.values()
    test_metrics = [run["test"] for run in runs]
    cluster_values = [
        (run["test"].get("clusters") or get_baseline_metrics(directory, CLASS_BASELINE))[cluster_metric]
        for directory, run in results_by_directory.items()
    ]
    row = [
        case_name,
        f"`{method}`",
        format_mean(cluster_values),
        format_mean(metrics["macro_f1"] for metrics in test_metrics),
        format_mean(metrics["accuracy"] for metrics in test_metrics),
        format_mean(metrics.get("clusters", {}).get("accuracy") for metrics in test_metrics),
        format_mean((metrics.get("kl") for metrics in test_metrics), 1, 2),
        format_mean((metrics.get("ambiguity_auroc", metrics.get("entropy_auroc")) for metrics in test_metrics), 1, 3),
        f"{max(run['wall'] for run in runs):.0f}",
        f"{max(run['gigabytes'] for run in runs):.1f}",
    ]
    if method != "fixmatch":
        return [row]
    kmeans_values = [get_baseline_metrics(path, KMEANS_BASELINE)[cluster_metric] for path in results_by_directory]
    return [row, [case_name, "k-means on its features", format_mean(kmeans_values), *[""] * 7]]


@app.command("suite")
def run_suite(
    output_directory: Path,
    assignments: Assignments = None,
    case_names: Annotated[str, CASES_OPTION] = ",".join(CASE_NAMES),
    methods: str = "fixmatch,fixmatch_foc,foc",
    seeds: str = "0,1,2",
    job_count: JobCount = 1,
) -> None:
    """Train each method on each benchmark case and seed, and print a table of their metrics."""
    assignments, seed_list = assignments or [], seeds.split(",")
    groups = list(product(case_names.split(","), methods.split(",")))
    specs = {
        (case_name, method, seed): RunSpec(
            output_directory / "_".join([case_name, method, seed, *assignments]),
            [output_directory / f"{case_name}.yaml", f"seed={seed}", *assignments, "--method", method],
        )
        for (case_name, method), seed in product(groups, seed_list)
    }
    results, rows = train_runs(specs, job_count), []
    for case_name, method in groups:
        keys = [(case_name, method, seed) for seed in seed_list]
        rows += format_suite_rows(case_name, method, {specs[key].directory: results[key] for key in keys})
    metric_names = ["Consistency or purity", "Macro-F1", "Accuracy", "Clusters' accuracy", "KL", "AUROC"]
    print_table(["Cell", "Method", *metric_names, "Seconds", "GB"], rows)


def build_unsupervised_variants(split_path: Path, batch_size: int) -> dict[str, list[str]]:
    """Return the settings of the runs without labels, for the split.json at `split_path`.

    As in the FOC supplement, each makes the same number of passes over the labeled images, whatever its value of r.
    """
    split, variants = json.loads(split_path.read_text()), {}
    labeled_count = len(split["labeled"])
    unlabeled_count = len(split["unlabeled"]) - labeled_count
    for ratio in (0, 0.5, 1):
        labeled_per_batch = batch_size - count_unlabeled_in_batch(batch_size, labeled_count, unlabeled_count, ratio)
        # Half of the steps train the overclustering heads.
        step_count = 2 * UNSUPERVISED_EPOCH_COUNT * labeled_count // labeled_per_batch
        variants[f"No labels, r = {ratio}"] = ["foc_warmup=1", f"foc_unlabeled={ratio}", f"num_train_iter={step_count}"]
    return variants


@app.command("ablations")
def run_ablations(
    output_directory: Path,
    case_name: Annotated[str, typer.Option("--cell", help="The benchmark case.")] = "plankton",
    job_count: JobCount = 1,
) -> None:
    """Train the ablations of FOC on one benchmark case with seed 0, and print a table of their metrics."""

    def train_variants(variants: Mapping[str, list[str]]) -> dict[str, Results]:
        specs = {
            name: RunSpec(
                output_directory / "_".join([case_name, "foc", "0", *assignments]),
                [output_directory / f"{case_name}.yaml", "seed=0", "--method", "foc", *assignments],
            )
            for name, assignments in variants.items()
        }
        return train_runs(specs, job_count)

    results = train_variants(ABLATIONS)
    split_path = output_directory / f"{case_name}_foc_0" / "split.json"
    results |= train_variants(build_unsupervised_variants(split_path, 96 if case_name == "syn_ce" else 192))
    rows = [
        [
            name,
            *(format_mean([run["test"]["clusters"][key]]) for key in ("accuracy", "purity")),
            format_mean([run["test"]["accuracy"]]),
            *(f"{value:.0f}" for value in (run["clusters"]["in_use"], run["steps"], run["seconds"])),
        ]
        for name, run in results.items()
    ]
    print_table(["", "Clusters' accuracy", "Purity", "Normal head's accuracy", "In use", "Steps", "Seconds"], rows)


if __name__ == "__main__":
    app()
