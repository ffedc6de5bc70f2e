"""Times the training loaders of a dataset of image files: USB's, and the batched ones. The photographs are generated.

python benchmarks/views.py DATA_DIRECTORY
"""

import contextlib
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import typer
from PIL import Image
from tables import print_table

from usb_simis.training.builder import build_algorithm
from usb_simis.training.launch import configure_run

CLASS_COUNT, IMAGES_PER_CLASS, BATCH_SIZE = 4, 200, 16
SETTINGS = {"dataset": "imagenet127", "algorithm": "fixmatch", "net": "small_cnn", "num_classes": CLASS_COUNT}
SETTINGS |= {"num_labels": 200, "batch_size": BATCH_SIZE, "num_train_iter": 10_000, "save_name": "views"}


def write_photographs(root: Path) -> None:
    """Write JPEG files of 500 x 375 pixels and about 100 KB, as ImageNet's are, unless `root` exists."""
    rng = np.random.default_rng(0)
    for split_name, count in () if root.exists() else (("train", IMAGES_PER_CLASS), ("val", 1)):
        for label, index in np.ndindex(CLASS_COUNT, count):
            (directory := root / split_name / str(label)).mkdir(parents=True, exist_ok=True)
            shapes = np.array(Image.fromarray(rng.integers(0, 224, (12, 16, 3), dtype=np.uint8)).resize((500, 375)))
            noise = rng.integers(0, 32, (375, 500, 1), dtype=np.uint8)
            Image.fromarray(shapes.clip(max=223) + noise).save(directory / f"{index}.jpg", quality=92)


def time_passes(settings: dict[str, object]) -> list[float]:
    """Return the milliseconds per step of the first pass over the unlabeled images, and of the third."""
    with contextlib.redirect_stdout(sys.stderr):
        loaders = build_algorithm(configure_run(keys=SETTINGS | settings)).loader_dict
    batches, milliseconds = zip(loaders["train_lb"], loaders["train_ulb"], strict=True), []
    for _ in range(3):
        start_time = time.perf_counter()
        step_count = sum(1 for _ in islice(batches, CLASS_COUNT * IMAGES_PER_CLASS // BATCH_SIZE))
        milliseconds.append(1000 * (time.perf_counter() - start_time) / step_count)
    return milliseconds[::2]


def main(data_directory: Path) -> None:
    """Print the time per step at two image sizes. USB's is that of its faster worker count."""
    write_photographs(data_directory / "imagenet127")
    rows = []
    for size in (112, 224):
        settings: dict[str, object] = {"data_dir": str(data_directory), "img_size": size}
        usb = min(time_passes(settings | {"fast": False, "num_workers": count})[1] for count in (0, 1))
        ours = time_passes(settings | {"num_workers": 0})
        rows.append([str(size), f"{usb:.0f}", *(f"{value:.0f} ({usb / value:.1f}x)" for value in ours)])
    print_table(["Pixels", "USB", "First pass", "Later passes"], rows)


if __name__ == "__main__":
    typer.run(main)
