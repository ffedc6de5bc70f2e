"""A dataset and settings on which a method trains in seconds, and a way to inject a fault into such a run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..scoped_patch import patch_temporarily

if TYPE_CHECKING:
    from semilearn.core import AlgorithmBase

type Counts = Sequence[int]

CLASSES = ["amber", "blue", "clover"]
COLORS = np.array([[200, 90, 40], [40, 70, 200], [50, 190, 60]])
SHORT_RUN = {"img_size": 16, "num_train_iter": 6, "epoch": 3, "batch_size": 6, "num_eval_iter": 2, "num_log_iter": 2}
# With these settings, USB's multi-phase methods reach every phase within a short run.
SHORT_RUN |= {"daso_num_pretrain_iter": 2, "daso_num_pl_dist_iter": 1, "cossl_warm_epoch": 1, "num_wu_iter": 2}
CONVERGING_RUN = SHORT_RUN | {"num_train_iter": 60, "num_eval_iter": 30, "num_log_iter": 30, "batch_size": 12}


def generate_images(counts: Counts, seed: int = 0, size: int = 16) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return `counts` images per class, of `size` pixels in its color with noise from `seed`, and their labels."""
    labels = np.repeat(range(len(counts)), counts)
    noise = np.random.default_rng(seed).integers(-35, 35, (len(labels), size, size, 3))
    return (COLORS[labels % 3, None, None] + noise).astype(np.uint8), labels


def write_images(directory: Path, counts: Counts, seed: int, classes: Sequence[str] | None = CLASSES) -> None:
    """Write the images of `counts` and `seed` into `directory`, in a subdirectory for each of any `classes`."""
    for index, (image, label) in enumerate(zip(*generate_images(counts, seed), strict=True)):
        path = directory / (classes[label] if classes else "") / f"{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def write_dataset(
    root: Path, train: Counts = (18, 6, 3), unlabeled: Counts = (12, 12, 12), val: Counts = (), test: Counts = (5, 5, 5)
) -> Path:
    """Write a dataset with the class sizes `train`, `unlabeled`, `val` and `test` into `root`, and return that."""
    for seed, (split_name, counts) in enumerate(
        {"train": train, "unlabeled": unlabeled, "val": val, "test": test}.items()
    ):
        if counts:
            write_images(root / split_name, counts, seed, None if split_name == "unlabeled" else CLASSES)
    return root


@contextmanager
def run_before_step(step: int, action: Callable[[AlgorithmBase], object]) -> Iterator[None]:
    """Within the block, call `action` with the algorithm before it takes `step`, which counts from 0."""
    from ..training.ema import EMAHook

    with patch_temporarily(EMAHook, before_train_step=lambda _, algorithm: algorithm.it == step and action(algorithm)):
        yield


@contextmanager
def stop_at_step(step: int) -> Iterator[None]:
    """Within the block, make a run fail before `step` without saving, as if it were killed."""

    def raise_error(_: AlgorithmBase) -> None:
        raise OSError("stopped by the test")

    with run_before_step(step, raise_error):
        yield
