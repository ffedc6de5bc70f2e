"""Converts the four IDX files of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) to a directory of PNG files."""

import gzip
from pathlib import Path

import numpy as np
import typer
from PIL import Image

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
TUNING_IMAGE_COUNT = 10_000


def read_idx_files(directory: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels in the two files in `directory` whose names start with `prefix`."""
    images = gzip.decompress((directory / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def main(source_directory: Path, output_directory: Path, tuning: bool = False) -> None:
    """With --tuning, test/ contains the last 10,000 training images, and the official test set is not read."""
    images, labels = read_idx_files(source_directory, "train")
    if tuning:
        boundary = -TUNING_IMAGE_COUNT
        splits = {"train": (images[:boundary], labels[:boundary]), "test": (images[boundary:], labels[boundary:])}
    else:
        splits = {"train": (images, labels), "test": read_idx_files(source_directory, "t10k")}
    for split_name, split in splits.items():
        for index, (image, label) in enumerate(zip(*split, strict=True)):
            # The numeric prefix preserves the dataset's class order, which determines the long-tailed class sizes.
            class_directory = output_directory / split_name / f"{label}_{CLASSES[label]}"
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index:05}.png")


if __name__ == "__main__":
    typer.run(main)
