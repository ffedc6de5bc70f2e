"""Parses split names in directory names and table cells."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from ...errors import InputError
from .file_listing import PathParts

HELD_OUT_SPLITS = ("val", "test")

_SPLIT_TOKENS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
_UNLABELED = re.compile(r"(un|not|non)(labell?ed|annotated)|(no|without|to)labels?")
_QUALIFIER = r"data|dataset|sets?|split|images?|imgs?|photos?|pics?|files?|dir|folder|public|private|labell?ed|\d+"
_QUALIFIERS = re.compile(rf"({_QUALIFIER})*")
_SPLIT_NAME = re.compile(rf"(?:{_QUALIFIER})*({'|'.join(_SPLIT_TOKENS)})(?:{_QUALIFIER})*")
_MAX_NAME_LENGTH = 40


class DirectoryInfo(NamedTuple):
    """The split and the class that a directory's path gives its images.

    Attributes:
        split_name: train, val or test, or None if no component of the path is a split.
        class_names: The other components of the path.
        is_labeled: False if a component marks the images as unlabeled.
    """

    split_name: str | None
    class_names: PathParts
    is_labeled: bool = True


def _tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_unlabeled_name(name: str) -> bool:
    """Return whether `name` can only mean that there is no label, as `unlabelled` and `no_label` do."""
    return bool(_UNLABELED.fullmatch("".join(_tokenize_name(name))))


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> str | None:
    """Return train, val, test or unlabeled for a `name` such as `Training`, `test_set` or `u_train`, or else None."""
    if len(name) > _MAX_NAME_LENGTH:
        return None
    tokens = _tokenize_name(name)
    text, unlabeled_count = _UNLABELED.subn("", "".join(token for token in tokens if token not in ("l", "u")))
    text = re.sub(r"\d+", "", text)
    split_name = _SPLIT_TOKENS[match[1]] if (match := _SPLIT_NAME.fullmatch(text)) else None
    if split_name == "train" and (unlabeled_count or "u" in tokens):
        return "unlabeled"
    return split_name or ("unlabeled" if unlabeled_count and _QUALIFIERS.fullmatch(text) else None)


def _extract_split_token(name: str) -> tuple[str, tuple[str, ...]] | None:
    """Return the split that one token of `name` denotes, as in `seg_test`, and the other tokens, or else None."""
    tokens = _tokenize_name(name)
    for split_token in filter(_SPLIT_TOKENS.__contains__, tokens):
        return _SPLIT_TOKENS[split_token], tuple(token for token in tokens if token != split_token)
    return None


class DirectoryTree:
    """The directories of a dataset, with the splits among them identified.

    Args:
        directories: The directories that contain images, relative to the data's root.
        overrides: The `split_directories` setting, which maps a directory name to a split name or to "class".
        table_labels: The class names in the data's tables, if any. A leaf directory with such a name is not a split.
    """

    def __init__(
        self,
        directories: Iterable[PathParts],
        overrides: Mapping[str, str],
        table_labels: Collection[str] | None = None,
    ) -> None:
        self.overrides, self.table_labels = overrides, table_labels
        self.children: dict[PathParts, set[str]] = defaultdict(set)
        self.directories = set(directories)
        for directory in self.directories:
            for depth, name in enumerate(directory):
                self.children[directory[:depth]].add(name)
        self.split_names = {
            (*parent, name): split_name
            for parent, names in self.children.items()
            for name, split_name in self._find_splits(parent, names).items()
        }

    def _find_splits(self, parent: PathParts, names: set[str]) -> dict[str, str]:
        """Return the split name of each of the subdirectories `names` of `parent` that is a split."""
        # Siblings that differ only in a split token, such as `seg_train` and `seg_test`, are splits.
        matches = {name: match for name in names if (match := _extract_split_token(name))}
        splits_by_stem = defaultdict(set)
        for split_name, stem in matches.values():
            splits_by_stem[stem].add(split_name)
        splits = {name: split_name for name, (split_name, stem) in matches.items() if len(splits_by_stem[stem]) > 1}
        splits |= {name: exact_split for name in names if (exact_split := parse_split_name(name))}
        has_invalid_sibling = "invalid" in map(str.lower, names)
        for name in names:
            is_class = name in (self.table_labels or ()) or (has_invalid_sibling and name.lower() == "valid")
            if name in self.overrides:
                splits[name] = self.overrides[name]
            elif is_class and self._is_leaf((*parent, name)):
                splits.pop(name, None)
        return {name: split_name for name, split_name in splits.items() if split_name != "class"}

    def _is_leaf(self, directory: PathParts) -> bool:
        return directory not in self.children

    def has_training_classes(self) -> bool:
        """Return whether a top-level training directory has subdirectories."""
        top_level_splits = self._get_top_level_splits().items()
        return any(split_name == "train" and not self._is_leaf(path) for path, split_name in top_level_splits)

    def _get_top_level_splits(self) -> dict[PathParts, str]:
        return {directory: split_name for directory, split_name in self.split_names.items() if len(directory) == 1}

    def parse_directory(self, directory: PathParts) -> DirectoryInfo:
        """Return the split and the class of the images in `directory`."""
        split_name, class_names, is_labeled = None, list[str](), True
        for depth, name in enumerate(directory, 1):
            path = directory[:depth]
            component_split, is_leaf = self.split_names.get(path), self._is_leaf(path)
            if component_split == "unlabeled":
                is_labeled = False
            elif component_split and (split_name is None or (split_name == "train" and (class_names or not is_leaf))):
                if component_split == "train" and depth == 1 and is_leaf and self._has_top_level_classes():
                    class_names.append(name)  # CIFAR-100 has a class named `train`.
                else:
                    split_name = component_split
            elif is_leaf or not (name.lower() in ("labeled", "labelled") or (split_name and name == path[-2])):
                class_names.append(name)  # Archives often repeat a split's directory, as in `test_set/test_set`.
        return DirectoryInfo(split_name, tuple(class_names), is_labeled)

    def _has_top_level_classes(self) -> bool:
        return len(self._get_top_level_splits()) < len(self.children[()]) and not self.has_training_classes()

    def reject_ambiguous_directories(self, has_label_tables: bool, has_class_depth: bool) -> None:
        """Raise InputError for a directory that may be a split or a class. Call it if directories are the classes.

        `has_label_tables` accepts a held-out directory with no class directories, since a table can label its images.
        `has_class_depth` accepts a split directory that has other directories both above and below it.
        """
        if self.has_training_classes():
            return
        for name in sorted(self.children[()] - self.overrides.keys()):
            split_name, is_leaf = self.split_names.get((name,)), self._is_leaf((name,))
            is_flat_split = split_name in HELD_OUT_SPLITS and is_leaf and self._has_top_level_classes()
            is_partial_match = split_name is None and not is_leaf and _extract_split_token(name)
            if (is_flat_split and not has_label_tables) or is_partial_match:
                raise InputError(
                    f"the directory '{name}' may be a split or a class. Set split_directories="
                    f"'{{{name}: class}}', or train, val, test or unlabeled in place of class"
                )
        for directory, split_name in sorted(self.split_names.items()):
            is_between_classes = self.parse_directory(directory[:-1]).class_names and not self._is_leaf(directory)
            if split_name != "unlabeled" and is_between_classes and not has_class_depth:
                raise InputError(
                    f"the split directory '{'/'.join(directory)}' has directories above and below it, and either may "
                    f"be the classes. Pass '{'/'.join(directory[:-1])}' as the data, or set class_depth=1"
                )
