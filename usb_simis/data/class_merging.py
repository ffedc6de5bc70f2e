"""Applies `merge_classes` and `keep_classes`: merges classes, and pools those that are not kept."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase

from ..errors import InputError, build_unknown_name_error
from ..settings.schema import TableSettings
from .readers.annotation import normalize_class_name

POOLED_CLASS_NAME = "no fit"  # Stored in model files.


def build_class_mapping(class_sizes: Mapping[str, float], settings: TableSettings) -> dict[str, str]:
    """Return the new name of each class that `settings.merge_classes` or `settings.keep_classes` renames.

    `class_sizes` has the number of training images of every class. Raises InputError for an unknown class name.
    """
    merged_names = _merge_names(sorted(class_sizes), settings.merge_classes)
    merged_sizes: dict[str, float] = defaultdict(float)
    for name, merged_name in merged_names.items():
        merged_sizes[merged_name] += class_sizes[name]
    if isinstance(settings.keep_classes, int):
        names_by_size = sorted(merged_sizes.keys() - {POOLED_CLASS_NAME}, key=lambda name: (-merged_sizes[name], name))
        kept_names = names_by_size[: settings.keep_classes]
    else:
        kept_names = list(map(normalize_class_name, settings.keep_classes or merged_sizes))
    if unknown_names := [name for name in kept_names if name not in merged_sizes]:
        raise InputError(f"keep_classes: {build_unknown_name_error('class', unknown_names[0], merged_sizes)}")
    new_names = {name: merged if merged in kept_names else POOLED_CLASS_NAME for name, merged in merged_names.items()}
    return {name: new_name for name, new_name in new_names.items() if new_name != name}


def _merge_names(names: list[str], patterns_by_target: dict[str, list[str]]) -> dict[str, str]:
    """Map each of `names` to the target whose glob pattern it matches, or else to itself."""
    targets: dict[str, str] = {}
    for target, patterns in patterns_by_target.items():
        for pattern in map(normalize_class_name, patterns):
            matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
            if not matches:
                raise InputError(f"merge_classes: {build_unknown_name_error('class', pattern, names)}")
            for name in matches:
                if targets.setdefault(name, normalize_class_name(target)) != normalize_class_name(target):
                    raise InputError(f"merge_classes assigns '{name}' to both '{targets[name]}' and '{target}'")
    return {name: targets.get(name, name) for name in names}
