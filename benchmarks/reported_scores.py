"""Compares the cross-validated accuracy that a run reports with its accuracy on held-out images.

    python benchmarks/reported_scores.py OUTPUT_DIRECTORY LAYOUT... [--first-seed 0] [--trials 20]

Each LAYOUT is a directory from folders.py, whose class directories under `unlabeled` simulate the user's labels.
Finished trials are reused. With --whole, each layout is one trial with all of its images, which also tests calibration.
"""

import contextlib
import csv
import json
import shutil
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image, ImageEnhance

import usb_simis

SCENARIOS = ("plain", "repeated", "repeated_with_groups", "suggested", "named_clusters")
MIN_TEST_IMAGES, COPY_COUNT, SUGGESTIONS_PER_ROUND = 40, 4, 48


def list_class_images(layout: Path, *split_names: str) -> dict[str, list[Path]]:
    """Map each class name to its images in the splits `split_names` of `layout`."""
    images = defaultdict(list)
    for path in sorted(path for name in split_names for path in (layout / name).glob("*/*")):
        images[path.parent.name].append(path)
    return images


def write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_exposure(source: Path, target: Path, rng: np.random.Generator) -> None:
    """Write a copy of `source` to `target`, shifted up to 2 pixels, rotated up to 3 degrees, at another exposure."""
    image = Image.open(source).convert("RGB")
    (shift_x, shift_y), angle = rng.integers(-2, 3, 2).tolist(), rng.uniform(-3, 3)
    fill_color = image.getpixel((0, 0))
    image = image.rotate(angle, Image.Resampling.BILINEAR, translate=(shift_x, shift_y), fillcolor=fill_color)
    ImageEnhance.Brightness(image).enhance(rng.uniform(0.7, 1.15)).save(target)


def write_dataset(layout: Path, directory: Path, scenario: str, rng: np.random.Generator) -> dict[str, str]:
    """Write a long-tailed sample of `layout` to `directory`, and return the true class of each file name."""
    train, test = list_class_images(layout, "train", "unlabeled"), list_class_images(layout, "test")
    is_repeated = scenario.startswith("repeated")
    eligible_classes = [name for name in train if len(test[name]) >= MIN_TEST_IMAGES and len(train[name]) >= 80]
    classes = rng.choice(eligible_classes, 8 if is_repeated else rng.integers(10, 21), replace=False)
    (directory / "data").mkdir(parents=True)
    write_image = partial(write_exposure, rng=rng) if is_repeated else shutil.copy
    rows, true_labels = [], {}
    labeled_counts = np.geomspace(20 if is_repeated else 40, 6, len(classes)).astype(int)
    for name, label_count in zip(classes, labeled_counts, strict=True):
        object_count = label_count * (2 if is_repeated else 6)
        for index, source in enumerate(rng.permutation(np.array(train[name], dtype=object))[:object_count]):
            for _ in range(COPY_COUNT if is_repeated else 1):
                target = directory / "data" / f"{rng.bytes(8).hex()}{'.png' if is_repeated else source.suffix}"
                write_image(source, target)
                true_labels[target.name] = str(name)
                rows.append({"image": target.name, "label": name if index < label_count else "", "object": source.stem})
        (directory / "held_out/test" / name).mkdir(parents=True)
        for source in test[name][:100]:
            target = directory / "held_out/test" / name / source.name
            write_image(source, target.with_suffix(".png") if is_repeated else target)
    write_table(directory / "data/labels.csv", rows)
    return true_labels


def train_scenario(
    directory: Path, scenario: str, true_labels: dict[str, str], settings: dict[str, Any]
) -> usb_simis.Model:
    """Train on the dataset in `directory`, with the labeling rounds of `scenario` answered from `true_labels`."""
    settings = settings | ({"group_column": "object"} if scenario == "repeated_with_groups" else {})
    method = "fixmatch_foc" if scenario == "named_clusters" else None
    model = usb_simis.train("frozen", data=directory / "data", method=method, out=directory / "run1", **settings)
    if scenario == "named_clusters":
        label_counts, table = defaultdict[str, Counter[str]](Counter), model.path / "clusters/cluster_names.csv"
        for row in read_table(table.with_name("clusters.csv")):
            label_counts[row["cluster"]][true_labels[row["image"]]] += 1
        majority_labels = {cluster: counts.most_common(1)[0][0] for cluster, counts in label_counts.items()}
        write_table(table, [row | {"label": majority_labels[row["cluster"]]} for row in read_table(table)])
        model = usb_simis.train(from_run=model.path, out=directory / "run2")
    for round_number in (2, 3) if scenario == "suggested" else ():
        rows = read_table(table := model.path / "label_next.csv")[:SUGGESTIONS_PER_ROUND]
        write_table(table, [row | {"label": true_labels[Path(row["image"]).name]} for row in rows])
        model = usb_simis.train(from_run=model.path, out=directory / f"run{round_number}")
    return model


