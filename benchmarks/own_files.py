"""Compares the default preset with logistic regression and a fine-tuned ResNet, on a layout from folders.py.

    python benchmarks/own_files.py DATA_DIRECTORY OUTPUT_DIRECTORY --seed 0

Each stage writes a JSON file to OUTPUT_DIRECTORY, and is skipped if that file exists. To time a cold cache, set
XDG_CACHE_HOME to an empty directory. The ResNet's time budget is the duration of the default run, or of the default
run in --same-time-as.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from measurement import USB_SIMIS, measure_command
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

import usb_simis
from usb_simis.augmentation.dihedral import SYMMETRY_GROUPS, apply_dihedral_transform
from usb_simis.data.annotations import read_source
from usb_simis.data.decoding import ResizeSpec, decode_batches
from usb_simis.data.splitting import CHECK_SIZE, decode_source
from usb_simis.frozen.embedder import Embedder
from usb_simis.frozen.prototype_model import load_backbone
from usb_simis.functional.metrics import ClassificationMetrics
from usb_simis.settings.schema import Settings
from usb_simis.settings.yaml_files import read_yaml

type StageResult = dict[str, float]

WARMUP_STEPS, TIMED_STEPS = 20, 100
FOLD_COUNT = 3


def run_command(*arguments: object) -> StageResult:
    """Run usb-simis with `arguments`, and return its duration and peak memory."""
    usage = measure_command([*USB_SIMIS, *arguments])
    return {"seconds": round(usage.wall_seconds), "peak_gb": round(usage.peak_gigabytes, 2)}


def train_run(args: argparse.Namespace, name: str, *arguments: object) -> StageResult:
    """Train the run `name` with `arguments`, and return its resource usage and its balanced test accuracy."""
    run_directory = args.output_directory / name
    options = ["--data", args.data_directory, "--out", run_directory, "--overwrite"]
    usage = run_command("train", *arguments, f"seed={args.seed}", *options)
    return usage | {"score": usb_simis.Model(run_directory).results["test"]["balanced_accuracy"]}


def read_default_settings(args: argparse.Namespace) -> Settings:
    return Settings.model_validate(read_yaml(args.output_directory / "default/config.yaml"))


def train_default_preset(args: argparse.Namespace) -> StageResult:
    return train_run(args, "default", "--method", "simis_la")


def predict_all_images(args: argparse.Namespace) -> StageResult:
    run_directory, output_path = args.output_directory / "default", args.output_directory / "predictions.csv"
    return run_command("predict", run_directory, args.data_directory, "--out", output_path)


def train_frozen_preset(args: argparse.Namespace) -> StageResult:
    return train_run(args, "frozen", "frozen", "--method", "simis_la")


def fit_logistic_regression(args: argparse.Namespace) -> StageResult:
    """Fit on timm's features at the default run's size, with the default C (`plain`) and a selected one (`tuned`)."""
    settings = read_default_settings(args).model_copy(update={"feature_version": 1})
    split = decode_source(read_source(args.data_directory, settings), ResizeSpec(CHECK_SIZE))
    embed = Embedder(load_backbone(settings), ResizeSpec(settings.frozen_size), split)
    train_features, test_features = (embed(indices).float().numpy() for indices in (split.labeled, split.test))
    train_labels, test_labels = split.labels[split.labeled], split.labels[split.test]
    # The image of a class that has only one gets the fold index -1, so it is never held out.
    fold_indices = np.where(np.bincount(train_labels)[train_labels] > 1, np.arange(len(train_labels)) % FOLD_COUNT, -1)
    folds = [(np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold)) for fold in range(FOLD_COUNT)]
    options = {"class_weight": "balanced", "max_iter": 1000}
    models = {
        "plain": LogisticRegression(**options),
        "tuned": LogisticRegressionCV(Cs=[0.001, 0.01, 0.1, 1], cv=folds, scoring="balanced_accuracy", **options),
    }
    return {
        name: ClassificationMetrics.from_predictions(
            test_labels, model.fit(train_features, train_labels).predict(test_features), len(split.classes)
        ).balanced_accuracy
        for name, model in models.items()
    }


def build_resnet_arguments(args: argparse.Namespace, step_count: int) -> list[str]:
    settings: dict[str, object] = {"net": "timm/resnet18.a1_in1k", "frozen_net": None, "lr": 2e-3}
    settings |= {"symmetry": read_default_settings(args).symmetry}
    settings |= {"num_train_iter": step_count, "num_eval_iter": step_count}
    return ["pretrained", "--method", "supervised_la", *(f"{key}={value}" for key, value in settings.items())]


def measure_resnet_step_budget(args: argparse.Namespace) -> StageResult:
    """Return how many ResNet steps fit in the default run's duration, excluding the ResNet's setup and evaluation."""
    argv = [sys.executable, *USB_SIMIS, "train", *build_resnet_arguments(args, 10**6), "num_warmup_iter=0"]
    argv += [f"num_log_iter={WARMUP_STEPS}", f"--data={args.data_directory}", f"--out={args.output_directory / 'pace'}"]
    timestamps = []
    with subprocess.Popen([*argv, "--overwrite"], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith((f"step {WARMUP_STEPS}/", f"step {WARMUP_STEPS + TIMED_STEPS}/")):
                timestamps.append(time.perf_counter())
            if len(timestamps) == 2:
                process.kill()
    budget_seconds = json.loads((args.output_directory / "default.json").read_text())["seconds"]
    return {"steps": round(budget_seconds / (timestamps[1] - timestamps[0]) * TIMED_STEPS)}


@torch.inference_mode()
def train_resnet(args: argparse.Namespace) -> StageResult:
    """Train for the step budget. Evaluate without augmentation, and averaged over the run's dihedral transforms."""
    step_count = json.loads(((args.same_time_as or args.output_directory) / "pace.json").read_text())["steps"]
    result = train_run(args, "resnet", *build_resnet_arguments(args, step_count))
    network = usb_simis.load(args.output_directory / "resnet").network
    test = read_source(args.data_directory, Settings()).test
    symmetry, predictions = read_default_settings(args).symmetry, []
    assert symmetry in SYMMETRY_GROUPS and test.labels is not None
    transform_ids = SYMMETRY_GROUPS[symmetry]
    for batch in decode_batches(test.images, network.resize_spec):
        pixels = torch.from_numpy(batch.pixels).permute(0, 3, 1, 2)
        views = (apply_dihedral_transform(pixels, transform_id).permute(0, 2, 3, 1) for transform_id in transform_ids)
        predictions += torch.stack(list(map(network, views))).sum(0).argmax(1).tolist()
    metrics = ClassificationMetrics.from_predictions(test.labels, predictions, len(network.metadata.classes))
    return {"steps": step_count, "score": result["score"], "averaged_over_turns": metrics.balanced_accuracy}


STAGES = {
    "default": train_default_preset,
    "predict": predict_all_images,
    "frozen": train_frozen_preset,
    "logistic": fit_logistic_regression,
    "pace": measure_resnet_step_budget,
    "resnet": train_resnet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--same-time-as", type=Path, help="the output directory of an invocation with a cold cache")
    args = parser.parse_args()
    for name in args.stages:
        result_path = args.output_directory / f"{name}.json"
        if not result_path.exists():
            result_path.write_text(json.dumps(STAGES[name](args)))
        print(args.data_directory.name, name, result_path.read_text(), flush=True)


if __name__ == "__main__":
    main()
