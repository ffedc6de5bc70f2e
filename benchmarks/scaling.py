"""Times each command on generated datasets of several sizes, with an empty cache, and prints a table."""

import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer
from measurement import USB_SIMIS, Measurement, measure_command
from PIL import Image
from tables import print_table

NUM_CLASSES = 20
PREDICT_SCRIPT = "import sys, usb_simis; assert len(usb_simis.predict(*sys.argv[1:])) > 0"


def write_dataset(root: Path, image_count: int) -> None:
    """Write long-tailed JPEGs of 40 to 100 pixels, and their table.csv. 10% are labeled, and 10% are the test set."""
    rng = np.random.default_rng(0)
    patterns, class_weights = rng.integers(40, 215, (NUM_CLASSES, 6, 6, 3)), 0.8 ** np.arange(NUM_CLASSES)
    rows = ["image,label,split"]
    for index, label in enumerate(rng.choice(NUM_CLASSES, image_count, p=class_weights / class_weights.sum())):
        split_name = {0: "train", 1: "test"}.get(index % 10, "unlabeled")
        name = f"{split_name}/{index // 1000 if split_name == 'unlabeled' else f'class {label}'}/{index}.jpg"
        pixels = (patterns[label] + rng.integers(-40, 40, (6, 6, 3))).astype(np.uint8)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize(rng.integers(40, 100, 2).tolist(), Image.Resampling.BILINEAR).save(root / name)
        rows.append(f"{name},class {label},{split_name}")
    (root / "table.csv").write_text("\n".join(rows))


def build_commands(data_directory: Path, output_directory: Path) -> dict[str, list[object]]:
    """Return the interpreter arguments of each timed command, by name. Later commands read the earlier ones' output."""
    train = [*USB_SIMIS, "train", "scratch", "num_train_iter=300", "num_eval_iter=300", f"--data={data_directory}"]
    run, foc_run = output_directory / "run", output_directory / "foc"
    return {
        "check": [*USB_SIMIS, "check", data_directory],
        "check a table": [*USB_SIMIS, "check", data_directory / "table.csv"],
        "train scratch": [*train, "--out", run],
        "predict": [*USB_SIMIS, "predict", run, data_directory, "--out", output_directory / "predicted.csv"],
        "usb_simis.predict": ["-c", PREDICT_SCRIPT, run, data_directory],
        "evaluate": [*USB_SIMIS, "evaluate", run, data_directory],
        "report": [*USB_SIMIS, "report", run],
        "export": [*USB_SIMIS, "export", run, "--out", output_directory / "model.onnx"],
        "train fixmatch_foc": [*train, "--method=fixmatch_foc", "--out", foc_run],
        "cluster": [*USB_SIMIS, "cluster", foc_run, data_directory, "--out", output_directory / "clusters"],
    }


def main(output_directory: Path, sizes: str = "30000,300000") -> None:
    """--sizes lists the image counts. The images remain in OUTPUT_DIRECTORY, and later invocations reuse them."""
    root, measurements = output_directory.absolute(), defaultdict[str, list[Measurement]](list)
    for size in sizes.split(","):
        data_directory, work_directory = root / size, root / f"{size}_outputs"
        if not (data_directory / "table.csv").exists():
            write_dataset(data_directory, int(size))
        shutil.rmtree(work_directory, ignore_errors=True)
        environment = {"XDG_CACHE_HOME": str(work_directory / "cache")}
        for name, arguments in build_commands(data_directory, work_directory).items():
            shutil.rmtree(environment["XDG_CACHE_HOME"], ignore_errors=True)
            usage = measure_command(arguments, environment=environment, stdout=subprocess.DEVNULL)
            measurements[name].append(usage)
            print(f"{size} images, {name}: {usage.wall_seconds:.1f} s, {usage.peak_gigabytes:.1f} GB", file=sys.stderr)
    rows = []
    for name, usages in measurements.items():
        seconds = [usage.wall_seconds for usage in usages]
        values = [*seconds, seconds[-1] / seconds[0], max(usage.peak_gigabytes for usage in usages)]
        rows.append([f"`{name}`", *(f"{value:.1f}" for value in values)])
    print_table(["", *sizes.split(","), "Ratio", "Peak GB"], rows)


if __name__ == "__main__":
    typer.run(main)