def evaluate_model(model: usb_simis.Model, test_directory: Path) -> dict[str, float]:
    """Return the reported accuracy of `model`, and its accuracy and calibration on `test_directory`."""
    predictions, reported = model.predict(test_directory), model.results["cross_validated"]
    classes = np.array([prediction.image.partition("/")[0] for prediction in predictions])
    is_correct = classes == [prediction.label for prediction in predictions]
    confidence = np.array([prediction.confidence for prediction in predictions])
    is_confident = confidence >= 0.9
    return {
        "reported": reported["balanced_accuracy"],
        "interval": reported["balanced_accuracy_interval"],
        "true": np.mean([is_correct[classes == name].mean() for name in set(classes)]),
        "accuracy": is_correct.mean(),
        "mean_confidence": confidence.mean(),
        "confident_fraction": is_confident.mean(),
        "confident_accuracy": is_correct[is_confident].sum() / max(1, int(is_confident.sum())),
    }


def run_trial(layout: Path, directory: Path, scenario: str, preset: str, settings: dict[str, Any]) -> dict[str, float]:
    """Train `scenario` on data from `layout`, replacing `directory`, and return the result of `evaluate_model`."""
    shutil.rmtree(directory, ignore_errors=True)
    if scenario != "whole":
        true_labels = write_dataset(layout, directory, scenario, np.random.default_rng(settings["seed"]))
        return evaluate_model(train_scenario(directory, scenario, true_labels, settings), directory / "held_out/test")
    (directory / "data").mkdir(parents=True)
    for name in ("train", "unlabeled"):
        (directory / "data" / name).symlink_to(layout.resolve() / name)
    model = usb_simis.train(preset, data=directory / "data", out=directory / "run", **settings)
    return evaluate_model(model, layout / "test")


def main(
    output_directory: Path,
    layouts: list[Path],
    first_seed: int = 0,
    trial_count: Annotated[int, typer.Option("--trials")] = 20,
    image_size: Annotated[int, typer.Option("--size", help="The frozen backbone's input size.")] = 112,
    uses_all_images: Annotated[bool, typer.Option("--whole/--no-whole", help="Run one trial for each layout.")] = False,
    preset: Annotated[str, typer.Option(help="The preset of the --whole trials.")] = "frozen",
) -> None:
    """Run the trials, and print how many held-out accuracies are within the reported interval."""
    seeds, covered_count = range(first_seed, first_seed + (len(layouts) if uses_all_images else trial_count)), 0
    for seed in seeds:
        layout = layouts[seed % len(layouts)]
        scenario = "whole" if uses_all_images else SCENARIOS[seed % len(SCENARIOS)]
        directory = output_directory / f"{layout.name}_{scenario}_{preset}_{seed}"
        if not (result_path := directory / "trial.json").exists():
            size_key = "img_size" if preset == "frozen" else "frozen_size"
            settings = {"seed": 0 if uses_all_images else seed, size_key: image_size, "feature_version": 1}
            output_directory.mkdir(parents=True, exist_ok=True)
            with (output_directory / "log.txt").open("a") as log, contextlib.redirect_stderr(log):
                result = run_trial(layout, directory, scenario, preset, settings)
            result_path.write_text(json.dumps(result))
        result = json.loads(result_path.read_text())
        covered_count += (is_covered := abs(result["reported"] - result["true"]) <= result["interval"])
        summary = ", ".join(f"{name} {100 * value:.1f}" for name, value in result.items())
        print(f"{directory.name}: {summary}{'' if is_covered else ', OUTSIDE'}", flush=True)
    print(f"{covered_count} of {len(seeds)} held-out accuracies are within the reported interval")


if __name__ == "__main__":
    typer.run(main)
