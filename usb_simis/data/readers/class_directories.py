"""Reads images in the layouts `train/<class>/...`, which is also FOC's, and `<class>/...`."""

import os
from pathlib import Path
from typing import Literal

from ...errors import InputError
from ..source import DataIssue
from .annotation import Annotation, AnnotationSet, build_single_vote
from .file_listing import PathParts
from .splits import HELD_OUT_SPLITS, DirectoryTree


def read_class_directories(
    root: Path, images: list[PathParts], tree: DirectoryTree, class_depth: int | Literal["leaf"] | None
) -> AnnotationSet:
    """Label `images`, which are relative to `root`, by the directories of their paths that are not splits in `tree`.

    The class name is the first `class_depth` such directories: one for None, and all for "leaf". Raises InputError if
    the splits have no class directories.
    """
    infos = {directory: tree.parse_directory(directory) for directory in tree.directories}
    split_directories = [directory for directory, info in infos.items() if info.split_name and info.is_labeled]
    if split_directories and not any(info.class_names for info in infos.values()):
        raise InputError(f"{root.joinpath(*min(split_directories))} contains images but no class directories")
    is_flat, has_training_classes = tree.directories == {()}, tree.has_training_classes()
    depth = None if class_depth == "leaf" else class_depth or 1
    entries, issues = [], []
    for file in images:
        path, (split_name, class_names, is_labeled) = os.path.join(root, *file), infos[file[:-1]]
        if is_labeled and class_names and (split_name or not has_training_classes):
            entries.append(Annotation(path, build_single_vote("/".join(class_names[:depth])), split_name or "train"))
        elif split_name in HELD_OUT_SPLITS:
            entries.append(Annotation(path, split_name=split_name or ""))  # A table may label it.
        elif is_flat or not is_labeled:
            entries.append(Annotation(path))
        else:
            issues.append(DataIssue(path, "not in a class directory of train, val or test, nor in unlabeled"))
    return AnnotationSet(entries, issues)


def list_unlabeled_images(root: Path, images: list[PathParts], tree: DirectoryTree) -> list[Annotation]:
    """Return an annotation with no label for each of `images` below `root`, in its directory's split in `tree`."""
    split_names = {directory: tree.parse_directory(directory).split_name for directory in tree.directories}
    return [Annotation(os.path.join(root, *file), split_name=split_names[file[:-1]] or "train") for file in images]
