"""Creates a benchmark's data directory from symbolic links to the files of a public dataset.

    python benchmarks/folders.py plankton Alexnet_Matlab/train OUTPUT_DIRECTORY --seed 0
    python benchmarks/folders.py cifar100 CIFAR-100-dataset OUTPUT_DIRECTORY --seed 0
    python benchmarks/folders.py small CIFAR-10-dataset OUTPUT_DIRECTORY --seed 0
    python benchmarks/folders.py thousand CIFAR-10-dataset/train OUTPUT_DIRECTORY --seed 0

The layouts balanced, onelabel, missing and strangers are edge-case variants of cifar100.

With --tuning, the test images are excluded, and `test` is sampled from the training images instead.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from usb_simis.functional.class_counts import compute_long_tail_counts

type Layout = Iterator[tuple[str, dict[str, list[Path]]]]  # Each class's name, and its image paths by split name.

PLANKTON_TEST_SEED = 2015


def shuffle_paths(paths: list[Path], seed: int) -> list[Path]:
    """Return a permutation of `paths` that depends only on `seed` and on their number."""
    return [paths[index] for index in np.random.default_rng([seed, len(paths)]).permutation(len(paths))]


def list_images(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix in (".jpg", ".png"))


def list_class_directories(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir())


def split_plankton(root: Path, seed: int, tuning: bool) -> Layout:
    """Use the same 20% of each class as the test set for every `seed`, and label 10% of the remainder."""
    for directory in list_class_directories(root):
        paths = shuffle_paths(list_images(directory), PLANKTON_TEST_SEED)
        test_count = round(len(paths) / 5)
        test, training = paths[:test_count], shuffle_paths(paths[test_count:], seed)
        labeled_count = max(1, len(training) // 10)
        if tuning:
            test, training = training[-min(test_count, 30) :], training[: -min(test_count, 30)]
        yield directory.name, {"train": training[:labeled_count], "unlabeled": training[labeled_count:], "test": test}


def split_fully_labeled_plankton(root: Path, seed: int, tuning: bool) -> Layout:
    """Use the test set of `split_plankton`, and label all other images. `labeled_fraction` then samples from them."""
    for name, splits in split_plankton(root, seed, tuning):
        yield name, {"train": splits["train"] + splits["unlabeled"], "test": splits["test"]}


def split_by_counts(
    root: Path, seed: int, tuning: bool, labeled_counts: list[int], unlabeled_counts: list[int]
) -> Layout:
    """Sample `labeled_counts[k]` labeled and `unlabeled_counts[k]` unlabeled training images of each class k."""
    directories = list_class_directories(root / "train")
    for directory, labeled_count, unlabeled_count in zip(directories, labeled_counts, unlabeled_counts, strict=True):
        paths = shuffle_paths(list_images(directory), seed)
        labeled, unlabeled = paths[:labeled_count], paths[labeled_count : labeled_count + unlabeled_count]
        test = paths[-2000 // len(directories) :] if tuning else list_images(root / "test" / directory.name)
        yield directory.name, {"train": labeled, "unlabeled": unlabeled, "test": test}


def split_cifar100(root: Path, seed: int, tuning: bool) -> Layout:
    """Use an imbalance ratio of 10, with 50 labeled and 400 unlabeled images in the largest class."""
    labeled_counts, unlabeled_counts = compute_long_tail_counts(50, 100, 10), compute_long_tail_counts(400, 100, 10)
    return split_by_counts(root, seed, tuning, labeled_counts, unlabeled_counts)


def split_balanced_cifar100(root: Path, seed: int, tuning: bool) -> Layout:
    """Divide about as many images as `split_cifar100` uses equally among the classes."""
    return split_by_counts(root, seed, tuning, [19] * 100, [156] * 100)


def split_with_single_labels(root: Path, seed: int, tuning: bool) -> Layout:
    """As `split_cifar100`, but every tenth class has one labeled image."""
    for class_number, (name, splits) in enumerate(split_cifar100(root, seed, tuning), 1):
        yield name, splits if class_number % 10 else splits | {"train": splits["train"][:1]}


def split_with_missing_classes(root: Path, seed: int, tuning: bool) -> Layout:
    """As `split_cifar100`, but every tenth class has no unlabeled images."""
    for class_number, (name, splits) in enumerate(split_cifar100(root, seed, tuning), 1):
        yield name, splits if class_number % 10 else splits | {"unlabeled": []}


def split_with_unknown_classes(root: Path, seed: int, tuning: bool) -> Layout:
    """As `split_cifar100`, but every fifth class is only unlabeled. Those classes are a third of the unlabeled set."""
    classes = list(split_cifar100(root, seed, tuning))
    unknown_names = [name for name, _ in classes[4::5]]
    known_classes = [(name, splits) for name, splits in classes if name not in unknown_names]
    count_per_class = round(sum(len(splits["unlabeled"]) for _, splits in known_classes) / 2 / len(unknown_names))
    yield from known_classes
    for name in unknown_names:
        yield name, {"unlabeled": shuffle_paths(list_images(root / "train" / name), seed)[:count_per_class]}


def split_small_cifar10(root: Path, seed: int, tuning: bool) -> Layout:
    """Use 500 training images of CIFAR-10, of which 100 are labeled."""
    labeled_counts = [25, 19, 15, 12, 9, 7, 5, 3, 3, 2]
    for name, splits in split_by_counts(root, seed, tuning, labeled_counts, [4 * count for count in labeled_counts]):
        yield name, splits | {"test": splits["test"][:100]}


def split_thousand_images(root: Path, seed: int, tuning: bool) -> Layout:
    """Use 1,000 images of the ten largest class directories, of which 200 are labeled, and 50 test images of each."""
    directories = sorted(list_class_directories(root), key=lambda directory: -len(list_images(directory)))[:10]
    for directory, count in zip(directories, [50, 38, 30, 24, 18, 14, 10, 6, 6, 4], strict=True):
        paths = shuffle_paths(list_images(directory), PLANKTON_TEST_SEED)
        training = shuffle_paths(paths[100:], seed)
        test = paths[50:100] if tuning else paths[:50]
        yield directory.name, {"train": training[:count], "unlabeled": training[count : 5 * count], "test": test}


LAYOUTS = {
    "plankton": split_plankton,
    "plankton_whole": split_fully_labeled_plankton,
    "cifar100": split_cifar100,
    "balanced": split_balanced_cifar100,
    "onelabel": split_with_single_labels,
    "missing": split_with_missing_classes,
    "strangers": split_with_unknown_classes,
    "small": split_small_cifar10,
    "thousand": split_thousand_images,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args()
    for class_name, splits in LAYOUTS[args.layout](args.source_directory.resolve(), args.seed, args.tuning):
        for split_name, paths in splits.items():
            # Training does not read the directory names under `unlabeled` as labels.
            directory = args.output_directory / split_name / class_name
            directory.mkdir(parents=True)
            for path in paths:
                (directory / path.name).symlink_to(path)


if __name__ == "__main__":
    main()
